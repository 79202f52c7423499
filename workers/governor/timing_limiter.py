"""A limit on open requests for an engine that shows nothing.

Our tokens come as slowly as chat's, so they stand in for its latency. The baseline is the quickest
that one request alone has lately run. Whatever slows our tokens beyond the bound, chat or we
ourselves, cuts the limit.
"""

from math import inf
from statistics import median

from workers.governor.backoff import MOST_SEQUENCES
from workers.governor.tuning import TUNING


class TimingLimiter:
    def __init__(self) -> None:
        self.limit = 1
        self.slow = False
        self.tpot: float | None = None
        """The mean of the last round."""
        self._baseline = inf
        self._tpots: list[float] = []
        self._most_open = 0
        self._round_from = self._baseline_at = -inf
        self._wants_baseline = True

    def add(self, tpot: float, since: float, open_requests: int) -> None:
        """A token has taken `tpot` on average since that time."""
        if since >= self._round_from:
            self._tpots.append(tpot)
            self._most_open = max(self._most_open, open_requests)

    def update(self, now: float, slowdown: float | None, most_tpot: float | None) -> None:
        if self.limit == 0 and now - self._round_from > TUNING.rest_s:
            self._begin_round(now, 1)
            self._wants_baseline = now - self._baseline_at > TUNING.baseline_s / 4
        if now - self._round_from < TUNING.round_s or not self._tpots:
            return
        self.tpot = tpot = sum(self._tpots) / len(self._tpots)
        if self._wants_baseline and self._most_open <= 1:
            self._baseline = min(median(self._tpots), self._baseline * TUNING.baseline_rise)
            self._wants_baseline, self._baseline_at = False, now
        elif len(self._tpots) > 2:
            self._baseline = min(self._baseline, median(self._tpots))
        bound = min(self._baseline * (slowdown or inf) + TUNING.jitter_s, most_tpot or inf)
        self.slow, limit = tpot > bound, self.limit
        if self.slow:
            # One request goes on, since a busy machine alone can slow it beyond any ratio.
            fewest = int(tpot <= (most_tpot or inf))
            limit = max(fewest, int(limit * max(0.5, 0.9 * bound / tpot)))
        elif now - self._baseline_at > TUNING.baseline_s:
            self._wants_baseline, limit = True, 1
        elif self._most_open >= limit:
            far_below = tpot - self._baseline < (bound - self._baseline) / 3
            limit = min(MOST_SEQUENCES, limit + (max(1, limit // 2) if far_below else 1))
        self._begin_round(now, limit)

    def _begin_round(self, now: float, limit: int) -> None:
        self.limit, self._round_from, self._most_open, self._tpots = limit, now, 0, []
