"""A large file that comes in parts, from its announcement to its end."""

import base64
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from app.access.audit import record
from app.access.caller import Caller
from app.files.models import File, Upload, UploadPart, UploadStatus
from app.files.quotas import check_storage
from app.files.repository import find_repeat, get_file
from app.files.schemas import UploadCompletion, UploadCreate
from app.files.service import Draft
from app.http.errors import ApiError, Conflict, InvalidRequest, NotFound
from app.infra.db import NOW, now
from app.infra.ids import new_id
from app.infra.services import Services

MAX_PART_BYTES = 64 * 1024**2
# Counted from the last sign of life, since 20 GB can take longer than an hour to send.
_IDLE_SECONDS = 3600
# The row outlives the upload, so that a late call is told what became of it.
_REMEMBER_SECONDS = 24 * 3600
_IS_PENDING = Upload.status == UploadStatus.PENDING


def create(services: Services, caller: Caller, form: UploadCreate, key: str | None) -> Upload:
    limit = services.settings.max_file_bytes
    if form.bytes > limit:
        message = f"The file is larger than the limit of {limit:,} bytes."
        raise ApiError(413, message, code="file_too_large", param="bytes")
    wanted = form.model_dump(include={"filename", "purpose", "bytes"})
    wanted["file_seconds"] = form.expires_after.seconds if form.expires_after else None
    announced = select(func.sum(Upload.bytes)).filter_by(tenant=caller.tenant)
    with services.db.write() as session:
        if earlier := find_repeat(session, Upload, caller.tenant, key, **wanted):
            return earlier
        pending_bytes = session.scalar(announced.where(_IS_PENDING, Upload.expires_at > NOW))
        check_storage(session, caller, form.bytes + int(pending_bytes or 0))
        upload = Upload(id=new_id("upload_"), tenant=caller.tenant, idempotency_key=key, **wanted)
        upload.created_at = now(session)
        upload.expires_at = upload.created_at + _IDLE_SECONDS
        session.add(upload)
    return upload


class _Ended(Conflict):
    def __init__(self, upload: Upload) -> None:
        status = UploadStatus.EXPIRED if upload.status == UploadStatus.PENDING else upload.status
        super().__init__(f"The upload is already {status}.", code=f"upload_{status}")
        self.upload = upload


@contextmanager
def _pending(services: Services, tenant: str, id: str) -> Iterator[tuple[Session, Upload]]:
    """A transaction with the upload locked and kept alive. Refuses one that has ended."""
    with services.db.write() as session:
        upload = session.get(Upload, id, with_for_update=True)
        if upload is None or upload.tenant != tenant:
            raise NotFound("upload", id)
        if upload.status != UploadStatus.PENDING or upload.expires_at <= now(session):
            # Or the rollback would take its values from whoever catches this.
            session.expunge(upload)
            raise _Ended(upload)
        upload.expires_at = now(session) + _IDLE_SECONDS
        yield session, upload


@contextmanager
def _using_parts(services: Services, upload: Upload) -> Iterator[None]:
    """The parts go when another call ends the upload, and then that is the thing to report."""
    try:
        yield
    except OSError:
        with _pending(services, upload.tenant, upload.id):
            raise


class IncomingPart:
    """Write it, then `keep` it. Whatever happens, `close` it."""

    def __init__(self, services: Services, tenant: str, upload_id: str) -> None:
        with _pending(services, tenant, upload_id) as (_, self._upload):
            self._services, self._id, self._is_kept = services, new_id("part_"), False
        self.writer = services.storage.writer(self._upload.key_of(self._id))

    def keep(self) -> UploadPart:
        with _using_parts(self._services, self._upload):
            size = self.writer.finish()
        with _pending(self._services, self._upload.tenant, self._upload.id) as (session, upload):
            upload.part_bytes += size
            # A part whose reply was lost is sent again, so there is room for more than the file.
            if upload.part_bytes > 2 * upload.bytes + MAX_PART_BYTES:
                message = f"The parts add up to far more than the {upload.bytes:,} bytes announced."
                raise ApiError(413, message, code="file_too_large", param="data")
            part = UploadPart(id=self._id, upload_id=upload.id, bytes=size, created_at=now(session))
            session.add(part)
        self._is_kept = True
        return part

    def close(self) -> None:
        if not self._is_kept:
            self._services.storage.delete(self._upload.key_of(self._id))


