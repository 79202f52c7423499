"""Saving results: first an immutable segment in the file store, then the rows that point to it.

A crash between the two leaves a segment that nothing points to, and requests that run again.
"""

import re
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Subquery, update
from sqlalchemy.orm import Session

from app.infra.storage import Storage
from app.ledger import bulk, pace
from app.ledger.models import Batch, Lane, Request, State, segment_key
from app.ledger.outcomes import (
    Answer,
    Outcome,
    describe_failure,
    is_empty,
    is_truncated,
    result_line,
    token_counts,
)

_MAX_ERROR_GROUPS = 20
_EXCERPT_CHARACTERS = 300
_NUMBERS = re.compile(r"\d+")
_RESULT_COLUMNS = ("state", "result_number", "segment", "result_offset", "result_length")


@dataclass(frozen=True, slots=True)
class Entry:
    position: int
    lane: int
    custom_id: str
    outcome: Outcome
    index: int
    """In the file."""


@dataclass(frozen=True, slots=True)
class Stored:
    entry: Entry
    segment: int
    offset: int
    length: int


def listed_in(keys: Subquery) -> ColumnElement[bool]:
    return (Request.batch_number == keys.c.batch_number) & (Request.position == keys.c.position)


def store(
    storage: Storage, batch_id: str, entries: Sequence[Entry], backend: str | None
) -> list[Stored]:
    if not entries:
        return []
    segment = secrets.randbits(63)
    content = bytearray()
    stored = []
    for entry in entries:
        line = result_line(batch_id, entry.index, entry.custom_id, entry.outcome, backend)
        stored.append(Stored(entry, segment, len(content), len(line)))
        content += line
    storage.put(segment_key(batch_id, segment), bytes(content))
    return stored


def record(session: Session, batch: Batch, results: Sequence[Stored], now: float) -> None:
    """Finish these requests. The caller has locked the batch, and knows that they are its own."""
    if not results:
        return
    first_number = batch.completed + batch.failed
    states = _add_to_totals(batch, [result.entry for result in results])
    batch.recent_results = len(results) + pace.faded(
        batch.recent_results, batch.recent_results_at, now
    )
    batch.recent_results_at = now

    rows = [
        (batch.number, one.entry.position, state, number, one.segment, one.offset, one.length)
        for number, (one, state) in enumerate(zip(results, states, strict=True), first_number)
    ]
    new = bulk.table(session, ("batch_number", "position", *_RESULT_COLUMNS), rows)
    connection = session.connection()
    connection.execute(
        update(Request)
        .where(listed_in(new))
        .values(claimed_by=None, **{name: new.c[name] for name in _RESULT_COLUMNS})
    )
    for lane, count in Counter(result.entry.lane for result in results).items():
        connection.execute(
            update(Lane)
            .where(Lane.batch_number == batch.number, Lane.number == lane)
            .values(unfinished=Lane.unfinished - count)
        )


def _add_to_totals(batch: Batch, entries: Sequence[Entry]) -> list[State]:
    states, usages, failures = [], [], []
    empty = 0
    for entry in entries:
        outcome = entry.outcome
        answer = outcome if isinstance(outcome, Answer) and outcome.status_code < 300 else None
        if answer:
            usages.append(token_counts(answer.body))
        if answer and not answer.fault:
            states.append(State.TRUNCATED if is_truncated(answer.body) else State.SUCCEEDED)
            empty += is_empty(answer.body)
        else:
            states.append(State.FAILED)
            failures.append(entry)
    batch.invalid += len(usages) + len(failures) - len(entries)
    batch.completed += len(entries) - len(failures)
    batch.failed += len(failures)
    batch.truncated += states.count(State.TRUNCATED)
    batch.empty += empty
    if usages:
        read, written, cached, reasoning = map(sum, zip(*usages, strict=True))
        batch.input_tokens += read
        batch.output_tokens += written
        batch.cached_tokens += cached
        batch.reasoning_tokens += reasoning
    if failures:
        batch.error_groups = grouped(batch.error_groups, failures)
    return states


def grouped(known: list[dict[str, Any]], failures: Sequence[Entry]) -> list[dict[str, Any]]:
    """Messages that differ only in their numbers are one error. The rarest are forgotten."""
    groups = {(group["code"], _NUMBERS.sub("#", group["message"])): dict(group) for group in known}
    for entry in failures:
        code, message = describe_failure(entry.outcome)
        message, custom_id = _excerpt(message), _excerpt(entry.custom_id)
        first = {"code": code, "message": message, "count": 0, "custom_id": custom_id}
        groups.setdefault((code, _NUMBERS.sub("#", message)), first)["count"] += 1
    return sorted(groups.values(), key=lambda group: -group["count"])[:_MAX_ERROR_GROUPS]


def _excerpt(text: str) -> str:
    """Without lone surrogates, which would make the batch impossible to show."""
    return text[:_EXCERPT_CHARACTERS].encode(errors="replace").decode()
