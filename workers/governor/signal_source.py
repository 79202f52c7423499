"""Whether the engine's metrics can be believed."""

from collections import deque
from math import inf

from app.backends.pacing import Sight
from workers.governor.tuning import TUNING


class SignalSource:
    def __init__(self) -> None:
        self.page_delay_s = 0.0
        """How much longer pages lately take than on an API server with a core to itself."""
        self._has_metrics = True
        self._read_at: float | None = None
        self._first_asked_at: float | None = None
        self._restarts: deque[float] = deque(maxlen=TUNING.replica_restarts)
        self._missing_since: float | None = None
        self._replicas_until = -inf

    def read(self, now: float, found: bool, asked_at: float) -> None:
        # The delay is capped and averaged, so that one late page changes little.
        delay = min(max(now - asked_at - TUNING.quick_page_s, 0.0), 0.03)
        self.page_delay_s += (delay - self.page_delay_s) / 16
        self._has_metrics, self._read_at = found, now

    def restarted(self, now: float) -> None:
        self._restarts.append(now)
        often = len(self._restarts) == TUNING.replica_restarts
        if often and now - self._restarts[0] < TUNING.replica_restarts_s:
            self._replicas_until = now + TUNING.replicas_s

    def lacks_our_streams(self, now: float, missing: bool) -> None:
        """A balancer that pins each connection shows one replica, while we run on the others."""
        if not missing:
            self._missing_since = None
        elif self._missing_since is None:
            self._missing_since = now
        elif now - self._missing_since > TUNING.missing_streams_s:
            self._replicas_until = now + TUNING.replicas_s

    def is_stale(self, now: float) -> bool:
        return self._read_at is None or now - self._read_at > TUNING.stale_s

    def sight(self, now: float) -> Sight:
        if self._first_asked_at is None:
            self._first_asked_at = now
        last = self._first_asked_at if self._read_at is None else self._read_at
        if not self._has_metrics or now - last > TUNING.lost_s:
            return Sight.TIMINGS
        return Sight.REPLICAS if now < self._replicas_until else Sight.METRICS
