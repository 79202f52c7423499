"""OpenAI's `/v1/files` and `/v1/uploads`."""

import logging
import sqlite3
from typing import Annotated, get_args

from fastapi import APIRouter, Header, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from sqlalchemy.exc import OperationalError
from starlette.concurrency import run_in_threadpool

from app.access.audit import record
from app.access.auth import Authenticated
from app.access.caller import Caller
from app.files import repository, schemas, service, uploads
from app.files.downloads import download
from app.files.models import File
from app.files.quotas import check_storage, does_not_fit
from app.files.schemas import FileObject, UploadObject
from app.http.dependencies import ServicesDep
from app.http.errors import ApiError
from app.http.multipart import Form, received_form
from app.http.shapes import IdempotencyKey, Name, Page
from app.infra.broker import Task
from app.infra.db import now
from app.infra.services import Services

log = logging.getLogger(__name__)
router = APIRouter(prefix="/v1")

_MAX_FILENAME = 255
_FILE_FIELDS = {
    "purpose": {"type": "string", "enum": list(get_args(schemas.Purpose))},
    "expires_after[anchor]": {"type": "string", "enum": ["created_at"]},
    "expires_after[seconds]": {"type": "integer", "minimum": 3600, "maximum": 2_592_000},
}


def _form(content: str, *required: str, **fields: object) -> dict[str, object]:
    """For the OpenAPI document, which knows nothing of a form that FastAPI does not read."""
    properties = {content: {"type": "string", "format": "binary"}} | fields
    schema = {"type": "object", "required": [content, *required], "properties": properties}
    body = {"required": True, "content": {"multipart/form-data": {"schema": schema}}}
    return {"requestBody": body}


@router.post("/files", tags=["Files"], openapi_extra=_form("file", "purpose", **_FILE_FIELDS))
async def upload_file(
    request: Request,
    services: ServicesDep,
    caller: Authenticated,
    idempotency_key: IdempotencyKey = None,
) -> FileObject:
    """The content streams to the file store, and is durable before the reply."""
    limit = await run_in_threadpool(_size_limit, services, caller, idempotency_key)
    draft = await run_in_threadpool(service.Draft, services, caller.tenant)
    try:
        async with received_form(request, caller.tenant, "file", draft.write, limit) as form:
            file = await run_in_threadpool(_publish, services, caller, draft, form, idempotency_key)
    except ApiError as error:
        if error.code == "file_too_large" and limit < services.settings.max_file_bytes:
            error.message = f"{does_not_fit(caller)} {limit:,} bytes are left."
        raise
    finally:
        await run_in_threadpool(draft.close)
    return FileObject.of(file)


def _size_limit(services: Services, caller: Caller, key: str | None) -> int:
    limit = services.settings.max_file_bytes
    with services.db.read() as session:
        # A repeat takes no more room, though the first may have filled the quota.
        if repository.find_repeat(session, File, caller.tenant, key):
            return limit
        return min(limit, check_storage(session, caller, 0) or limit)


def _publish(
    services: Services, caller: Caller, draft: service.Draft, form: Form, key: str | None
) -> File:
    fields = _parse(form.fields)
    draft.finish()
    with services.db.write() as session:
        earlier = repository.find_repeat(session, File, caller.tenant, key)
        if earlier and earlier.expires_at <= now(session):
            service.hide(earlier)
        same = {"sha256": draft.sha256.hexdigest(), "purpose": fields.purpose}
        if earlier := repository.find_repeat(session, File, caller.tenant, key, **same):
            return earlier
        check_storage(session, caller, draft.size)
        keep_for = fields.expires_after.seconds if fields.expires_after else None
        file = draft.publish(session, form.filename[:_MAX_FILENAME], fields.purpose, keep_for)
        file.idempotency_key = key
        record(session, caller, "file.upload", file.id)
        return file


def _parse(fields: dict[str, str]) -> schemas.FileForm:
    names = {f"expires_after[{name}]": name for name in schemas.ExpiresAfter.model_fields}
    expiry = {names[field]: value for field, value in fields.items() if field in names}
    try:
        return schemas.FileForm.model_validate({**fields, "expires_after": expiry or None})
    except ValidationError as error:
        faults = [{**fault, "loc": ("body", *fault["loc"])} for fault in error.errors()]
        raise RequestValidationError(faults) from error


