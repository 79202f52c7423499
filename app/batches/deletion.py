"""Deleting a batch that has ended, at its owner's word or when it is old.

Its row is emptied and hidden at once, and `pruning` deletes its content. The row itself goes later.
"""

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from app.files.models import Conversion, File
from app.files.removal import hide
from app.http.errors import Conflict
from app.infra.db import NOW, now
from app.ledger.lifecycle import ENDED
from app.ledger.models import IS_KEPT, Batch

# A worker that was frozen may still write for the batch, and needs its row to undo that. SQLite
# would also give its number to the next batch.
_ROW_KEPT_SECONDS = 3600
_ENDED_AT = func.coalesce(*(getattr(Batch, f"{status}_at") for status in ENDED))


def delete_batch(session: Session, batch: Batch, *, with_input: bool) -> None:
    """The caller has locked the batch. An input file that another batch has is left alone."""
    if batch.status not in ENDED:
        raise Conflict(f"The batch is {batch.status}. Wait for it to end, or cancel it.")
    batch.deleted_at, batch.results_deleted, batch.untidy = now(session), True, True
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
    gone = Batch.deleted_at < NOW - _ROW_KEPT_SECONDS, ~Batch.untidy
    session.connection().execute(delete(Batch).where(*gone))
