"""Storing a file, and deleting it with every copy of its content.

A batch holds a normalised copy of its input, and its results as segments. `remove` marks the
batches that are affected, and `app.batches.deletion` deletes what they no longer need.
"""

import hashlib
from contextlib import AbstractContextManager

from sqlalchemy import delete, event, exists, select, update
from sqlalchemy.orm import Session

from app.files.models import File
from app.files.repository import get_file
from app.http.durations import DAY
from app.infra.db import NOW, now
from app.infra.ids import new_id
from app.infra.services import Services
from app.ledger.lifecycle import BatchStatus
from app.ledger.models import Batch

# What a killed process was writing is cleaned up after this long.
_DRAFT_SECONDS = DAY
# A batch that was accepted gets to read its input, even if the file is deleted at once.
_IS_AWAITED = exists().where(
    Batch.input_file_id == File.id, Batch.status == BatchStatus.VALIDATING, Batch.retry_of.is_(None)
)
_REMOVABLE = File.expires_at <= NOW, ~_IS_AWAITED
TO_REMOVE = select(File.id).where(*_REMOVABLE)


class Draft(AbstractContextManager["Draft"]):
    """A file that is being written, and that nobody can see yet.

    Write it, `finish` it, and `publish` it in a transaction. If the `with` block ends and that
    transaction has not committed, nothing is kept.
    """

    def __init__(self, services: Services, tenant: str, size: int | None = None) -> None:
        """Only a file that may be larger than an upload needs its `size` in advance."""
        self._services = services
        with services.db.write() as session:
            moment = now(session)
            self._file = File(
                id=new_id("file-"),
                tenant=tenant,
                filename="",
                purpose="",
                bytes=0,
                created_at=moment,
                expires_at=moment + _DRAFT_SECONDS,
                ready=False,
            )
            session.add(self._file)
        self._writer = services.storage.writer(self._file.key, size)
        self.sha256 = hashlib.sha256()
        self._committed = False

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def size(self) -> int:
        return self._writer.size

    def write(self, chunk: bytes) -> None:
        self.sha256.update(chunk)
        self._writer.write(chunk)

    def finish(self) -> None:
        """Make the content durable."""
        self._writer.finish()

    def publish(self, session: Session, filename: str, purpose: str, keep_for: int | None) -> File:
        file = session.get_one(File, self._file.id, with_for_update=True)
        file.filename, file.purpose = filename, purpose
        file.bytes, file.sha256 = self.size, self.sha256.hexdigest()
        file.created_at = now(session)
        keep_for = keep_for or self._services.settings.retention_days * DAY
        file.expires_at = file.created_at + keep_for
        file.ready = True
        event.listen(session, "after_commit", lambda _: setattr(self, "_committed", True))
        return file

    def close(self) -> None:
        if self._committed:
            return
        # With a lock, to wait for a commit that goes on although its connection has broken.
        ready = select(File.ready).where(File.id == self._file.id).with_for_update()
        with self._services.db.write() as session:
            if session.scalar(ready):
                return
        _erase(self._services, self._file)


def _erase(services: Services, file: File) -> None:
    """The content goes first, so that the row remains to say so if this is cut short."""
    services.storage.delete_folder(file.folder)
    with services.db.write() as session:
        session.execute(delete(File).where(File.id == file.id))


def hide(file: File) -> None:
    file.expires_at = 0
    file.idempotency_key = None


def make_room(services: Services, tenant: str, file_id: str) -> None:
    """Erase a file's content ahead of its row, since a full disk cannot even record a deletion."""
    with services.db.read() as session:
        file = get_file(session, tenant, file_id)
        if session.scalar(select(File.id).where(File.id == file_id, ~_IS_AWAITED)):
            services.storage.delete_folder(file.folder)


def remove(services: Services, file_id: str) -> None:
    """Erase a file that has expired or is hidden, unless a batch has yet to read it."""
    with services.db.write() as session:
        # Asked after the lock is had, or PostgreSQL would overlook a batch that it waited for.
        session.get(File, file_id, with_for_update=True)
        file = session.scalar(select(File).where(File.id == file_id, *_REMOVABLE))
        if file is None:
            return
        marked = update(Batch).values(needs_pruning=True)
        session.execute(marked.where(Batch.input_file_id == file_id))
        is_result = (Batch.output_file_id == file_id) | (Batch.error_file_id == file_id)
        session.execute(marked.where(is_result).values(results_deleted=True))
    _erase(services, file)
