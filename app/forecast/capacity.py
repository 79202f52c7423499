"""How much batch work engines will do, going by what they have done. This does no I/O."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul, sub
from statistics import fmean
from typing import NamedTuple

HOUR = 3600
WEEK_HOURS = 168
HORIZON_SECONDS = 31 * 24 * HOUR
# A generated token takes a step of its own, while a prompt's tokens share one.
_OUTPUT_WEIGHT = 5
# A surprise in the present rate has mostly faded after this long.
_SURPRISE_SECONDS = HOUR
_LEAST_SPREAD = 0.15
# New work shares with what is there, and so never takes all.
_LEAST_LEFT = 0.2


def work_of(input_tokens: float, output_tokens: float) -> float:
    """The forecast's unit: as many prompt tokens as would take an engine the same time."""
    return input_tokens + _OUTPUT_WEIGHT * output_tokens


class Observation(NamedTuple):
    """A stretch of one engine's history, within one hour."""

    start: float
    seconds: float
    busy_s: float
    """The part in which it had batch work, whether or not chat let that run."""
    input_tokens: float
    output_tokens: float
    answers: float
    chats: float
    """The mean number of open chats."""

    @property
    def work(self) -> float:
        return work_of(self.input_tokens, self.output_tokens)


@dataclass(frozen=True, slots=True)
class Week:
    rates: Sequence[float]
    """One engine's work a second, in each hour of the week."""
    spread: float
    """The real rate is likely within a factor of `1 + spread`."""
    answer_work: float

    def rate_at(self, moment: float) -> float:
        return self.rates[int(moment // HOUR) % WEEK_HOURS]


def learn_week(periods: Sequence[Observation]) -> Week | None:
    """Time without batch work counts at the rate that was reached beside as much chat."""
    busy = _grouped((p for p in periods if p.busy_s), _chat_level)
    answers = sum(period.answers for period in periods)
    if not (answers and any(p.work for alike in busy.values() for p in alike)):
        return None
    known = {
        level: sum(p.work for p in alike) / sum(p.busy_s for p in alike)
        for level, alike in busy.items()
    }
    beside = {
        level: known[min(known, key=lambda other: abs(other - level))]
        for level in set(map(_chat_level, periods))
    }
    filled = [
        p._replace(input_tokens=p.input_tokens + beside[_chat_level(p)] * (p.seconds - p.busy_s))
        for p in periods
    ]
    weekly = _grouped(filled, lambda period: int(period.start // HOUR) % WEEK_HOURS)
    daily = _grouped(filled, lambda period: int(period.start // HOUR) % 24)
    usual = _rate(filled)
    rates = [
        _rate(alike) if (alike := weekly.get(hour) or daily.get(hour % 24)) else usual
        for hour in range(WEEK_HOURS)
    ]
    errors = sum(
        (p.work / p.seconds - rates[hour]) ** 2 * p.seconds
        for hour, alike in weekly.items()
        for p in alike
    )
    scatter = math.sqrt(errors / sum(p.seconds for p in filled)) / (usual or 1)
    spread = max(_LEAST_SPREAD, scatter) + 1 / math.sqrt(answers)
    return Week(rates, spread, sum(period.work for period in periods) / answers)


def surprise(week: Week, recent: Sequence[Observation]) -> float:
    """The present rate as a factor on the usual one. It takes several answers to move it."""
    expected = sum(period.busy_s * week.rate_at(period.start) for period in recent)
    prior = 5 * week.answer_work
    return (sum(period.work for period in recent) + prior) / (expected + prior)


class Engines(NamedTuple):
    """The replicas of one group, or a single backend."""

    week: Week
    replicas: int = 1
    surprise: float = 1.0
    holds: Sequence[tuple[float, float]] = ()
    """From when to when the timetable holds batch work, in order."""

    def rates_at(self, moments: Sequence[float], now: float) -> list[float]:
        """`moments` are in order."""
        hourly, excess = self.week.rates, self.surprise - 1
        rates = [self.replicas * hourly[int(at // HOUR) % WEEK_HOURS] for at in moments]
        for n in range(bisect_left(moments, now + 8 * _SURPRISE_SECONDS)):
            rates[n] *= 1 + excess * math.exp((now - moments[n]) / _SURPRISE_SECONDS)
        for start, end in self.holds:
            for n in range(bisect_left(moments, start), bisect_left(moments, end)):
                rates[n] = 0.0
        return rates


class Capacity:
    """The work that some engines will have done from now until any time, and the reverse."""

    def __init__(self, engines: Sequence[Engines], now: float) -> None:
        first_hour = math.ceil(now / HOUR) * HOUR
        edges = {now, now + 300, now + 900, *range(first_hour, int(now) + HORIZON_SECONDS, HOUR)}
        edges |= {edge for group in engines for hold in group.holds for edge in hold if edge > now}
        self._times = sorted(edges)
        middles = [(start + end) / 2 for start, end in pairwise(self._times)]
        by_group = [group.rates_at(middles, now) for group in engines]
        self._set_rates(list(map(sum, zip(*by_group, strict=True))))
        self.now = now
        self.spread = fmean(group.week.spread for group in engines)
        self.held_from = min((group.holds[0][0] for group in engines if group.holds), default=None)

    def _set_rates(self, rates: list[float]) -> None:
        steps = map(mul, rates, map(sub, self._times[1:], self._times))
        self._rates, self._work = rates, list(accumulate(steps, initial=0.0))
        self.mean_rate = self._work[-1] / (self._times[-1] - self._times[0])

    def beside(self, arrivals: float) -> "Capacity":
        """What is left to the present queue if new work comes at this rate."""
        left = copy(self)
        left._set_rates([max(rate - arrivals, rate * _LEAST_LEFT) for rate in self._rates])
        return left

    def work_by(self, moment: float) -> float:
        return _interpolate(self._times, self._work, moment, self.mean_rate)

    def time_of(self, work: float) -> float:
        return _interpolate(self._work, self._times, work, 1 / self.mean_rate)


def arrivals(periods: Sequence[Observation], under_way: float, now: float) -> float:
    """The work a second that has been done for others than the batches now under way."""
    seconds = max(now - min((period.start for period in periods), default=now), 24 * HOUR)
    return max(0.0, sum(period.work for period in periods) - under_way) / seconds


def _interpolate(xs: list[float], ys: list[float], x: float, last_slope: float) -> float:
    at = bisect_left(xs, x)
    if at == 0:
        return ys[0]
    if at == len(xs):
        return ys[-1] + (x - xs[-1]) * last_slope
    return ys[at - 1] + (ys[at] - ys[at - 1]) * (x - xs[at - 1]) / (xs[at] - xs[at - 1])


def _chat_level(period: Observation) -> int:
    """Each level has about 1.4 times the chat of the one below."""
    return round(2 * math.log2(1 + 8 * period.chats))


def _grouped(
    periods: Iterable[Observation], key: Callable[[Observation], int]
) -> dict[int, list[Observation]]:
    groups = defaultdict(list)
    for period in periods:
        groups[key(period)].append(period)
    return groups


def _rate(periods: Sequence[Observation]) -> float:
    return sum(period.work for period in periods) / sum(period.seconds for period in periods)
