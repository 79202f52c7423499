"""Gives a new batch those answers of an earlier one that its requests would get today.

An answer's key is its route, its body as it was sent, and the weights that gave it. A result's line
notes the last of these, and any token limit that the contract added to the body.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from app.batches.repository import source_of
from app.batches.steps import Step
from app.contract.document import Limits, RequestRules
from app.contract.guard import Refusal, guard_body, limit_output
from app.contract.live import live_contract
from app.infra.db import now
from app.infra.scratch import scratch_database
from app.ledger import segments
from app.ledger.exchanges import read_exchanges
from app.ledger.models import Batch, State
from app.ledger.outcomes import Answer, basis, is_truncated, token_counts
from app.ledger.results import PAGE_BYTES, Input, Place, read_inputs, read_places, within
from app.ledger.validity import fault_of
from slackwater._shared.requests.fields import TOKEN_LIMITS, with_raised_limit
from slackwater._shared.requests.identity import Digest, canonical

_SCHEMA = """
    CREATE TABLE answers (key, raised_key, batch, segment, start, length);
    CREATE INDEX by_key ON answers (key);
    CREATE INDEX by_raised_key ON answers (raised_key);
    CREATE TABLE first_wordings (custom_id PRIMARY KEY, line);
"""


class _Today(NamedTuple):
    rules: RequestRules
    limits: Limits
    weights: Mapping[str, set[str]]


class _Match(NamedTuple):
    request: Input
    custom_id: str
    place: Place
    basis: dict[str, Any]


def reuse_answers(step: Step, draft: Batch, weights: Mapping[str, set[str]]) -> Counter[int]:
    """Finish the requests that have an answer, and return how many they are in each lane.

    `draft` stands for the batch, which has its rows and has not started. It takes the totals.
    """
    finished: Counter[int] = Counter()
    contract = live_contract(step.services).current()
    # What a URL leads to may have changed, so a request with one is never reused.
    rules = contract.requests.model_copy(update={"media_hosts": []})
    today = _Today(rules, contract.job_class(draft.queue_class).limits, weights)
    with closing(scratch_database(_SCHEMA)) as answers:
        _list_answers(step, answers)
        for page in read_inputs(step.services, draft, [State.PENDING]):
            matches = [match for request in page if (match := _take(answers, request, today))]
            finished.update(match.request.lane for match in matches)
            step.check()
            while some := within(PAGE_BYTES, matches, (match.place.length for match in matches)):
                _copy(step, draft, some)
                matches = matches[len(some) :]
    return finished


def _list_answers(step: Step, answers: sqlite3.Connection) -> None:
    """A retry holds only what its original lacked, so the original's answers count too."""
    chain, raised_limit = list(_lineage(step)), 0
    # A retry rewords a request whose answer was invalid. Its new answer is for the first wording.
    for batch in chain[1:]:
        for page in read_inputs(step.services, batch, [State.FAILED] if batch.invalid else []):
            step.check()
            rows = [(json.loads(request.line)["custom_id"], request.line) for request in page]
            answers.executemany("INSERT OR REPLACE INTO first_wordings VALUES (?, ?)", rows)
    for batch in chain:
        is_unchecked = step.batch.validate_answers and not batch.validate_answers
        for exchanges in read_exchanges(step.services, batch, [State.SUCCEEDED, State.TRUNCATED]):
            step.check()
            for stored, line in exchanges:
                request, result = json.loads(stored.line), json.loads(line)
                if is_unchecked and fault_of(request["body"], result["response"]["body"]):
                    continue
                request = _as_first_worded(answers, request) if batch.retry_of else request
                if (keys := _keys_of(request, result, raised_limit)) and stored.result:
                    row = (*keys, *stored.result)
                    answers.execute("INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?)", row)
        raised_limit = max(raised_limit, batch.retry_max_tokens or 0)


def _lineage(step: Step) -> Iterator[Batch]:
    batch_id = step.batch.reuse_from
    while batch_id:
        with step.services.db.read() as session:
            batch = source_of(session, batch_id)
        if batch:
            yield batch
        batch_id = batch.retry_of if batch else None


def _as_first_worded(answers: sqlite3.Connection, request: dict[str, Any]) -> dict[str, Any]:
    """With the token limit that it was sent with, which a retry may have raised."""
    query = "SELECT line FROM first_wordings WHERE custom_id = ?"
    if not (found := answers.execute(query, [request["custom_id"]]).fetchone()):
        return request
    body = request["body"]
    limits = {name: body[name] for name in TOKEN_LIMITS.get(request["url"], ()) if name in body}
    return request | {"body": json.loads(found[0])["body"] | limits}


def _keys_of(
    request: dict[str, Any], result: dict[str, Any], raised_limit: int
) -> tuple[str, str | None] | None:
    """The answer's own key, and the one that it also has under a limit that a retry has raised."""
    url, written, reply = request["url"], request["body"], result["response"]["body"]
    if (weights := result["slackwater"].get("weights")) is None:
        return None
    sent = written | result["slackwater"].get("defaults", {})
    key, tokens = _key(url, sent, weights), token_counts(reply)[1]
    if is_truncated(reply):
        # If it stopped short of its own limit, a setting of the server's cut it.
        limits = [sent[name] for name in TOKEN_LIMITS.get(url, ()) if name in sent]
        return (key, None) if any(isinstance(n, int) and n <= tokens for n in limits) else None
    # It ended by itself, and would have under any limit that it fits. Beam search is different.
    if tokens < raised_limit and not written.get("use_beam_search"):
        return key, _key(url, with_raised_limit(url, written, raised_limit), weights)
    return key, None


def _take(answers: sqlite3.Connection, request: Input, today: _Today) -> _Match | None:
    """Each answer is used once, so that requests repeated for sampling stay independent."""
    line = json.loads(request.line)
    url, written = line["url"], line["body"]
    try:
        guard_body(today.rules, "", written)
        sent = limit_output(today.limits, url, written)
    except Refusal:
        return None
    for weights in sorted(today.weights.get(written["model"], ())):
        key = _key(url, sent, weights)
        for column in ("key", "raised_key"):
            query = f"SELECT rowid, batch, segment, start, length FROM answers WHERE {column} = ?"
            if found := answers.execute(f"{query} ORDER BY rowid LIMIT 1", [key]).fetchone():
                answers.execute("DELETE FROM answers WHERE rowid = ?", found[:1])
                notes = basis(url, written, sent, weights)
                return _Match(request, line["custom_id"], Place(*found[1:]), notes)
    return None


def _copy(step: Step, draft: Batch, matches: list[_Match]) -> None:
    storage, entries = step.services.storage, []
    lines = read_places(storage, [match.place for match in matches])
    for (request, custom_id, place, notes), line in zip(matches, lines, strict=True):
        answer = Answer.reused(json.loads(line), place.batch_id)
        answer = replace(answer, notes=answer.notes | notes)
        entries.append(
            segments.Entry(request.position, request.lane, custom_id, answer, request.index)
        )
    stored = segments.store(storage, draft.id, entries, backend=None)
    with step.write() as (session, _):
        segments.record(session, draft, stored, now(session))


def _key(url: str, body: dict[str, Any], weights: str) -> str:
    return str(Digest(url, canonical(body), weights))
