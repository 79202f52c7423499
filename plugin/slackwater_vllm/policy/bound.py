"""Turn the bound, and the latencies of recent chats, into limits on a step.

Two things are limited. Beside chat it is the share by which batch work stretches each step, which
sets TPOT. Between chats it is the length of a step, since the next chat has to wait out the rest of
it, which sets TTFT. Each limit is predicted from recent chats, and scaled by the allowance.
"""

from collections import deque
from math import ceil, inf
from typing import NamedTuple

from slackwater_vllm.policy.timing import ChatLatency
from slackwater_vllm.settings import PluginSettings

_RECENT_CHATS = 400
# One percentile of a few hundred chats is partly chance, so a ratio is held at its neighbours too.
_PERCENTILES = (0.45, 0.5, 0.55, 0.92, 0.95, 0.97)
_ABSOLUTE_PERCENTILE = 0.95
# The share of the slack that is used. The rest is for what the engine cannot see.
_TTFT_MARGIN, _TPOT_MARGIN = 0.82, 0.96
# A chat that is stretched stays longer, and so meets others that it would have missed. The timer
# allows for that only on average. So the margin falls by this much if every chat comes by itself.
_OVERLAP_MARGIN = 0.4
# Of the chats that may be pushed beyond a limit, prompts that cannot be cut may push this share.
_LONG_STEP_SHARE = 0.5


class _Limit(NamedTuple):
    """So large a share of chats stays within this time alone, and may take so much longer."""

    share: float
    seconds_alone: float
    slack_seconds: float


class StepLimits:
    broken: bool
    """Chat alone breaks an absolute bound."""
    stretch: float
    """The share by which batch work may lengthen chat's steps."""
    idle_step_seconds: float
    """The longest steps that may follow each other while the engine has no chat."""

    def __init__(self, settings: PluginSettings) -> None:
        self.ttft: deque[ChatLatency] = deque(maxlen=_RECENT_CHATS)
        self.tpot: deque[ChatLatency] = deque(maxlen=_RECENT_CHATS)
        self.refresh(settings)

    def refresh(self, settings: PluginSettings) -> None:
        """Work the limits out anew. This is too dear to do at every step."""
        ttft = _limits(self.ttft, settings, settings.ttft_seconds)
        tpot = _limits(self.tpot, settings, settings.tpot_seconds)
        self.broken = any(limit.slack_seconds < 0 for limit in (*ttft, *tpot))

        # Until a chat has ended there is no telling how far an absolute bound is.
        untimed = (settings.slowdown or (1.0 if settings.tpot_seconds else inf)) - 1
        stretch = min((most.slack_seconds / most.seconds_alone for most in tpot), default=untimed)
        firsts = sum([sample.first for sample in self.ttft]) / max(1, len(self.ttft))
        self.stretch = max(0.0, stretch) * (_TPOT_MARGIN - _OVERLAP_MARGIN * firsts)

        self._tails = [_Tail(self.ttft, limit) for limit in ttft]
        self.idle_step_seconds = inf
        for tail in self._tails:
            self.idle_step_seconds = tail.longest_step(self.idle_step_seconds)

    def duty(self, step_seconds: float) -> float:
        """The share of the time between chats for which steps of this length may run."""
        return min((tail.duty(step_seconds) for tail in self._tails), default=1.0)

    def rarity(self, step_seconds: float) -> float:
        """The share of all the time, beside chat too, for which steps of this length may run."""
        return min((tail.rarity(step_seconds) for tail in self._tails), default=1.0)


def _limits(
    samples: deque[ChatLatency], settings: PluginSettings, most_seconds: float | None
) -> list[_Limit]:
    """Those on TTFT or TPOT, by the recent chats. There are none before the first."""
    alone = sorted(sample.seconds_alone for sample in samples)
    bounds = [(share, settings.slowdown, inf) for share in _PERCENTILES if settings.slowdown]
    bounds += [(_ABSOLUTE_PERCENTILE, inf, most_seconds)] if most_seconds else []
    limits = []
    for share, ratio, most in bounds if alone else ():
        seconds = max(alone[ceil(share * len(alone)) - 1], 1e-6)
        slack = (min(seconds * ratio, most) - seconds) * (settings.allowance_permille / 1000)
        limits.append(_Limit(share, seconds, slack))
    return limits


class _Tail:
    """The recent chats that a longer wait would push beyond one limit on TTFT."""

    def __init__(self, samples: deque[ChatLatency], limit: _Limit) -> None:
        self._slack = max(0.0, limit.slack_seconds * _TTFT_MARGIN)
        most = limit.seconds_alone + self._slack
        within = [sample for sample in samples if sample.seconds_alone <= most]
        self._all_rooms = [most - sample.seconds_alone for sample in within]
        self._rooms = [most - sample.seconds_alone for sample in within if sample.first]
        # A chat that came beside another is as late as it was, but never by more than a step.
        self._late = [most - s.seconds_alone for s in within if not s.first and s.seconds > most]
        self._spare = max(0.0, len(within) - limit.share * len(samples))

    def longest_step(self, most_seconds: float) -> float:
        low, high = self._slack, min(self._slack * 64, most_seconds)
        if high <= low or self._pushed(high) <= self._spare:
            return high
        for _ in range(9):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if self._pushed(middle) <= self._spare else (low, middle)
        return low

    def duty(self, step_seconds: float) -> float:
        pushed = self._pushed(step_seconds)
        return self._spare / pushed if pushed > self._spare else 1.0

    def rarity(self, step_seconds: float) -> float:
        pushed = sum([1 - room / step_seconds for room in self._all_rooms if room < step_seconds])
        spare = self._spare * _LONG_STEP_SHARE
        return spare / pushed if pushed > spare else 1.0

    def _pushed(self, step_seconds: float) -> float:
        """An arrival is as likely to meet any moment of a step as any other."""
        first = sum([1 - room / step_seconds for room in self._rooms if room < step_seconds])
        return first + sum([room < step_seconds for room in self._late])
