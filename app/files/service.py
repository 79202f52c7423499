"""Storing and finding files."""

import hashlib
from typing import Self

from sqlalchemy import delete, event, select
from sqlalchemy.orm import Session

from app.files.models import File
from app.infra.db import now
from app.infra.ids import new_id
from app.infra.services import Services

_DAY = 86400
# What a killed process was writing is cleaned up after this long.
_DRAFT_SECONDS = _DAY


class Draft:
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
        self._hash = hashlib.sha256()
        self._committed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def size(self) -> int:
        return self._writer.size

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def write(self, chunk: bytes) -> None:
        self._hash.update(chunk)
        self._writer.write(chunk)

    def finish(self) -> None:
        """Make the content durable."""
        self._writer.finish()

    def publish(self, session: Session, filename: str, purpose: str, keep_for: int | None) -> File:
        file = session.get_one(File, self._file.id, with_for_update=True)
        file.filename, file.purpose = filename, purpose
        file.bytes, file.sha256 = self.size, self.sha256
        file.created_at = now(session)
        keep_for = keep_for or self._services.settings.retention_days * _DAY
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
        erase(self._services, self._file)


def erase(services: Services, file: File) -> None:
    """The content goes first, so that the row remains to say so if this is cut short."""
    services.storage.delete_folder(file.folder)
    with services.db.write() as session:
        session.execute(delete(File).where(File.id == file.id))
