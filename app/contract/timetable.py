"""When the contract's timetable holds batch work on a backend. Nothing here does I/O."""

import math
from collections.abc import Iterator
from datetime import datetime
from itertools import chain, groupby, pairwise
from zoneinfo import ZoneInfo

from app.contract.document import Contract

# Every time zone's offset from UTC is a multiple of this, and so is each moment at which one moves.
_QUARTER_SECONDS = 900


def holds_between(
    contract: Contract, backend: str, start: float, end: float
) -> Iterator[tuple[float, float]]:
    """The Unix times at which each hold begins and ends, in order, cut off at `start` and `end`."""
    pieces = pairwise(chain([start], _possible_changes(contract, start, end), [end]))
    for is_held, alike in groupby(pieces, key=lambda piece: contract.holds(backend, piece[0])):
        if is_held:
            held = list(alike)
            yield held[0][0], held[-1][1]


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