def complete(
    services: Services, caller: Caller, id: str, form: UploadCompletion
) -> tuple[Upload, File]:
    """A client that lost the reply may ask again, even at once, and gets the same file."""
    fingerprint = hashlib.sha256(form.model_dump_json().encode()).hexdigest()
    try:
        with _pending(services, caller.tenant, id) as (session, upload):
            _check_parts(session, upload, form.part_ids)
        with Draft(services, caller.tenant) as draft:
            with _using_parts(services, upload):
                _join(services, upload, form, draft)
            with _pending(services, caller.tenant, id) as (session, upload):
                check_storage(session, caller, draft.size)
                file = draft.publish(session, upload.filename, upload.purpose, upload.file_seconds)
                upload.status = UploadStatus.COMPLETED
                upload.file_id, upload.fingerprint = file.id, fingerprint
                record(session, caller, "file.upload", file.id)
    except _Ended as ended:
        if not (ended.upload.file_id and ended.upload.fingerprint == fingerprint):
            raise
        with services.db.read() as session:
            return ended.upload, get_file(session, caller.tenant, ended.upload.file_id)
    _discard_parts(services, upload)
    return upload, file


def _check_parts(session: Session, upload: Upload, part_ids: list[str]) -> None:
    sizes = select(UploadPart.id, UploadPart.bytes).filter_by(upload_id=upload.id)
    unused, total = dict(session.execute(sizes).all()), 0
    for part_id in part_ids:
        if part_id not in unused:
            message = f"{part_id!r} is not a part of this upload, or is listed twice."
            raise InvalidRequest(message, code="invalid_part", param="part_ids")
        total += unused.pop(part_id)
    if total != upload.bytes:
        message = f"The parts hold {total:,} bytes, but {upload.bytes:,} were announced."
        raise InvalidRequest(message, code="size_mismatch", param="part_ids")


def _join(services: Services, upload: Upload, form: UploadCompletion, draft: Draft) -> None:
    md5 = hashlib.md5(usedforsecurity=False)
    for part_id in form.part_ids:
        for chunk in services.storage.stream(upload.key_of(part_id)):
            draft.write(chunk)
            if form.md5:
                md5.update(chunk)
    in_base64 = base64.b64encode(md5.digest()).decode()
    if form.md5 and form.md5.lower() != md5.hexdigest() and form.md5 != in_base64:
        message = f"The MD5 of the parts in this order is {md5.hexdigest()}, not the one given."
        raise InvalidRequest(message, code="checksum_mismatch", param="md5")
    draft.finish()


def cancel(services: Services, tenant: str, id: str) -> Upload:
    try:
        with _pending(services, tenant, id) as (_, upload):
            upload.status = UploadStatus.CANCELLED
    except _Ended as ended:
        if (upload := ended.upload).status != UploadStatus.CANCELLED:
            raise
    _discard_parts(services, upload)
    return upload


def expire(services: Services) -> None:
    """Ends idle uploads, and removes what any upload that has ended still holds."""
    is_stale = Upload.expires_at <= NOW - _REMEMBER_SECONDS
    with services.db.write() as session:
        idle = update(Upload).where(_IS_PENDING, Upload.expires_at <= NOW)
        session.execute(idle.values(status=UploadStatus.EXPIRED))
        due = select(Upload, is_stale).where(~_IS_PENDING, is_stale | (Upload.part_bytes > 0))
        ended = session.execute(due).all()
    for upload, stale in ended:
        _discard_parts(services, upload, forget=stale)


def _discard_parts(services: Services, upload: Upload, *, forget: bool = False) -> None:
    """The content goes first, so that the row remains to say so if this is cut short."""
    services.storage.delete_folder(upload.folder)
    with services.db.write() as session:
        session.execute(delete(UploadPart).filter_by(upload_id=upload.id))
        change = delete(Upload) if forget else update(Upload).values(part_bytes=0)
        session.execute(change.where(Upload.id == upload.id))
