"""Joins an upload's parts into a file. A client that lost the reply may ask again, even at once."""

import base64
import hashlib

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.access.audit import record
from app.access.caller import Caller
from app.files.models import File
from app.files.quotas import check_storage
from app.files.repository import get_file
from app.files.service import Draft
from app.files.uploads.models import Part, Upload
from app.files.uploads.schemas import UploadCompletion
from app.files.uploads.service import discard_parts, keep_alive, lock_upload
from app.http.errors import InvalidRequest
from app.infra.services import Services


def complete_upload(
    services: Services, caller: Caller, id: str, form: UploadCompletion
) -> tuple[Upload, File]:
    fingerprint = hashlib.sha256(form.model_dump_json().encode()).hexdigest()
    with services.db.write() as session:
        upload, file = _state(session, caller, id, fingerprint)
        if file:
            return upload, file
        _check_parts(session, upload, form.part_ids)

    with Draft(services, caller.tenant) as draft:
        try:
            _join(services, upload, form, draft)
        except OSError:
            # The parts go when another call ends the upload.
            with services.db.write() as session:
                upload, file = _state(session, caller, id, fingerprint)
            if file is None:
                raise
            return upload, file
        with services.db.write() as session:
            upload, file = _state(session, caller, id, fingerprint)
            if file is None:
                check_storage(session, caller, draft.size)
                file = draft.publish(session, upload.filename, upload.purpose, upload.file_seconds)
                upload.complete(file.id, fingerprint)
                record(session, caller, "file.upload", file.id)
    discard_parts(services, upload)
    return upload, file


def _state(
    session: Session, caller: Caller, id: str, fingerprint: str
) -> tuple[Upload, File | None]:
    """A pending upload, or one that this very request has completed, with its file."""
    upload = lock_upload(session, caller.tenant, id)
    if upload.file_id and upload.fingerprint == fingerprint:
        return upload, get_file(session, caller.tenant, upload.file_id)
    keep_alive(session, upload)
    return upload, None


def _check_parts(session: Session, upload: Upload, part_ids: list[str]) -> None:
    parts = session.execute(select(Part.id, Part.bytes).where(Part.upload_id == upload.id))
    unused = dict(parts.all())
    total = 0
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
