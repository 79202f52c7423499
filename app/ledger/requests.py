"""The rows of a batch's requests, as ingest, finalize and deletion need them."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import delete, exists, func, insert, select
from sqlalchemy.orm import Session

from app.backends.models import Backend
from app.ledger import bulk
from app.ledger.models import IS_CLAIMED, Lane, Request
from app.ledger.results import PAGE_ROWS


class NewRequest(NamedTuple):
    batch_number: int
    position: int
    lane: int
    input_offset: int
    input_length: int
    file_index: int | None = None


def add(session: Session, requests: Sequence[NewRequest]) -> None:
    rows = select(bulk.table(session, NewRequest._fields, list(map(tuple, requests))))
    session.connection().execute(insert(Request).from_select(NewRequest._fields, rows))


def any_claimed(session: Session, batch_number: int) -> bool:
    # Naming the backends lets the planner use the index of claims.
    by_a_backend = Request.claimed_by.in_(select(Backend.id))
    claimed = exists().where(IS_CLAIMED, by_a_backend, Request.batch_number == batch_number)
    return bool(session.scalar(select(claimed)))


def result_bytes(session: Session, batch_number: int) -> int:
    total = select(func.sum(Request.result_length)).where(Request.batch_number == batch_number)
    return int(session.scalar(total) or 0)


def delete_some(session: Session, number: int) -> bool:
    """One transaction's worth, so that other writers get their turn. False when none is left."""
    of_batch = Request.batch_number == number
    first = session.scalar(select(func.min(Request.position)).where(of_batch))
    if first is None:
        session.execute(delete(Lane).where(Lane.batch_number == number))
        return False
    page = delete(Request).where(of_batch, Request.position < first + PAGE_ROWS)
    session.connection().execute(page)
    return True
