"""In a batch that validates, an answer that is not what its request asked for counts as failed.

The dispatcher checks each answer against its request's schema. A client's own validators are code
that only the client has, so it reports what they refuse.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import select

from app.infra.services import Services
from app.ledger import segments
from app.ledger.ledger import Finished
from app.ledger.models import Batch, Request, State
from app.ledger.outcomes import Answer, Unanswered, tally
from app.ledger.results import file_order, find_rows, load_pages
from slackwater._shared.results.result import parse_reply
from slackwater._shared.results.validity import INVALID, bounded_check, schema_in

_ANSWERED = Request.state.in_([State.SUCCEEDED, State.TRUNCATED])


def validate_all(services: Services, finished: Sequence[Finished]) -> list[Finished]:
    """With the faults of the answers whose batches validate."""
    ids = {done.claim.batch_id for done in finished if schema_in(done.claim.body) is not None}
    if ids:
        validating = select(Batch.id).where(Batch.id.in_(ids), Batch.validate_answers)
        with services.db.read() as session:
            ids = set(session.scalars(validating))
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


def reject(services: Services, batch: Batch, reasons: Mapping[int, str]) -> None:
    """Fail the answers at these places in the file. One that has failed already is left alone."""
    rows = find_rows(services, batch, file_order(batch).in_(reasons), _ANSWERED)
    for page in load_pages(services, batch, rows, requests=True, results=True):
        answers = {row.position: Answer.from_line(json.loads(row.line)) for row in page}
        results = {}
        for row in page:
            refused = replace(answers[row.position], fault=Unanswered(INVALID, reasons[row.index]))
            results[row.result_number] = segments.NewResult.of(row, refused)
        try:
            _replace(services, batch, answers, results)
        finally:
            segments.discard_late_writes(services, batch.id)


def _replace(
    services: Services,
    batch: Batch,
    answers: Mapping[int, Answer],
    results: Mapping[int, segments.NewResult],
) -> None:
    """`answers` are by position, and the `results` that replace them are by number."""
    segments.store(services, batch.id, list(results.values()))
    # Another client may have reported the same answers meanwhile.
    standing = select(Request.position).where(Request.batch_number == batch.number, _ANSWERED)
    with services.db.write() as session:
        locked = session.get_one(Batch, batch.number, with_for_update=True)
        if not locked.results_deleted:
            left = set(session.scalars(standing.where(Request.position.in_(answers))))
            for position in left:
                locked.add_to_totals({name: -n for name, n in tally(answers[position]).items()})
            # An empty answer that was reused had not been counted.
            locked.empty = max(0, locked.empty)
            results = {n: result for n, result in results.items() if result.position in left}
            segments.write_rows(session, locked, results)
