"""How often one key may call one API process."""

import time
from collections.abc import Callable
from math import ceil

from app.access.caller import Caller
from app.http.errors import ApiError

_MINUTE = 60.0


class CallRates:
    """A token bucket for each key, which holds a minute's calls."""

    def __init__(self, per_minute: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._per_minute, self._clock = per_minute, clock
        self._full_at: dict[str, float] = {}

    def count(self, caller: Caller) -> None:
        """Raise a 429 if this call is one too many."""
        if (key_id := caller.key_id) is None:
            return
        now = self._clock()
        full_at = max(now, self._full_at.get(key_id, now)) + _MINUTE / self._per_minute
        if (wait := full_at - now - _MINUTE) <= 0:
            self._full_at[key_id] = full_at
            return
        message = f"This key may make {self._per_minute:,} calls a minute."
        headers = {"Retry-After": str(ceil(wait))}
        raise ApiError(429, message, code="rate_limit_exceeded", headers=headers)
