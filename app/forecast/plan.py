"""The forecast for one pool of engines: who goes first, and when each job ends. It does no I/O.

A job that its share brings in on time is *promised*. So is one that can be brought in with
capacity that the promised can spare, while its tenant's debt stays under a limit. A promised job
becomes *urgent*, and goes ahead of the shares, once it might be late without that. Any other keeps
to its share, and so cannot drag down the rest.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from app.contract.document import Contract
from app.forecast.capacity import HOUR, Capacity
from app.forecast.schemas import Cause, Ends
from app.forecast.shares import Account, QueuedJob, kept_by, play

DEBT_LIMIT_SECONDS = 8 * HOUR
"""A tenant may be ahead of its share by what the whole pool does in this long: a night's work."""
# Making some jobs urgent can press others. Any that are left are found by the next forecast.
_ROUNDS = 3
# How much of the usual new work gets ahead of a job: as expected, and on a bad day.
_ARRIVAL_FACTORS = 0.35, 2.0


class Prospect(NamedTuple):
    ends: Ends
    urgent: bool
    late_work: float
    """What is expected to be left of it when it is due."""


@dataclass(frozen=True, slots=True)
class Pool:
    """Engines that share work, and what they have to do."""

    capacity: Capacity
    contract: Contract
    jobs: Sequence[QueuedJob]
    """In the order of their arrival."""
    debts: Mapping[Account, float] = field(default_factory=dict)
    arrivals: float = 0.0
    """The work a second that has lately come, and may come again."""


def plan(pool: Pool) -> dict[QueuedJob, Prospect]:
    capacity, urgent = pool.capacity, set[QueuedJob]()
    positions = _positions(pool, urgent)
    promised = _promise(pool, positions)
    usual, crowded = (capacity.beside(pool.arrivals * factor) for factor in _ARRIVAL_FACTORS)
    for _ in range(_ROUNDS):
        pressed = {
            job
            for job in promised.keys() - urgent
            if job.was_urgent or _worst(pool, job, positions[job]) > crowded.work_by(job.due_at)
        }
        if not pressed:
            break
        urgent |= pressed
        positions = _positions(pool, urgent)
    return {
        job: Prospect(
            _ends(pool, usual, crowded, job, position, promised.get(job)),
            urgent=job in urgent,
            late_work=min(job.work, max(0.0, position - capacity.work_by(job.due_at))),
        )
        for job, position in positions.items()
    }


def _positions(pool: Pool, urgent: set[QueuedJob]) -> dict[QueuedJob, float]:
    played = play(pool.jobs, urgent, pool.debts, pool.contract, pool.capacity.now)
    return {job: max(position, job.work / job.reach) for job, position in played.items()}


def _promise(pool: Pool, by_shares: Mapping[QueuedJob, float]) -> dict[QueuedJob, float]:
    """The promised jobs, each with the position that it would have if all of them were urgent."""
    capacity, contract = pool.capacity, pool.contract
    fair = {name for name, own in contract.classes.items() if own.order == "fair"}
    jobs = sorted(
        (job for job in pool.jobs if job.admitted and job.account[0] in fair),
        key=lambda job: job.due_at,
    )
    usable = 1 - kept_by(contract, jobs) if len(jobs) > 1 else 1.0
    rooms = [capacity.work_by(job.due_at) for job in jobs]
    entitled = [by_shares[job] <= room for job, room in zip(jobs, rooms, strict=True)]
    before = accumulate(job.work * own for job, own in zip(jobs, entitled, strict=True))
    slacks = [
        room * usable - work if own else math.inf
        for room, work, own in zip(rooms, before, entitled, strict=True)
    ]
    # What goes ahead of a job also goes ahead of all that are due after it.
    lendable = list(accumulate(reversed(slacks), min))[::-1]

    is_shared = len({job.account for job in pool.jobs}) > 1
    limit = capacity.mean_rate * DEBT_LIMIT_SECONDS if is_shared else math.inf
    promised, debts, done, lent = {}, defaultdict(float, pool.debts), 0.0, 0.0
    for job, room, own, spare in zip(jobs, rooms, entitled, lendable, strict=True):
        position = max((done + job.work) / usable, job.work / job.reach)
        if own:
            if pool.debts.get(job.account, 0.0) <= limit:
                promised[job] = position
        elif (
            # It has the benefit of the doubt, since a wrong "cannot" would make itself true.
            # One that has come far is let finish a little late, or it would end very late.
            _best(pool, job, position) <= room + job.was_urgent * job.done / 2
            and lent + job.work <= spare
            and debts[job.account] + job.work <= limit
        ):
            promised[job], lent = position, lent + job.work
            debts[job.account] += job.work
        else:
            continue
        done += job.work
    return promised


def _best(pool: Pool, job: QueuedJob, position: float) -> float:
    return position / (1 + math.hypot(pool.capacity.spread, job.spread))


def _worst(pool: Pool, job: QueuedJob, position: float) -> float:
    return position * (1 + math.hypot(pool.capacity.spread, job.spread))


def _ends(
    pool: Pool,
    usual: Capacity,
    crowded: Capacity,
    job: QueuedJob,
    position: float,
    if_urgent: float | None,
) -> Ends:
    capacity, due_at = pool.capacity, job.due_at
    earliest = capacity.time_of(_best(pool, job, position))
    expected = usual.time_of(position)
    latest = crowded.time_of(_worst(pool, job, position))
    if if_urgent is not None:
        # New work cannot crowd out a promised job, which would become urgent first.
        expected = min(expected, max(due_at, capacity.time_of(if_urgent)))
        latest = min(latest, max(due_at, capacity.time_of(_worst(pool, job, if_urgent))))
    if _worst(pool, job, job.work / job.reach) <= capacity.work_by(due_at):
        cause = Cause.QUEUE
    else:
        is_held = capacity.held_from is not None and capacity.held_from < due_at
        cause = Cause.TIMETABLE if is_held else Cause.SIZE
    return Ends(min(earliest, expected), expected, latest, cause)
