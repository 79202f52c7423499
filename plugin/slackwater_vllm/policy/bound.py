"""Turn the bound, and the latencies of recent chats, into limits on a step.

Two things are limited. Beside chat it is the share by which batch work stretches each step, which
sets TPOT. Between chats it is the length of a step, since the next chat has to wait out the rest of
it, which sets TTFT. Each limit is predicted from recent chats, and trimmed if measured ones miss.
"""

from collections import deque
from math import inf
from typing import NamedTuple

from slackwater_vllm.policy.timing import Sample
from slackwater_vllm.settings import Settings

_RECENT_CHATS = 200
# The share of the slack that is used, by percentile. The rest is for what the engine cannot see,
# and for chance, which moves a 95th percentile much further than a median.
_MARGIN = {0.5: 0.94, 0.95: 0.8}
# What one chat too many beyond a percentile's limit takes off the trim, and one too few gives back.
_TRIM_STEP = {0.5: 0.01, 0.95: 0.03}
_LEAST_TRIM = 0.1


class _Limit(NamedTuple):
    share: float
    """The share of chats that has to stay within `seconds`."""
    seconds_alone: float
    seconds: float


class _Latency:
    """TTFT or TPOT."""

    def __init__(self, slowdown: float | None, most_seconds: float | None) -> None:
        self.samples: deque[Sample] = deque(maxlen=_RECENT_CHATS)
        self.slowdown, self.most_seconds = slowdown, most_seconds
        self.trims = dict.fromkeys(_MARGIN, 1.0)
        self.limits: list[_Limit] = []

    def add(self, sample: Sample) -> None:
        self.samples.append(sample)
        for share, alone, seconds in self.limits:
            # A percentile is at its limit when as many chats are beyond that limit as would have
            # been beyond the percentile alone. Comparing each chat with itself cancels most noise.
            excess = (sample.seconds > seconds) - (sample.seconds_alone > alone)
            trim = self.trims[share] - _TRIM_STEP[share] * excess
            self.trims[share] = min(max(trim, _LEAST_TRIM), 1.0)

    def refresh(self) -> None:
        alone = sorted(sample.seconds_alone for sample in self.samples)
        self.limits = []
        for share in _MARGIN if alone else ():
            usual = alone[round(share * (len(alone) - 1))]
            seconds = usual * (self.slowdown or inf)
            if share > 0.5 and self.most_seconds:
                seconds = min(seconds, self.most_seconds)
            if seconds < inf:
                self.limits.append(_Limit(share, usual, seconds))

    def slack(self, limit: _Limit) -> float:
        """The seconds that may be added at this percentile."""
        share, alone, seconds = limit
        return (seconds - alone) * _MARGIN[share] * self.trims[share]


class Bound:
    def __init__(self, settings: Settings) -> None:
        self.ttft = _Latency(settings.slowdown, settings.ttft_seconds)
        self.tpot = _Latency(settings.slowdown, settings.tpot_seconds)
        self.refresh()

    def change(self, settings: Settings) -> None:
        self.ttft.slowdown = self.tpot.slowdown = settings.slowdown
        self.ttft.most_seconds = settings.ttft_seconds
        self.tpot.most_seconds = settings.tpot_seconds
        self.refresh()

    def refresh(self) -> None:
        """Work the limits out anew. This is too dear to do at every step."""
        ttft, tpot = self.ttft, self.tpot
        ttft.refresh()
        tpot.refresh()
        self.broken = any(one.seconds < one.seconds_alone for one in (*ttft.limits, *tpot.limits))
        """Chat alone breaks an absolute bound."""

        self.stretch = inf
        """The share by which batch work may lengthen chat's steps."""
        for limit in tpot.limits:
            self.stretch = min(self.stretch, tpot.slack(limit) / limit.seconds_alone)
        if not tpot.samples and (tpot.slowdown or tpot.most_seconds):
            self.stretch = ((tpot.slowdown or 1.0) - 1) * min(_MARGIN.values())

        self._tails = [_Tail(ttft, limit) for limit in ttft.limits]
        self.idle_step_seconds = min((tail.longest_step() for tail in self._tails), default=inf)
        """The longest steps that may follow each other while the engine has no chat."""

    def duty(self, step_seconds: float) -> float:
        """The share of the time between chats for which steps of this length may run."""
        return min((tail.duty(step_seconds) for tail in self._tails), default=1.0)


class _Tail:
    """The recent chats that a longer wait would push beyond one percentile's limit."""

    def __init__(self, latency: _Latency, limit: _Limit) -> None:
        most = limit.seconds_alone + latency.slack(limit)
        within = [sample for sample in latency.samples if sample.seconds_alone <= most]
        self._first = [most - one.seconds_alone for one in within if one.first]
        # A chat that came beside another is as late as it was, but never by more than a step.
        self._late = [most - s.seconds_alone for s in within if not s.first and s.seconds > most]
        # With a few chats, all are within the percentile, and a share of one may still be lost.
        self._spare = len(within) - limit.share * len(latency.samples)
        self._slack = most - limit.seconds_alone

    def longest_step(self) -> float:
        if self._slack <= 0:
            return 0.0
        low, high = self._slack, self._slack * 64
        for _ in range(9):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if self._pushed(middle) <= self._spare else (low, middle)
        return low

    def duty(self, step_seconds: float) -> float:
        pushed = self._pushed(step_seconds)
        return max(0.0, self._spare) / pushed if pushed > max(0.0, self._spare) else 1.0

    def _pushed(self, step_seconds: float) -> float:
        """An arrival is as likely to meet any moment of a step as any other."""
        first = sum([1 - room / step_seconds for room in self._first if room < step_seconds])
        return first + sum([room < step_seconds for room in self._late])
