"""Deleting a batch that has ended, and pruning what an ended batch no longer needs.

A deleted batch's row is emptied and hidden at once, and `prune` deletes its content. The row itself
goes later. A batch that only loses one of its files keeps its row.
"""

import time
from collections import Counter

from sqlalchemy import delete, exists, func, select
from sqlalchemy.orm import Session, aliased

from app.files.models import Conversion, File
from app.files.service import hide
from app.http.errors import Conflict
from app.infra.db import NOW, now
from app.infra.services import Services
from app.ledger import requests
from app.ledger.lifecycle import ENDED, BatchStatus
from app.ledger.models import IS_KEPT, Batch, input_folder, results_folder

# A worker that was frozen may still write for the batch, and needs its row to undo that. SQLite
# would also give its number to the next batch.
_ROW_KEPT_SECONDS = 3600
_ENDED_AT = func.coalesce(*(getattr(Batch, f"{status}_at") for status in ENDED))
_PAGES_AT_ONCE = 50
_ERASED = "The message was deleted along with the batch's files."

_Retry = aliased(Batch)
TO_PRUNE = select(Batch.number).where(
    Batch.needs_pruning,
    Batch.status.in_(ENDED),
    ~exists().where(_Retry.retry_of == Batch.id, _Retry.status == BatchStatus.VALIDATING),
)


def delete_batch(session: Session, batch: Batch, *, with_input: bool) -> None:
    """The caller has locked the batch. An input file that another batch has is left alone."""
    if batch.status not in ENDED:
        raise Conflict(f"The batch is {batch.status}. Wait for it to end, or cancel it.")
    batch.deleted_at, batch.results_deleted, batch.needs_pruning = now(session), True, True
    batch.name = batch.idempotency_key = batch.user_metadata = None
    batch.problems = batch.input_warning = None
    batch.keywords, batch.error_groups = "", []
    session.flush()
    ids = [batch.output_file_id, batch.error_file_id]
    if with_input:
        ids += _unshared_inputs(session, batch.input_file_id)
    # One that has expired may be locked by its removal, which is waiting for this batch.
    for file in session.scalars(select(File).where(File.id.in_(ids), File.expires_at > NOW)):
        hide(file)


def _unshared_inputs(session: Session, file_id: str) -> set[str]:
    """The file, and any table that it was made from, with all else that was made from that."""
    table = select(Conversion.table_id).where(Conversion.file_id == file_id).scalar_subquery()
    made = select(Conversion.file_id, Conversion.table_id).where(Conversion.table_id == table)
    related = {file_id}.union(*session.execute(made))
    used = select(Batch.input_file_id).where(Batch.input_file_id.in_(related), IS_KEPT)
    in_use = set(session.scalars(used))
    return {file_id} - in_use if in_use else related


def delete_old(session: Session, seconds: float, limit: int) -> None:
    """Delete the batches that ended so long ago, with all their files."""
    old = select(Batch).where(IS_KEPT, NOW - seconds > _ENDED_AT).order_by(Batch.number)
    for batch in session.scalars(old.limit(limit).with_for_update(skip_locked=True)).all():
        delete_batch(session, batch, with_input=True)


def forget_deleted(session: Session) -> None:
    gone = Batch.deleted_at < NOW - _ROW_KEPT_SECONDS, ~Batch.needs_pruning
    session.connection().execute(delete(Batch).where(*gone))


def prune(services: Services, number: int) -> None:
    with services.db.write() as session:
        # Asked after the lock is had, or PostgreSQL would overlook a retry that it waited for.
        batch = session.get_one(Batch, number, with_for_update=True)
        if not session.scalar(TO_PRUNE.where(Batch.number == number)):
            return
        files_gone = _files_gone(session, batch)
        if any(files_gone):
            _erase_quotations(batch)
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
        batch.needs_pruning = _files_gone(session, batch) != files_gone


def _delete_requests(services: Services, number: int) -> bool:
    """False if some are left for the next call: a huge batch must not hold a worker for long."""
    for _ in range(_PAGES_AT_ONCE):
        with services.db.write() as session:
            if not requests.delete_some(session, number):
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


def _erase_quotations(batch: Batch) -> None:
    """Its errors and warnings quote its requests. Codes, counts and line numbers stay."""
    counts: Counter[str] = Counter()
    for group in batch.error_groups:
        counts[group["code"]] += group["count"]
    batch.error_groups = [
        {"code": code, "message": _ERASED, "count": count, "custom_id": ""}
        for code, count in counts.most_common()
    ]
    batch.problems = batch.problems and [
        problem | {"message": _ERASED, "param": None} for problem in batch.problems
    ]
    batch.input_warning = None
