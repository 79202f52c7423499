"""Reading requests beside their results."""

import json
from collections.abc import Collection, Iterator

from sqlalchemy import select

from app.infra.services import Services
from app.ledger import bulk
from app.ledger.models import Batch, Request, State
from app.ledger.results import PAGE_BYTES, Input, Order, read_inputs, read_places, within
from slackwater._shared.results.result import prompt_of


def read_exchanges(
    services: Services, batch: Batch, states: Collection[State]
) -> Iterator[list[tuple[Input, bytes]]]:
    """Pages of the finished requests in these states, in file order, with their results."""
    for page in read_inputs(services, batch, [] if batch.results_deleted else states):
        left = [(request, request.result) for request in page if request.result]
        while some := within(PAGE_BYTES, left, (place.length for _, place in left)):
            results = read_places(services.storage, [place for _, place in some])
            yield [(request, line) for (request, _), line in zip(some, results, strict=True)]
            left = left[len(some) :]


def read_bodies(
    services: Services, batch: Batch, order: Order, start: int, count: int
) -> list[dict[str, object]]:
    """Those of the requests from number `start` on. Large ones make it fewer than `count`."""
    if not (batch.input_key and count):
        return []
    in_file = Request.file_index if batch.group_prefixes else Request.position
    number = in_file if order == "input" else Request.result_number
    query = select(number, Request.input_offset, Request.input_length).where(
        Request.batch_number == batch.number, number.between(start, start + count - 1)
    )
    with services.db.read() as session:
        rows = bulk.fetch(session, query)
    spans = [(row[1], row[2]) for row in within(PAGE_BYTES, rows, (row[2] for row in rows))]
    return [
        json.loads(line)["body"] for line in services.storage.read_spans(batch.input_key, spans)
    ]


def read_prompts(
    services: Services, batch: Batch, order: Order, start: int, count: int
) -> list[str | None]:
    """As `read_bodies`. Each is None once the batch's input file is gone."""
    bodies = read_bodies(services, batch, order, start, count)
    return list(map(prompt_of, bodies)) or [None] * count
