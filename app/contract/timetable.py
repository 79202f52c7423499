"""What the contract's timetable asks of a backend over a span of time. Nothing here does I/O."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from app.contract.document import Bound, Contract

# Every time zone's offset from UTC is a multiple of this, and so is each moment at which one moves.
_QUARTER_SECONDS = 900
# A hold that has not ended after a week and a day never ends.
_LOOK_AHEAD_SECONDS = 8 * 86400


@dataclass(frozen=True, slots=True)
class Span:
    """The Unix times from `start` up to `end`, during which the same terms apply."""

    start: float
    end: float
    bound: Bound | None
    """None during a hold."""


def spans(contract: Contract, backend: str, start: float, end: float) -> Iterator[Span]:
    """Cover the time from `start` to `end` in order, without gaps. Neighbours always differ."""

    def terms(at: float) -> Bound | None:
        return None if contract.holds(backend, at) else contract.bound_on(backend, at)

    current = terms(start)
    for moment in _possible_changes(contract, start, end):
        if (following := terms(moment)) != current:
            yield Span(start, moment, current)
            start, current = moment, following
    yield Span(start, end, current)


def hold_ends(contract: Contract, backend: str, at: float) -> datetime | None:
    """When the hold in force at this time ends, on the timetable's clock, if it ever does."""
    assert contract.timetable
    horizon = at + _LOOK_AHEAD_SECONDS
    end = next(spans(contract, backend, at, horizon)).end
    zone = ZoneInfo(contract.timetable.time_zone)
    return datetime.fromtimestamp(end, zone) if end < horizon else None


def _possible_changes(contract: Contract, start: float, end: float) -> Iterator[float]:
    """The moments at which the local clock shows midnight or an end of a period, or is changed."""
    if contract.timetable is None:
        return
    edges = {0}.union(*(period.minutes for period in contract.timetable.periods))
    phases = sorted({60 * minute % _QUARTER_SECONDS for minute in edges})
    zone, before = ZoneInfo(contract.timetable.time_zone), None
    for quarter in range(int(start // _QUARTER_SECONDS), math.ceil(end / _QUARTER_SECONDS)):
        for phase in phases:
            local = datetime.fromtimestamp(moment := quarter * _QUARTER_SECONDS + phase, zone)
            is_edge = 60 * local.hour + local.minute in edges
            if start < moment < end and (is_edge or local.utcoffset() != before):
                yield moment
            before = local.utcoffset()