@router.get("/files", tags=["Files"])
def list_files(
    wanted: Annotated[schemas.FileQuery, Query()], services: ServicesDep, caller: Authenticated
) -> Page[FileObject]:
    with services.db.read() as session:
        files = repository.list_files(session, caller.tenant, wanted)
    return Page[FileObject].of([FileObject.of(file) for file in files], wanted.limit)


@router.get("/files/{file_id}", tags=["Files"])
def retrieve_file(file_id: Name, services: ServicesDep, caller: Authenticated) -> FileObject:
    with services.db.read() as session:
        return FileObject.of(repository.get_file(session, caller.tenant, file_id))


@router.get("/files/{file_id}/content", tags=["Files"], response_class=StreamingResponse)
def download_file(
    file_id: Name,
    services: ServicesDep,
    caller: Authenticated,
    range: Annotated[str | None, Header()] = None,
    if_range: Annotated[str | None, Header()] = None,
) -> StreamingResponse:
    with services.db.read() as session:
        file = repository.get_file(session, caller.tenant, file_id)
    try:
        with services.db.write() as session:
            record(session, caller, "file.download", file.id)
    except OperationalError:
        # On a full disk, people have to fetch their results before they can delete them.
        log.warning("%s downloaded %s, which the audit log could not record", caller.name, file.id)
    return download(services.storage, file, range, if_range)


@router.delete("/files/{file_id}", tags=["Files"])
def delete_file(file_id: Name, services: ServicesDep, caller: Authenticated) -> schemas.FileDeleted:
    """A batch that uses the file runs on, and its copy is deleted when it ends."""

    def hide() -> None:
        with services.db.write() as session:
            service.hide(repository.get_file(session, caller.tenant, file_id, lock=True))
            record(session, caller, "file.delete", file_id)

    try:
        hide()
    except OperationalError as error:
        if getattr(error.orig, "sqlite_errorcode", None) != sqlite3.SQLITE_FULL:
            raise
        service.make_room(services, caller.tenant, file_id)
        hide()
    service.remove(services, file_id)
    services.broker.wake(Task.CLEAN_UP)
    return schemas.FileDeleted(id=file_id)


@router.post("/uploads", tags=["Uploads"])
def create_upload(
    form: schemas.UploadCreate,
    caller: Authenticated,
    services: ServicesDep,
    key: IdempotencyKey = None,
) -> UploadObject:
    """Announce a file that will come in parts. It expires after an hour without one."""
    return UploadObject.of(uploads.create(services, caller, form, key))


@router.post("/uploads/{upload_id}/parts", tags=["Uploads"], openapi_extra=_form("data"))
async def add_upload_part(
    upload_id: Name, request: Request, caller: Authenticated, services: ServicesDep
) -> schemas.PartObject:
    """Up to 64 MiB. Parts may be sent in any order, and at the same time."""
    incoming = await run_in_threadpool(uploads.IncomingPart, services, caller.tenant, upload_id)
    try:
        write, limit = incoming.writer.write, uploads.MAX_PART_BYTES
        async with received_form(request, caller.tenant, "data", write, limit):
            return schemas.PartObject.of(await run_in_threadpool(incoming.keep))
    finally:
        await run_in_threadpool(incoming.close)


@router.post("/uploads/{upload_id}/complete", tags=["Uploads"])
def complete_upload(
    upload_id: Name, form: schemas.UploadCompletion, caller: Authenticated, services: ServicesDep
) -> UploadObject:
    """Join the parts into a file. Repeating the call returns the same file."""
    upload, file = uploads.complete(services, caller, upload_id, form)
    return UploadObject.of(upload).model_copy(update={"file": FileObject.of(file)})


@router.post("/uploads/{upload_id}/cancel", tags=["Uploads"])
def cancel_upload(upload_id: Name, caller: Authenticated, services: ServicesDep) -> UploadObject:
    return UploadObject.of(uploads.cancel(services, caller.tenant, upload_id))
