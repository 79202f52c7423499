"""Gives a new batch those answers of an earlier one that its requests would get today.

An answer's key is its route, its body as it was sent, and the weights that gave it. A result's line
notes the last of these, and any token limit that the contract added to the body.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from app.batches.leases import BatchLease
from app.batches.repository import lineage
from app.contract.guard import guard_body, limit_output
from app.contract.live import live_contract
from app.http.errors import InvalidRequest
from app.infra.scratch import scratch_database
from app.ledger import segments
from app.ledger.models import Batch, State
from app.ledger.outcomes import Answer, basis, is_truncated, token_counts
from app.ledger.results import RequestRow, read_all
from app.ledger.segments import NewResult
from app.ledger.validity import fault_of
from slackwater._shared.requests.fields import TOKEN_LIMITS, with_raised_limit
from slackwater._shared.requests.identity import Digest, canonical

_SCHEMA = """
    CREATE TABLE wanted (key, position, lane, file_index, custom_id, basis);
    CREATE INDEX by_key ON wanted (key);
    CREATE INDEX by_position ON wanted (position);
    CREATE TABLE first_wordings (custom_id PRIMARY KEY, body);
"""
_EARLIEST = """
    SELECT position, lane, file_index, custom_id, basis FROM wanted
    WHERE key = ? ORDER BY rowid LIMIT 1
"""
_ANSWERED = State.SUCCEEDED, State.TRUNCATED
# These notes of a result's line are about the request that it was first given to.
_NOT_TAKEN_OVER = ("index", "backend", "defaults", "packed")


def reuse_answers(lease: BatchLease, weights: Mapping[str, set[str]]) -> Counter[int]:
    """Finish the requests that have an answer, and return how many they are in each lane.

    The batch has its rows and has not started. The lease's copy of it takes the totals.
    """
    services, draft = lease.services, lease.batch
    finished: Counter[int] = Counter()
    with services.db.read() as session:
        # A retry holds only what its original lacked, so the original's answers count too.
        sources, raised_limit = list(lineage(session, draft.reuse_from)), 0
    with closing(scratch_database(_SCHEMA)) as scratch:
        _list_wanted(lease, scratch, weights)
        _list_first_wordings(lease, scratch, sources[1:])
        for source in sources:
            for page in read_all(services, source, _ANSWERED, results=True):
                lease.check()
                taken = (_take(scratch, draft, source, row, raised_limit) for row in page)
                if results := [result for result in taken if result]:
                    segments.store(services, draft.id, results)
                    with lease.write() as (session, _):
                        segments.record(session, draft, results)
                    finished.update(result.lane for result in results)
            raised_limit = max(raised_limit, source.retry_max_tokens or 0)
    return finished


def _list_wanted(
    lease: BatchLease, scratch: sqlite3.Connection, weights: Mapping[str, set[str]]
) -> None:
    """Each request of the new batch, under every key that its answer could have today."""
    contract = live_contract(lease.services).current()
    # What a URL leads to may have changed, so a request with one is never reused.
    rules = contract.requests.model_copy(update={"media_hosts": []})
    limits = contract.job_class(lease.batch.queue_class).limits
    for page in read_all(lease.services, lease.batch, [State.PENDING]):
        lease.check()
        for row in page:
            url, written = row.request["url"], row.request["body"]
            place = row.position, row.lane, row.index, row.request["custom_id"]
            with suppress(InvalidRequest):
                guard_body(rules, "", written)
                sent = limit_output(limits, url, written)
                for id in weights.get(written["model"], ()):
                    wanted = _key(url, sent, id), *place, json.dumps(basis(url, written, sent, id))
                    scratch.execute("INSERT INTO wanted VALUES (?, ?, ?, ?, ?, ?)", wanted)


def _list_first_wordings(
    lease: BatchLease, scratch: sqlite3.Connection, retried: list[Batch]
) -> None:
    """A retry rewords a request whose answer was invalid. Its answer is for the first wording."""
    for batch in retried:
        for page in read_all(lease.services, batch, [State.FAILED]) if batch.invalid else ():
            lease.check()
            rows = [(row.request["custom_id"], json.dumps(row.request["body"])) for row in page]
            scratch.executemany("INSERT OR REPLACE INTO first_wordings VALUES (?, ?)", rows)


def _take(
    scratch: sqlite3.Connection, draft: Batch, source: Batch, row: RequestRow, raised_limit: int
) -> NewResult | None:
    """An answer goes to one request, so that requests repeated for sampling stay independent."""
    url, written = row.request["url"], row.request["body"]
    answer = Answer.from_line(json.loads(row.line))
    if draft.validate_answers and not source.validate_answers and fault_of(written, answer.body):
        return None
    query = "SELECT body FROM first_wordings WHERE custom_id = ?"
    if source.retry_of and (first := scratch.execute(query, [row.request["custom_id"]]).fetchone()):
        # With the token limit that it was sent with, which a retry may have raised.
        limits = {name: written[name] for name in TOKEN_LIMITS.get(url, ()) if name in written}
        written = json.loads(first[0]) | limits
    for key in _keys_of(url, written, answer, raised_limit):
        if found := scratch.execute(_EARLIEST, [key]).fetchone():
            position, lane, index, custom_id, new_basis = found
            scratch.execute("DELETE FROM wanted WHERE position = ?", [position])
            notes = {name: n for name, n in answer.notes.items() if name not in _NOT_TAKEN_OVER}
            notes |= json.loads(new_basis) | {"reused_from": source.id}
            return NewResult(position, lane, index, custom_id, replace(answer, notes=notes))
    return None


def _keys_of(url: str, written: dict[str, Any], answer: Answer, raised_limit: int) -> Iterator[str]:
    """The answer's own key, and the one that it also has under a limit that a retry has raised."""
    if (weights := answer.notes.get("weights")) is None:
        return
    sent, tokens = written | answer.notes.get("defaults", {}), token_counts(answer.body)[1]
    if is_truncated(answer.body):
        # If it stopped short of its own limit, a setting of the server's cut it.
        limits = [sent[name] for name in TOKEN_LIMITS.get(url, ()) if name in sent]
        if any(isinstance(limit, int) and limit <= tokens for limit in limits):
            yield _key(url, sent, weights)
        return
    yield _key(url, sent, weights)
    # It ended by itself, and would have under any limit that it fits. Beam search is different.
    if tokens < raised_limit and not written.get("use_beam_search"):
        yield _key(url, with_raised_limit(url, written, raised_limit), weights)


def _key(url: str, body: dict[str, Any], weights: str) -> str:
    return str(Digest(url, canonical(body), weights))
