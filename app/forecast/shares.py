"""The dispatchers' order, played forward as if work were a fluid. This does no I/O.

A job's *position* is how much work, its own and others', will have been done when it ends.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from app.contract.document import Contract, QueueClass

Account = tuple[str, str]
"""A class and a tenant, which together have one share."""

# Urgent work leaves every class this much, even one without a `min_share`, so that none starves.
_LEAST_KEPT = 0.05


@dataclass(eq=False, slots=True)
class QueuedJob:
    """What is left of one batch for one model."""

    number: int
    account: Account
    work: float
    due_at: float
    """Its deadline, or the end of its window once that has passed."""
    deadline: float
    spread: float = 0.0
    """Its real work is likely within a factor of `1 + spread`."""
    reach: float = 1.0
    """The part of the capacity that may run it."""
    admitted: bool = True
    was_urgent: bool = False
    done: float = 0.0
    """The work that has been done for its batch."""


_Positions = list[tuple[float, QueuedJob]]


class _Member(NamedTuple):
    """One of those who share fairly. `positions` count only its own work, and are in order."""

    positions: _Positions
    weight: float = 1.0
    debt: float = 0.0


def work_spread(answers: int) -> float:
    """How long a batch's answers are is only a guess until it has some."""
    return 0.5 / math.sqrt(1 + answers)


def kept_share(queue_class: QueueClass) -> float:
    """The part of the capacity that a class never lends to urgent work."""
    return max(queue_class.min_share, _LEAST_KEPT)


def kept_by(contract: Contract, jobs: Iterable[QueuedJob]) -> float:
    names = {job.account[0] for job in jobs}
    return min(1 - _LEAST_KEPT, sum(kept_share(contract.job_class(name)) for name in names))


def cost_per_token(seconds_left: float, seconds_to_deadline: float) -> float:
    """A tenant's batches share in inverse proportion to the time that each has left.

    One that has just missed its deadline is still wanted soon, and ever less so as time passes.
    """
    return max(min(seconds_left, abs(seconds_to_deadline)), 1.0) / 86400


def play(
    jobs: Sequence[QueuedJob],
    urgent: Collection[QueuedJob],
    debts: Mapping[Account, float],
    contract: Contract,
    now: float,
) -> dict[QueuedJob, float]:
    """The position of each job. The urgent go first, by deadline, and the rest by their shares."""
    first = _in_turn(sorted(urgent, key=lambda job: (job.due_at, job.number)))
    owed = defaultdict(float, debts)
    for job in urgent:
        owed[job.account] += job.work
    others = [job for job in jobs if job not in urgent]
    by_class = defaultdict(list)
    for job in others:
        by_class[job.account[0]].append(job)
    ranked = sorted(by_class, key=lambda name: contract.job_class(name).priority)
    classes = [(contract.job_class(name), by_class[name]) for name in ranked]
    rest = _by_priority(
        [(own.min_share, _within_class(own, members, owed, now)) for own, members in classes]
    )
    streams = [(0.0, first), (kept_by(contract, others), rest)]
    return {job: position for position, job in _by_priority(streams)}


def _within_class(
    own: QueueClass, jobs: list[QueuedJob], debts: Mapping[Account, float], now: float
) -> _Positions:
    if own.order == "fcfs":
        return _in_turn(jobs)
    tenants = defaultdict(list)
    for job in jobs:
        if job.admitted:
            weight = 1 / cost_per_token(job.due_at - now, job.deadline - now)
            tenants[job.account].append(_Member([(job.work, job)], weight))
    shared = _fairly([_Member(_fairly(its), debt=debts[who]) for who, its in tenants.items()])
    return shared + _in_turn((j for j in jobs if not j.admitted), shared[-1][0] if shared else 0.0)


def _in_turn(jobs: Iterable[QueuedJob], done: float = 0.0) -> _Positions:
    return [(done := done + job.work, job) for job in jobs]


def _fairly(members: list[_Member]) -> _Positions:
    """Sweep the virtual time of fair queueing, in which each member gets its weight per unit."""
    events: list[tuple[float, float, QueuedJob | None]] = []
    for positions, weight, debt in members:
        events.append((debt, weight, None))
        events += [(debt + position / weight, 0.0, job) for position, job in positions]
        events.append((events[-1][0], -weight, None))
    found, done, weights, before = [], 0.0, 0.0, 0.0
    for tag, change, job in sorted(events, key=itemgetter(0)):
        done += (tag - before) * weights
        weights, before = weights + change, tag
        if job:
            found.append((done, job))
    return found


def _by_priority(streams: list[tuple[float, _Positions]]) -> _Positions:
    """Each stream has its minimum share, and the first that has work has all the rest."""
    found: _Positions = []
    left, total = [(share, its[::-1], 0.0) for share, its in streams if its], 0.0
    while left:
        rates = [share for share, _, _ in left]
        rates[0] = max(1 - sum(rates[1:]), 1e-9)
        phase = list(zip(left, rates, strict=True))
        # Until the next stream runs out, every one has a steady rate.
        span = min((its[0][0] - done) / rate for (_, its, done), rate in phase if rate)
        for (_, its, done), rate in phase:
            while its and rate and (until := (its[-1][0] - done) / rate) <= span:
                found.append((total + until, its.pop()[1]))
        left = [(share, its, done + rate * span) for (share, its, done), rate in phase if its]
        total += span
    return sorted(found, key=itemgetter(0))
