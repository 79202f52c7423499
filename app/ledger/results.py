"""Reading a batch's requests and results back, a bounded page at a time."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from sqlalchemy import ColumnElement, func, select

from app.infra.services import Services
from app.ledger import bulk
from app.ledger.models import Batch, Request, State, segment_key
from slackwater._shared.results.result import prompt_of

Order = Literal["input", "finished"]

PAGE_ROWS = 5000
# A page stops growing at this size, so that a file of images fits in memory like one of text.
_PAGE_BYTES = 8 * 1024**2

ROWS = select(
    func.coalesce(Request.file_index, Request.position).label("file_order"),
    *(Request.position, Request.lane, Request.state, Request.attempts),
    *(Request.input_offset, Request.input_length),
    *(Request.result_number, Request.segment, Request.result_offset, Request.result_length),
)


@dataclass(slots=True)
class RequestRow:
    """One of `ROWS`, with whatever text has been loaded for it."""

    index: int
    """In the file."""
    position: int
    lane: int
    state: int
    attempts: int
    input_offset: int
    input_length: int
    result_number: int
    """It and the next three are None until the request has finished."""
    segment: int
    result_offset: int
    result_length: int
    crashes: int | None = None
    request: dict[str, Any] = field(default_factory=dict)
    """Its line in the normalised input."""
    line: bytes = b""
    """Its line in the output or error file."""

    @property
    def prompt(self) -> str | None:
        return prompt_of(self.request["body"]) if self.request else None


def file_order(batch: Batch) -> ColumnElement[Any]:
    """A column that has an index, which `ROWS`' own expression has not."""
    return (Request.file_index if batch.group_prefixes else Request.position).expression


def find_rows(services: Services, batch: Batch, *where: ColumnElement[bool]) -> list[RequestRow]:
    """In file order. Numbers have no gaps, so give a range: a limit leaves room for a bad plan."""
    query = ROWS.where(Request.batch_number == batch.number, *where)
    with services.db.read() as session:
        return [RequestRow(*row) for row in bulk.fetch(session, query)]


def first_page(rows: list[RequestRow], *, requests: bool, results: bool) -> list[RequestRow]:
    """The first rows, up to and including the one whose text fills a page."""
    size = 0
    for count, row in enumerate(rows, 1):
        size += (row.input_length if requests else 0) + (row.result_length if results else 0)
        if size >= _PAGE_BYTES:
            return rows[:count]
    return rows[:]


def load_requests(services: Services, batch: Batch, rows: list[RequestRow]) -> None:
    """They stay empty once the batch's input file is gone."""
    if batch.input_key:
        spans = [(row.input_offset, row.input_length) for row in rows]
        for row, line in zip(
            rows, services.storage.read_spans(batch.input_key, spans), strict=True
        ):
            row.request = json.loads(line)


def _load_results(services: Services, batch: Batch, rows: list[RequestRow]) -> None:
    by_segment = defaultdict(list)
    for row in rows:
        by_segment[segment_key(batch.id, row.segment)].append(row)
    for key, group in by_segment.items():
        spans = [(row.result_offset, row.result_length) for row in group]
        for row, line in zip(group, services.storage.read_spans(key, spans), strict=True):
            row.line = line


def load_pages(
    services: Services, batch: Batch, rows: list[RequestRow], *, requests: bool, results: bool
) -> Iterator[list[RequestRow]]:
    """Each page is taken out of `rows`, so that its text does not outlive it."""
    while page := first_page(rows, requests=requests, results=results):
        del rows[: len(page)]
        load_requests(services, batch, page if requests else [])
        _load_results(services, batch, page if results else [])
        yield page


def read_all(
    services: Services,
    batch: Batch,
    states: Collection[State],
    *,
    requests: bool = True,
    results: bool = False,
) -> Iterator[list[RequestRow]]:
    """Pages of the requests in these states, in file order. None if their text has been deleted."""
    if (requests and not batch.input_key) or (results and batch.results_deleted):
        return
    for start in range(0, batch.total, PAGE_ROWS):
        in_range = file_order(batch).between(start, start + PAGE_ROWS - 1)
        rows = find_rows(services, batch, in_range, Request.state.in_(states))
        yield from load_pages(services, batch, rows, requests=requests, results=results)


def read_results(
    services: Services, batch: Batch, order: Order, start: int, limit: int, requests: bool = False
) -> tuple[list[RequestRow], bool]:
    """The results from number `start` on, up to the first gap, and whether more are ready."""
    number = file_order(batch) if order == "input" else Request.result_number
    rows = find_rows(services, batch, number.between(start, min(start + limit, batch.total - 1)))
    if order == "finished":
        rows.sort(key=lambda row: row.result_number)
    ready = list(takewhile(lambda row: row.segment is not None, rows))
    page = next(load_pages(services, batch, ready[:limit], requests=requests, results=True), [])
    return page, len(page) < len(ready)


def first_body(services: Services, batch: Batch) -> dict[str, Any] | None:
    """That of the file's first request. None before the batch starts, and once its file is gone."""
    rows = find_rows(services, batch, file_order(batch) == 0)
    load_requests(services, batch, rows)
    return rows[0].request.get("body") if rows else None
