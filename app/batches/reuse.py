"""Gives a new batch the answers that an earlier one has to the same requests."""

import hashlib
import json
import sqlite3
from collections import Counter
from contextlib import closing
from typing import Any, NamedTuple

from app.batches.repository import source_of
from app.batches.steps import Step
from app.infra.db import now
from app.infra.scratch import scratch_database
from app.ledger import segments
from app.ledger.models import Batch, State
from app.ledger.outcomes import Answer
from app.ledger.results import PAGE_BYTES, Input, Place, read_inputs, read_places, within


class _Match(NamedTuple):
    request: Input
    custom_id: str
    place: Place


def reuse_answers(step: Step, draft: Batch) -> Counter[int]:
    """Finish the requests that have an answer, and return how many they are in each lane.

    `draft` stands for the batch, which has its rows and has not started. It takes the totals.
    """
    finished: Counter[int] = Counter()
    schema = "CREATE TABLE answers (key, batch, segment, start, length); "
    with closing(scratch_database(f"{schema} CREATE INDEX by_key ON answers (key)")) as answers:
        _list_answers(step, answers)
        for page in read_inputs(step.services, draft, [State.PENDING]):
            matches = [match for request in page if (match := _take(answers, request))]
            finished.update(match.request.lane for match in matches)
            step.check()
            while some := within(PAGE_BYTES, matches, (one.place.length for one in matches)):
                _copy(step, draft, some)
                matches = matches[len(some) :]
    return finished


def _list_answers(step: Step, answers: sqlite3.Connection) -> None:
    """A retry holds only what its original lacked, so the original's answers count too."""
    batch_id = step.batch.reuse_from
    while batch_id:
        with step.services.db.read() as session:
            if (batch := source_of(session, batch_id)) is None:
                return
        states = [] if batch.results_deleted else [State.SUCCEEDED, State.TRUNCATED]
        for page in read_inputs(step.services, batch, states):
            step.check()
            rows = [(_key(json.loads(one.line)), *one.result) for one in page if one.result]
            answers.executemany("INSERT INTO answers VALUES (?, ?, ?, ?, ?)", rows)
        batch_id = batch.retry_of


def _take(answers: sqlite3.Connection, request: Input) -> _Match | None:
    """Each answer is used once, so that requests repeated for sampling stay independent."""
    line = json.loads(request.line)
    query = "SELECT rowid, batch, segment, start, length FROM answers WHERE key = ? ORDER BY rowid"
    if found := answers.execute(f"{query} LIMIT 1", [_key(line)]).fetchone():
        answers.execute("DELETE FROM answers WHERE rowid = ?", found[:1])
        return _Match(request, line["custom_id"], Place(*found[1:]))
    return None


def _copy(step: Step, draft: Batch, matches: list[_Match]) -> None:
    storage = step.services.storage
    lines = read_places(storage, [match.place for match in matches])
    entries = [
        segments.Entry(
            *(request.position, request.lane, custom_id),
            Answer.reused(json.loads(line), place.batch_id),
            request.index,
        )
        for (request, custom_id, place), line in zip(matches, lines, strict=True)
    ]
    stored = segments.store(storage, draft.id, entries, backend=None)
    with step.write() as (session, _):
        segments.record(session, draft, stored, now(session))


def _key(line: dict[str, Any]) -> bytes:
    content = json.dumps([line["url"], line["body"]], sort_keys=True)
    return hashlib.sha256(content.encode()).digest()
