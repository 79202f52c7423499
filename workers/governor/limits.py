"""Limits on the number of open sequences, found by trial and without the engine's metrics."""

from math import inf
from statistics import median

MOST = 1024  # vLLM's largest default for `max_num_seqs`


class Backoff:
    """Doubles with each round of answers, until a 429 or 503 halves it. Then it creeps."""

    def __init__(self) -> None:
        self.limit = 2.0
        self.closed_until = -inf
        self.refused_at = -inf
        self._creep_from: float = MOST
        self._wait = 0.0

    def accepted(self, sequences: int, open_sequences: int) -> None:
        self._wait = 0.0
        if self.limit < 2 * open_sequences + 2:
            growth = 1 if self.limit < self._creep_from else 1 / self.limit
            self.limit = min(self.limit + growth * sequences, MOST)

    def refused(self, now: float, sent_at: float, open_sequences: int) -> None:
        if sent_at < self.refused_at:
            return  # it was on its way before the last cut
        self.refused_at = now
        self.limit = self._creep_from = max(1.0, min(self.limit, open_sequences) / 2)
        self._wait = min(max(2 * self._wait, 0.25), 10.0)
        self.closed_until = now + self._wait


class OwnTimings:
    """Our tokens come as slowly as chat's, so they stand in for its latency.

    The baseline is the quickest that one request alone has lately run. Whatever slows our tokens
    beyond the bound, chat or we ourselves, cuts the limit.
    """

    ROUND = 0.5  # seconds
    RECHECK = 60.0  # seconds between returns to a single request
    RISE = 1.15  # how far one such check may raise the baseline: chat may be what slowed it
    REST = 3.0  # seconds without any request, when even one alone is slow
    JITTER = 0.001  # seconds a token that are the network's doing

    def __init__(self) -> None:
        self.limit = 1
        self.slow = False
        self.recent: float | None = None
        self._baseline = inf
        self._times: list[float] = []
        self._most_open = 0
        self._round_from = self._checked_at = -inf
        self._checking = True

    def add(self, now: float, seconds: float, since: float, open_requests: int) -> None:
        """A token took `seconds` on average between `since` and now."""
        if since >= self._round_from:
            self._times.append(seconds)
            self._most_open = max(self._most_open, open_requests)

    def update(self, now: float, slowdown: float | None, most_seconds: float | None) -> None:
        if self.limit == 0 and now - self._round_from > self.REST:
            self._set(now, 1)
            self._checking = now - self._checked_at > self.RECHECK / 4
        if now - self._round_from < self.ROUND or not self._times:
            return
        self.recent = recent = sum(self._times) / len(self._times)
        if self._checking and self._most_open <= 1:
            self._baseline = min(median(self._times), self._baseline * self.RISE)
            self._checking, self._checked_at = False, now
        elif len(self._times) > 2:
            self._baseline = min(self._baseline, median(self._times))
        bound = min(self._baseline * (slowdown or inf) + self.JITTER, most_seconds or inf)
        self.slow = recent > bound
        if self.slow:
            self._set(now, int(self.limit * max(0.5, 0.9 * bound / recent)))
        elif now - self._checked_at > self.RECHECK:
            self._checking = True
            self._set(now, 1)
        elif self._most_open >= self.limit:
            far_below = recent - self._baseline < (bound - self._baseline) / 3
            self._set(now, min(MOST, self.limit + (max(1, self.limit // 2) if far_below else 1)))
        else:
            self._set(now, self.limit)

    def _set(self, now: float, limit: int) -> None:
        self.limit, self._round_from, self._most_open = limit, now, 0
        self._times = []
