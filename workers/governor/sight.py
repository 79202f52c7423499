"""Whether the engine's metrics can be believed."""

from collections import deque
from math import inf

from app.backends.pacing import Sight

STALE = 1.0  # seconds without a reading, after which nothing more is sent
LOST = 10.0  # and after which we go by our own timings
JUMPS, JUMP_MEMORY = 3, 20.0  # no engine restarts that often in so many seconds
MISSING_FOR = 3.0  # seconds for which the gauges lack requests that are streaming to us
QUICK_PAGE = 0.007  # seconds that a page takes an API server with a core to itself
DOUBT = 300.0  # seconds for which a URL counts as several replicas after the last sign of it


class Eyes:
    def __init__(self) -> None:
        self.strain = 0.0
        """How much longer pages lately take. Such a server's CPU is short, and chat needs it."""
        self._has_metrics = True
        self._read_at: float | None = None
        self._jumps: deque[float] = deque(maxlen=JUMPS)
        self._missing_since: float | None = None
        self._replicas_until = -inf
        self._first_asked: float | None = None

    def read(self, now: float, found: bool, asked_at: float) -> None:
        self.strain += (min(max(now - asked_at - QUICK_PAGE, 0.0), 0.03) - self.strain) / 16
        self._has_metrics, self._read_at = found, now

    def jumped(self, now: float) -> None:
        self._jumps.append(now)
        if len(self._jumps) == JUMPS and now - self._jumps[0] < JUMP_MEMORY:
            self._replicas_until = now + DOUBT

    def missed(self, now: float, missing: bool) -> None:
        """A balancer that pins each connection shows one replica, while we run on the others."""
        if not missing:
            self._missing_since = None
        elif self._missing_since is None:
            self._missing_since = now
        elif now - self._missing_since > MISSING_FOR:
            self._replicas_until = now + DOUBT

    def stale(self, now: float) -> bool:
        return self._read_at is None or now - self._read_at > STALE

    def sight(self, now: float) -> Sight:
        if self._first_asked is None:
            self._first_asked = now
        last = self._first_asked if self._read_at is None else self._read_at
        if not self._has_metrics or now - last > LOST:
            return Sight.TIMINGS
        return Sight.REPLICAS if now < self._replicas_until else Sight.METRICS
