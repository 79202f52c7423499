"""Deleting what an ended batch no longer needs. Its own row stays."""

import time

from sqlalchemy import delete, exists, func, select
from sqlalchemy.orm import Session, aliased

from app.batches.quotations import erase_quotations
from app.files.models import File
from app.infra.db import NOW
from app.infra.services import Services
from app.ledger.lifecycle import ENDED, Status
from app.ledger.models import Batch, Lane, Request, input_folder, results_folder
from app.ledger.results import PAGE_ROWS

_PAGES_AT_ONCE = 50

_Retry = aliased(Batch)
_DUE = (
    Batch.untidy,
    Batch.status.in_(ENDED),
    ~exists().where(_Retry.retry_of == Batch.id, _Retry.status == Status.VALIDATING),
)


def to_prune(session: Session, limit: int) -> list[int]:
    return list(session.scalars(select(Batch.number).where(*_DUE).limit(limit)))


def prune(services: Services, number: int) -> None:
    with services.db.write() as session:
        # Asked after the lock is had, or PostgreSQL would overlook a retry that it waited for.
        batch = session.get_one(Batch, number, with_for_update=True)
        if not session.scalar(select(Batch.number).where(Batch.number == number, *_DUE)):
            return
        files_gone = _files_gone(session, batch)
        if any(files_gone):
            erase_quotations(batch)
        # A batch that never started, or has been deleted, needs neither its copy nor its segments.
        needs_neither = not batch.total or batch.deleted_at is not None
        input_gone, results_gone = (gone or needs_neither for gone in files_gone)
        if input_gone:
            batch.input_key = None
    if input_gone:
        services.storage.delete_folder(input_folder(batch.id))
    if results_gone:
        services.storage.delete_folder(results_folder(batch.id))
    if input_gone and results_gone and not _delete_requests(services, number):
        return
    with services.db.write() as session:
        batch = session.get_one(Batch, number, with_for_update=True)
        # Another of its files may have been deleted meanwhile.
        batch.untidy = _files_gone(session, batch) != files_gone


def _delete_requests(services: Services, number: int) -> bool:
    """False if some are left for the next call: a huge batch must not hold a worker for long."""
    for _ in range(_PAGES_AT_ONCE):
        with services.db.write() as session:
            if not delete_some_requests(session, number):
                return True
        # Those who wait for SQLite's lock only poll for it, and would never find it free.
        time.sleep(0.02)
    return False


def _files_gone(session: Session, batch: Batch) -> tuple[bool, bool]:
    """Whether its input file has gone, and whether a result file has."""
    if batch.deleted_at:
        return True, True
    kept = exists().where(File.id == batch.input_file_id, File.expires_at > NOW)
    return not session.scalar(select(kept)), batch.results_deleted


def delete_some_requests(session: Session, number: int) -> bool:
    """One transaction's worth, so that other writers get their turn. False when none is left."""
    of_batch = Request.batch_number == number
    first = session.scalar(select(func.min(Request.position)).where(of_batch))
    if first is None:
        session.execute(delete(Lane).where(Lane.batch_number == number))
        return False
    session.connection().execute(
        delete(Request).where(of_batch, Request.position < first + PAGE_ROWS)
    )
    return True
