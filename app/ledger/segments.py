"""Saving results: first an immutable segment in the file store, then the rows that point to it.

A crash between the two leaves a segment that nothing points to, and requests that run again.
"""

import re
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from app.infra.db import now
from app.infra.services import Services
from app.ledger import bulk
from app.ledger.lifecycle import ENDED, BatchStatus
from app.ledger.models import Batch, Lane, Request, State, input_folder, results_folder, segment_key
from app.ledger.outcomes import Outcome, describe_failure, result_line, tally
from app.ledger.results import RequestRow

_MAX_ERROR_GROUPS = 20
_EXCERPT_CHARACTERS = 300
_NUMBERS = re.compile(r"\d+")
_RESULT_COLUMNS = ("state", "result_number", "segment", "result_offset", "result_length")


@dataclass(slots=True)
class NewResult:
    position: int
    lane: int
    index: int
    """In the file."""
    custom_id: str
    outcome: Outcome
    span: tuple[int, ...] = ()
    """Its segment, offset and length, once it has been stored."""

    @classmethod
    def of(cls, row: RequestRow, outcome: Outcome) -> Self:
        return cls(row.position, row.lane, row.index, row.request["custom_id"], outcome)


def store(
    services: Services, batch_id: str, results: Sequence[NewResult], backend: str | None = None
) -> None:
    segment, content = secrets.randbits(63), bytearray()
    for result in results:
        line = result_line(batch_id, result.index, result.custom_id, result.outcome, backend)
        result.span = segment, len(content), len(line)
        content += line
    if content:
        services.storage.put(segment_key(batch_id, segment), bytes(content))


def record(session: Session, batch: Batch, results: Sequence[NewResult]) -> Counter[str]:
    """Finish these requests, and return what that added to the batch's totals.

    The caller has stored the results and locked the batch, and knows that they are its own.
    """
    if not results:
        return Counter()
    added = write_rows(session, batch, dict(enumerate(results, batch.completed + batch.failed)))
    for lane, count in Counter(result.lane for result in results).items():
        session.connection().execute(
            update(Lane)
            .where(Lane.batch_number == batch.number, Lane.number == lane)
            .values(unfinished=Lane.unfinished - count)
        )
    batch.count_recent(len(results), moment := now(session))
    if batch.status == BatchStatus.IN_PROGRESS and not batch.unfinished:
        batch.move(BatchStatus.FINALIZING, moment)
    return added


def write_rows(session: Session, batch: Batch, results: Mapping[int, NewResult]) -> Counter[str]:
    """Point the requests at these results, which are by their numbers, and count them."""
    added: Counter[str] = Counter()
    rows, failures = [], []
    for number, result in results.items():
        added.update(counts := tally(result.outcome))
        state = State.TRUNCATED if counts.get("truncated") else State.SUCCEEDED
        if "failed" in counts:
            state = State.FAILED
            failures.append(result)
        rows.append((batch.number, result.position, state, number, *result.span))
    new = bulk.table(session, ("batch_number", "position", *_RESULT_COLUMNS), rows)
    session.connection().execute(
        update(Request)
        .where(Request.batch_number == new.c.batch_number, Request.position == new.c.position)
        .values(claimed_by=None, **{name: new.c[name] for name in _RESULT_COLUMNS})
    )
    batch.add_to_totals(added)
    if failures:
        batch.error_groups = _grouped(batch.error_groups, failures)
    return added


def _grouped(known: list[dict[str, Any]], failures: Sequence[NewResult]) -> list[dict[str, Any]]:
    """Messages that differ only in their numbers are one error. The rarest are forgotten."""
    groups = {(group["code"], _NUMBERS.sub("#", group["message"])): dict(group) for group in known}
    for failure in failures:
        code, message = describe_failure(failure.outcome)
        message, custom_id = _excerpt(message), _excerpt(failure.custom_id)
        first = {"code": code, "message": message, "count": 0, "custom_id": custom_id}
        groups.setdefault((code, _NUMBERS.sub("#", message)), first)["count"] += 1
    return sorted(groups.values(), key=lambda group: -group["count"])[:_MAX_ERROR_GROUPS]


def _excerpt(text: str) -> str:
    """Without lone surrogates, which would make the batch impossible to show."""
    return text[:_EXCERPT_CHARACTERS].encode(errors="replace").decode()


def discard_late_writes(services: Services, batch_id: str) -> None:
    """For a worker that has lost a batch: what it stored last may have come after `prune`."""
    with services.db.read() as session:
        batch = session.scalar(select(Batch).where(Batch.id == batch_id, Batch.status.in_(ENDED)))
    if batch and batch.input_key is None:
        services.storage.delete_folder(input_folder(batch_id))
    if batch and (batch.results_deleted or not batch.total):
        services.storage.delete_folder(results_folder(batch_id))
