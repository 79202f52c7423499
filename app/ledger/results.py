"""Reading a batch's requests and results back, a bounded page at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal, NamedTuple, TypeVar

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import InstrumentedAttribute

from app.infra.services import Services
from app.infra.storage import Storage
from app.ledger import bulk
from app.ledger.models import Batch, Request, State, segment_key

Order = Literal["input", "finished"]
Row = TypeVar("Row")

PAGE_ROWS = 5000
PAGE_BYTES = 8 * 1024**2
_PLACE = Request.segment, Request.result_offset, Request.result_length


@dataclass(frozen=True, slots=True)
class Result:
    failed: bool
    line: bytes


class Place(NamedTuple):
    """Where a result is stored."""

    batch_id: str
    segment: int
    offset: int
    length: int


@dataclass(frozen=True, slots=True)
class Input:
    index: int
    """In the file."""
    position: int
    lane: int
    line: bytes
    result: Place | None


def read_results(
    services: Services, batch: Batch, order: Order, start: int, limit: int
) -> tuple[list[Result], bool]:
    """The results from number `start` on, up to the first gap, and whether more are ready."""
    column = _file_order(batch) if order == "input" else Request.result_number
    # Both kinds of number are without gaps. A range, unlike a limit, leaves no room for a bad plan.
    in_range = column.between(start, min(start + limit, batch.total - 1))
    query = select(column, Request.state, *_PLACE).where(_of(batch), in_range)
    with services.db.read() as session:
        found = bulk.fetch(session, query)
    ready = list(takewhile(lambda row: row[2] is not None, found))
    rows = within(PAGE_BYTES, ready[:limit], [length for *_, length in ready])
    lines = read_places(services.storage, [Place(batch.id, *row[2:]) for row in rows])
    results = [Result(row[1] == State.FAILED, line) for row, line in zip(rows, lines, strict=True)]
    return results, len(rows) < len(ready)


def read_places(storage: Storage, places: Sequence[Place]) -> list[bytes]:
    spans = defaultdict(list)
    for place in places:
        spans[place[:2]].append(place[2:])
    lines = {key: iter(storage.read_spans(segment_key(*key), spans[key])) for key in spans}
    return [next(lines[place[:2]]) for place in places]


def read_inputs(
    services: Services, batch: Batch, states: Collection[State]
) -> Iterator[list[Input]]:
    """The normalised lines of the requests that are in these states, in file order."""
    index = _file_order(batch)
    columns = Request.position, Request.lane, Request.input_offset, Request.input_length, *_PLACE
    for start in range(0, batch.total if batch.input_key else 0, PAGE_ROWS):
        query = select(index.label("file_order"), *columns).where(
            _of(batch), Request.state.in_(states), index.between(start, start + PAGE_ROWS - 1)
        )
        with services.db.read() as session:
            left = bulk.fetch(session, query)
        while rows := within(PAGE_BYTES, left, (row[4] for row in left)):
            spans = [(row[3], row[4]) for row in rows]
            lines = services.storage.read_spans(batch.input_key or "", spans)
            yield [
                Input(row[0], row[1], row[2], line, row[5] and Place(batch.id, *row[5:]))
                for row, line in zip(rows, lines, strict=True)
            ]
            left = left[len(rows) :]


def _of(batch: Batch) -> ColumnElement[bool]:
    return Request.batch_number == batch.number


def _file_order(batch: Batch) -> InstrumentedAttribute[Any]:
    return Request.file_index if batch.group_prefixes else Request.position


def within(budget: int, rows: list[Row], sizes: Iterable[int]) -> list[Row]:
    """The first rows, up to and including the one that spends the budget."""
    for count, size in enumerate(sizes, 1):
        budget -= size
        if budget <= 0:
            return rows[:count]
    return rows
