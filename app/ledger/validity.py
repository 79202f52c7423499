"""In a batch that validates, an answer that is not what its request asked for counts as failed.

The dispatcher checks each answer against its request's schema. A client's own validators are code
that only the client has, so it reports what they refuse.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import bindparam, select, update

from app.infra.services import Services
from app.ledger import bulk, segments
from app.ledger.late_writes import discard_late_writes
from app.ledger.ledger import Finished
from app.ledger.models import FILE_INDEX, Batch, Request, State
from app.ledger.outcomes import Answer, Unanswered, is_empty
from app.ledger.results import PAGE_BYTES, Place, read_places, within
from slackwater._shared.results.result import parse_reply
from slackwater._shared.results.validity import INVALID, bounded_check, schema_in

_ANSWERED = Request.state.in_([State.SUCCEEDED, State.TRUNCATED])


def validate_all(services: Services, finished: Sequence[Finished]) -> list[Finished]:
    """With the faults of the answers whose batches validate."""
    ids = {done.claim.batch_id for done in finished if schema_in(done.claim.body) is not None}
    if ids:
        with services.db.read() as session:
            ids = set(
                session.scalars(select(Batch.id).where(Batch.id.in_(ids), Batch.validate_answers))
            )
    return [_validated(done) if done.claim.batch_id in ids else done for done in finished]


def _validated(done: Finished) -> Finished:
    answer = done.outcome
    if not isinstance(answer, Answer) or answer.status_code >= 300:
        return done
    return Finished(done.claim, replace(answer, fault=fault_of(done.claim.body, answer.body)))


def fault_of(request: Mapping[str, Any], reply: dict[str, Any]) -> Unanswered | None:
    """How the reply breaks the request's schema, if it does."""
    if (schema := schema_in(request)) is None:
        return None
    try:
        problem = bounded_check(schema, parse_reply("", reply, {}))
    except Exception:  # A reply may have any shape, and must not hold up the others.
        return Unanswered(INVALID, "The reply holds no answer that could be read.")
    return Unanswered(problem.code, problem.message) if problem else None


def reject(services: Services, batch: Batch, faults: Mapping[int, Unanswered]) -> None:
    """Fail the answers at these places in the file. One that has failed already is left alone."""
    index = Request.file_index if batch.group_prefixes else Request.position
    query = select(
        *(Request.position, Request.lane, FILE_INDEX),
        *(Request.segment, Request.result_offset, Request.result_length),
    ).where(Request.batch_number == batch.number, index.in_(faults), _ANSWERED)
    with services.db.read() as session:
        left = bulk.fetch(session, query)
    while rows := within(PAGE_BYTES, left, (row[-1] for row in left)):
        lines = read_places(services.storage, [Place(batch.id, *row[3:]) for row in rows])
        entries = []
        for (position, lane, place, *_), line in zip(rows, map(json.loads, lines), strict=True):
            # These notes include the backend's name.
            reply, notes = line["response"], line["slackwater"]
            answer = Answer(200, reply["body"], reply["request_id"], 0, notes, fault=faults[place])
            entries.append(segments.Entry(position, lane, line["custom_id"], answer, place))
        stored = segments.store(services.storage, batch.id, entries, backend=None)
        _record(services, batch.number, {result.entry.position: result for result in stored})
        discard_late_writes(services, batch.id)
        left = left[len(rows) :]


def _record(services: Services, number: int, stored: Mapping[int, segments.Stored]) -> None:
    of_batch = Request.batch_number == number
    with services.db.write() as session:
        batch = session.get_one(Batch, number, with_for_update=True)
        # Another client may have reported the same answers meanwhile.
        query = select(Request.position, Request.state).where(of_batch, _ANSWERED)
        states = dict(session.execute(query.where(Request.position.in_(stored))).tuples().all())
        if not (results := [stored[position] for position in states]) or batch.results_deleted:
            return
        session.connection().execute(
            update(Request)
            .where(of_batch, Request.position == bindparam("at"))
            .values(state=State.FAILED),
            [
                {
                    "at": result.entry.position,
                    "segment": result.segment,
                    "result_offset": result.offset,
                    "result_length": result.length,
                }
                for result in results
            ],
        )
        entries = [result.entry for result in results]
        answers = [entry.outcome for entry in entries if isinstance(entry.outcome, Answer)]
        batch.completed -= len(results)
        batch.failed += len(results)
        batch.invalid += len(results)
        batch.truncated -= sum(state == State.TRUNCATED for state in states.values())
        batch.reused -= sum("reused_from" in answer.notes for answer in answers)
        batch.empty = max(0, batch.empty - sum(is_empty(answer.body) for answer in answers))
        batch.error_groups = segments.grouped(batch.error_groups, entries)
