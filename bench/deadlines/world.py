"""Simulated weeks of chat and of batches. Time starts on a Monday at 00:00 UTC."""

import math
import random
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from app.forecast.capacity import HOUR

QUARTER = HOUR // 4
DAY = 24 * HOUR
WEEK = 7 * DAY
MONDAY = 4 * DAY
"""The first in Unix time."""
# The forecast takes this to be 5, and a real engine would not oblige it either.
_OUTPUT_COST = 8
_TENANT_WEIGHTS = {"a": 5, "b": 3, "c": 2, "d": 1, "e": 1}
_CLASS_WEIGHTS = {"review": 1, "batch": 8, "background": 1}


@dataclass(frozen=True, slots=True)
class Submission:
    at: float
    tenant: str
    queue_class: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    deadline: float
    expires_at: float

    @property
    def request_cost(self) -> int:
        return self.prompt_tokens + _OUTPUT_COST * self.output_tokens


@dataclass(frozen=True)
class Engine:
    chats: list[float]
    """The mean number that are open, in each quarter hour."""
    full_rate: float
    holds: tuple[tuple[float, float], ...] = ()

    @cached_property
    def rates(self) -> list[float]:
        """Busy chat leaves about a sixth, as it does on the simulated H100."""
        return [
            0.0 if self.is_held(MONDAY + n * QUARTER) else self.full_rate / (1 + chats)
            for n, chats in enumerate(self.chats)
        ]

    @cached_property
    def _done(self) -> list[float]:
        return list(accumulate((rate * QUARTER for rate in self.rates), initial=0.0))

    def is_held(self, moment: float) -> bool:
        return any(start <= moment < end for start, end in self.holds)

    def work_by(self, moment: float) -> float:
        quarter, rest_s = divmod(moment - MONDAY, QUARTER)
        return self._done[int(quarter)] + rest_s * self.rates[int(quarter)]


def daily_chat(rng: random.Random, weeks: int, full_rate: float) -> Engine:
    """Office hours, quiet weekends, days and moments that differ, and a hold each Wednesday."""
    chats = []
    for day in range(7 * weeks):
        peak = (5.0 if day % 7 < 5 else 1.0) * rng.lognormvariate(0, 0.3)
        for quarter in range(96):
            shape = math.exp(-(((quarter / 4 - 13) / 4) ** 2))
            chats.append((0.05 + peak * shape) * rng.lognormvariate(0, 0.3))
    starts = (MONDAY + week * WEEK + 2 * DAY + 2 * HOUR for week in range(weeks))
    return Engine(chats, full_rate, tuple((start, start + 3 * HOUR) for start in starts))


def week_of_batches(
    rng: random.Random, engine: Engine, start: float, load: float, count: int = 200
) -> list[Submission]:
    """They need `load` of the week's capacity, and come mostly by day."""
    capacity = engine.work_by(start + WEEK) - engine.work_by(start)
    sizes = [rng.lognormvariate(0, 1.1) for _ in range(count)]
    found = []
    for size in sizes:
        work = size / sum(sizes) * load * capacity
        at = start + rng.randrange(7) * DAY + rng.gauss(15, 5) % 24 * HOUR
        prompt, output = (round(usual * rng.lognormvariate(0, 0.5)) for usual in (1000, 250))
        next_nine = at + 2 * HOUR + (7 * HOUR - at) % DAY
        soon = at + max(HOUR / 2, work / (capacity / WEEK) * rng.uniform(1.4, 6))
        kinds = (next_nine, WEEK), (min(soon, at + WEEK), WEEK), (at + DAY, DAY), (at + WEEK, WEEK)
        [(deadline, window)] = rng.choices(kinds, (4, 3, 2, 1))
        [tenant] = rng.choices([*_TENANT_WEIGHTS], [*_TENANT_WEIGHTS.values()])
        [name] = rng.choices([*_CLASS_WEIGHTS], [*_CLASS_WEIGHTS.values()])
        requests = max(1, round(work / (prompt + _OUTPUT_COST * output)))
        found.append(Submission(at, tenant, name, requests, prompt, output, deadline, at + window))
    return sorted(found, key=lambda batch: batch.at)
