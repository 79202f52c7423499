"""An upload from its announcement to its end. `completion` joins its parts into a file."""

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from app.access.caller import Caller
from app.files.quotas import check_storage
from app.files.uploads.models import Part, Upload, UploadStatus
from app.files.uploads.schemas import UploadCreate
from app.http.errors import ApiError, Conflict, NotFound
from app.infra.db import NOW, now
from app.infra.ids import new_id
from app.infra.services import Services

MAX_PART_BYTES = 64 * 1024**2
# Counted from the last sign of life, since 20 GB can take longer than an hour to send.
_IDLE_SECONDS = 3600
# The row outlives the upload, so that a late call is told what became of it.
_REMEMBER_SECONDS = 24 * 3600


def create_upload(
    services: Services, caller: Caller, form: UploadCreate, idempotency_key: str | None
) -> Upload:
    limit = services.settings.max_file_bytes
    if form.bytes > limit:
        message = f"The file is larger than the limit of {limit:,} bytes."
        raise ApiError(413, message, code="file_too_large", param="bytes")
    wanted = {
        "filename": form.filename,
        "purpose": form.purpose,
        "bytes": form.bytes,
        "file_seconds": form.expires_after.seconds if form.expires_after else None,
    }
    with services.db.write() as session:
        if idempotency_key and (first := _made_with(session, caller.tenant, idempotency_key)):
            if any(getattr(first, name) != value for name, value in wanted.items()):
                message = "This Idempotency-Key was used for another upload."
                raise Conflict(message, code="idempotency_conflict")
            return first
        check_storage(session, caller, form.bytes + _pending_bytes(session, caller.tenant))
        moment = now(session)
        upload = Upload(
            id=new_id("upload_"),
            tenant=caller.tenant,
            idempotency_key=idempotency_key,
            created_at=moment,
            expires_at=moment + _IDLE_SECONDS,
            **wanted,
        )
        session.add(upload)
    return upload


def lock_upload(session: Session, tenant: str, id: str) -> Upload:
    upload = session.get(Upload, id, with_for_update=True)
    if upload is None or upload.tenant != tenant:
        raise NotFound("upload", id)
    if upload.status == UploadStatus.PENDING and upload.expires_at <= now(session):
        upload.status = UploadStatus.EXPIRED
    return upload


def keep_alive(session: Session, upload: Upload) -> None:
    """Refuses an upload that has ended."""
    if upload.status != UploadStatus.PENDING:
        raise Conflict(f"The upload is already {upload.status}.", code=f"upload_{upload.status}")
    upload.expires_at = now(session) + _IDLE_SECONDS


class IncomingPart:
    """Write it, then `keep` it. Whatever happens, `close` it."""

    def __init__(self, services: Services, tenant: str, upload_id: str) -> None:
        with services.db.write() as session:
            self._upload = lock_upload(session, tenant, upload_id)
            keep_alive(session, self._upload)
        self._services = services
        self._id = new_id("part_")
        self._writer = services.storage.writer(self._upload.key_of(self._id))
        self._is_kept = False

    def write(self, chunk: bytes) -> None:
        self._writer.write(chunk)

    def keep(self) -> Part:
        try:
            size = self._writer.finish()
        except OSError:
            # The upload's folder goes when it ends, and then that is the thing to report.
            with self._services.db.write() as session:
                keep_alive(session, lock_upload(session, self._upload.tenant, self._upload.id))
            raise
        with self._services.db.write() as session:
            upload = lock_upload(session, self._upload.tenant, self._upload.id)
            keep_alive(session, upload)
            upload.part_bytes += size
            # A part whose reply was lost is sent again, so there is room for more than the file.
            if upload.part_bytes > 2 * upload.bytes + MAX_PART_BYTES:
                message = f"The parts add up to far more than the {upload.bytes:,} bytes announced."
                raise ApiError(413, message, code="file_too_large", param="data")
            part = Part(id=self._id, upload_id=upload.id, bytes=size, created_at=now(session))
            session.add(part)
        self._is_kept = True
        return part

    def close(self) -> None:
        if not self._is_kept:
            self._services.storage.delete(self._upload.key_of(self._id))


def cancel_upload(services: Services, tenant: str, id: str) -> Upload:
    with services.db.write() as session:
        upload = lock_upload(session, tenant, id)
        if upload.status != UploadStatus.CANCELLED:
            keep_alive(session, upload)
            upload.status = UploadStatus.CANCELLED
    discard_parts(services, upload)
    return upload


def discard_parts(services: Services, upload: Upload) -> None:
    """The content goes first, so that the row remains to say so if this is cut short."""
    services.storage.delete_folder(upload.folder)
    with services.db.write() as session:
        session.execute(delete(Part).where(Part.upload_id == upload.id))
        session.execute(update(Upload).where(Upload.id == upload.id).values(part_bytes=0))


def expire_uploads(services: Services) -> None:
    """Ends idle uploads, and removes what any upload that has ended still holds."""
    is_pending = Upload.status == UploadStatus.PENDING
    is_stale = Upload.expires_at <= NOW - _REMEMBER_SECONDS
    with services.db.write() as session:
        idle = update(Upload).where(is_pending, Upload.expires_at <= NOW)
        session.execute(idle.values(status=UploadStatus.EXPIRED))
        untidy = select(Upload, is_stale).where(~is_pending, is_stale | (Upload.part_bytes > 0))
        ended = session.execute(untidy).all()
    for upload, stale in ended:
        discard_parts(services, upload)
        if stale:
            with services.db.write() as session:
                session.execute(delete(Upload).where(Upload.id == upload.id))


def _made_with(session: Session, tenant: str, idempotency_key: str) -> Upload | None:
    return session.scalar(select(Upload).filter_by(tenant=tenant, idempotency_key=idempotency_key))


def _pending_bytes(session: Session, tenant: str) -> int:
    total = select(func.sum(Upload.bytes)).filter_by(tenant=tenant, status=UploadStatus.PENDING)
    return int(session.scalar(total.where(Upload.expires_at > NOW)) or 0)
