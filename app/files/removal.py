"""Deleting a file, with every copy of its content.

A batch holds a normalised copy of its input, and its results as segments. `remove` marks the
batches that are affected, and `app.batches.pruning` deletes what they no longer need.
"""

from sqlalchemy import ColumnElement, exists, select, update
from sqlalchemy.orm import Session

from app.files.models import File
from app.files.repository import get_file
from app.files.service import erase
from app.infra.db import NOW
from app.infra.services import Services
from app.ledger.lifecycle import Status
from app.ledger.models import Batch

# A batch that was accepted gets to read its input, even if the file is deleted at once.
_IS_AWAITED = exists().where(
    Batch.input_file_id == File.id, Batch.status == Status.VALIDATING, Batch.retry_of.is_(None)
)
_REMOVABLE: tuple[ColumnElement[bool], ...] = (File.expires_at <= NOW, ~_IS_AWAITED)


def hide(file: File) -> None:
    file.expires_at = 0
    file.idempotency_key = None


def make_room(services: Services, tenant: str, file_id: str) -> None:
    """Erase a file's content ahead of its row, since a full disk cannot even record a deletion."""
    with services.db.read() as session:
        file = get_file(session, tenant, file_id)
        if session.scalar(select(File.id).where(File.id == file_id, ~_IS_AWAITED)):
            services.storage.delete_folder(file.folder)


def removable(session: Session, limit: int) -> list[str]:
    return list(session.scalars(select(File.id).where(*_REMOVABLE).limit(limit)))


def remove(services: Services, file_id: str) -> None:
    """Erase a file that has expired or is hidden, unless a batch has yet to read it."""
    with services.db.write() as session:
        # Asked after the lock is had, or PostgreSQL would overlook a batch that it waited for.
        session.get(File, file_id, with_for_update=True)
        file = session.scalar(select(File).where(File.id == file_id, *_REMOVABLE))
        if file is None:
            return
        session.execute(update(Batch).where(Batch.input_file_id == file_id).values(untidy=True))
        session.execute(
            update(Batch)
            .where((Batch.output_file_id == file_id) | (Batch.error_file_id == file_id))
            .values(untidy=True, results_deleted=True)
        )
    erase(services, file)
