"""Reading a batch's requests and results back, a bounded page at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, TypeVar

from sqlalchemy import select

from app.infra.services import Services
from app.ledger import bulk
from app.ledger.models import Batch, Request, State, segment_key

Order = Literal["input", "finished"]
Row = TypeVar("Row")

PAGE_ROWS = 5000
_PAGE_BYTES = 8 * 1024**2


@dataclass(frozen=True, slots=True)
class Result:
    failed: bool
    line: bytes


@dataclass(frozen=True, slots=True)
class Input:
    position: int
    lane: int
    line: bytes


def read_results(
    services: Services, batch: Batch, order: Order, start: int, limit: int
) -> tuple[list[Result], bool]:
    """The results from number `start` on, up to the first gap, and whether more are ready."""
    column = Request.position if order == "input" else Request.result_number
    # Both kinds of number are without gaps. A range, unlike a limit, leaves no room for a bad plan.
    query = select(
        column, Request.state, Request.segment, Request.result_offset, Request.result_length
    ).where(Request.batch_number == batch.number, column.between(start, start + limit))
    with services.db.read() as session:
        found = bulk.fetch(session, query)
    ready = list(takewhile(lambda row: row[2] is not None, found))
    rows = within(_PAGE_BYTES, ready[:limit], [length for *_, length in ready])

    spans = defaultdict(list)
    for _, _, segment, offset, length in rows:
        spans[segment].append((offset, length))
    lines = {
        segment: iter(services.storage.read_spans(segment_key(batch.id, segment), wanted))
        for segment, wanted in spans.items()
    }
    results = [Result(row[1] == State.FAILED, next(lines[row[2]])) for row in rows]
    return results, len(rows) < len(ready)


def read_inputs(
    services: Services, batch: Batch, states: Collection[State]
) -> Iterator[list[Input]]:
    """The normalised lines of the requests that are in these states, in file order."""
    for start in range(0, batch.total if batch.input_key else 0, PAGE_ROWS):
        query = (
            select(Request.position, Request.lane, Request.input_offset, Request.input_length)
            .where(Request.batch_number == batch.number, Request.state.in_(states))
            .where(Request.position.between(start, start + PAGE_ROWS - 1))
        )
        with services.db.read() as session:
            left = bulk.fetch(session, query)
        while rows := within(_PAGE_BYTES, left, (length for *_, length in left)):
            spans = [(offset, length) for _, _, offset, length in rows]
            lines = services.storage.read_spans(batch.input_key or "", spans)
            yield [Input(row[0], row[1], line) for row, line in zip(rows, lines, strict=True)]
            left = left[len(rows) :]


def within(budget: int, rows: list[Row], sizes: Iterable[int]) -> list[Row]:
    """The first rows, up to and including the one that spends the budget."""
    for count, size in enumerate(sizes, 1):
        budget -= size
        if budget <= 0:
            return rows[:count]
    return rows
