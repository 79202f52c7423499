"""Reads a batch, and its results page by page. A broken page is asked for again, by its cursor."""

import math
from collections.abc import Iterator
from typing import Literal, TypeAlias

from slackwater._http.connection import Connection, poll_pauses
from slackwater._http.errors import BatchFailedError, ignoring
from slackwater._http.threads import sleep
from slackwater._shared.results.result import Line, overlay
from slackwater._shared.results.status import Status, parse_status

Order: TypeAlias = Literal["input", "finished"]

PAGE_LINES = 1000


def read_status(connection: Connection, batch_id: str, until: float = math.inf) -> Status:
    return parse_status(connection.get(f"/v1/batches/{batch_id}", until))


def read_lines(
    connection: Connection, batch_id: str, *, order: Order, start: int, wait: bool, prompts: bool
) -> Iterator[Line]:
    cursor, pauses = start, poll_pauses()
    while True:
        page = connection.get(
            f"/slackwater/v1/batches/{batch_id}/results",
            order=order,
            cursor=cursor,
            limit=PAGE_LINES,
            prompts=prompts,
        )
        if page["status"] == "failed" and not page["data"]:
            raise BatchFailedError(read_status(connection, batch_id))
        for line, prompt in zip(page["data"], page["prompts"] or (), strict=False):
            line["slackwater"]["prompt"] = prompt
        yield from page["data"]
        cursor = page["next_cursor"]
        if page["has_more"]:
            continue
        if page["done"] or not wait:
            return
        sleep(next(pauses))


def read_merged(connection: Connection, batch_id: str, prompts: bool) -> Iterator[Line]:
    """The lines of the first batch in a chain of retries, each replaced by its latest outcome."""
    lines = read_lines(connection, batch_id, order="input", start=0, wait=True, prompts=prompts)
    earlier = read_status(connection, batch_id).batch["slackwater"]["retry_of"]
    return overlay(read_merged(connection, earlier, prompts), lines) if earlier else lines


def lineage(connection: Connection, status: Status) -> list[Status]:
    """The batch, the one that it is a retry of, and so on, as far as they have not been deleted."""
    chain = [status]
    with ignoring(404):
        while earlier := chain[-1].batch["slackwater"]["retry_of"]:
            chain.append(read_status(connection, earlier))
    return chain
