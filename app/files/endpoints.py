"""OpenAI's `/v1/files`."""

import logging
import sqlite3
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Header, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from sqlalchemy.exc import OperationalError
from starlette.concurrency import run_in_threadpool

from app.access.audit import record
from app.access.auth import Authenticated
from app.access.caller import Caller
from app.files import removal, repository, service
from app.files.downloads import download
from app.files.models import File
from app.files.quotas import check_storage, does_not_fit, storage_room
from app.files.schemas import FileDeleted, FileForm, FileObject, Purpose
from app.http.dependencies import ServicesDep
from app.http.errors import ApiError, Conflict
from app.http.multipart import Form, received_form
from app.http.shapes import Cursor, IdempotencyKey, Name, Page
from app.infra.broker import Task
from app.infra.db import now
from app.infra.services import Services

log = logging.getLogger(__name__)
router = APIRouter(prefix="/v1/files", tags=["Files"])

_MAX_FILENAME = 255
_FORM_SCHEMA = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"type": "string", "enum": list(get_args(Purpose))},
        "expires_after[anchor]": {"type": "string", "enum": ["created_at"]},
        "expires_after[seconds]": {"type": "integer", "minimum": 3600, "maximum": 2_592_000},
    },
}


@router.post(
    "",
    openapi_extra={
        "requestBody": {
            "required": True,
            "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}},
        }
    },
)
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


def _size_limit(services: Services, caller: Caller, idempotency_key: str | None) -> int:
    limit = services.settings.max_file_bytes
    with services.db.read() as session:
        # A repeat takes no more room, though the first may have filled the quota.
        repeat = idempotency_key and repository.find_by_key(session, caller.tenant, idempotency_key)
        room = None if repeat else storage_room(session, caller)
    return limit if room is None else min(limit, room)


def _publish(
    services: Services, caller: Caller, draft: service.Draft, form: Form, key: str | None
) -> File:
    fields = _parse(form)
    draft.finish()
    with services.db.write() as session:
        earlier = repository.find_by_key(session, caller.tenant, key) if key else None
        if earlier and earlier.expires_at > now(session):
            if (earlier.sha256, earlier.purpose) != (draft.sha256, fields.purpose):
                message = f"This Idempotency-Key was used for {earlier.id}, which is different."
                raise Conflict(message, code="idempotency_conflict")
            return earlier
        if earlier:
            removal.hide(earlier)
            session.flush()
        check_storage(session, caller, draft.size)
        keep_for = fields.expires_after.seconds if fields.expires_after else None
        file = draft.publish(session, form.filename[:_MAX_FILENAME], fields.purpose, keep_for)
        file.idempotency_key = key
        record(session, caller, "file.upload", file.id)
        return file


def _parse(form: Form) -> FileForm:
    expiry = {
        part: form.fields[f"expires_after[{part}]"]
        for part in ("anchor", "seconds")
        if f"expires_after[{part}]" in form.fields
    }
    try:
        return FileForm.model_validate({**form.fields, "expires_after": expiry or None})
    except ValidationError as error:
        faults = [{**fault, "loc": ("body", *fault["loc"])} for fault in error.errors()]
        raise RequestValidationError(faults) from error


@router.get("")
def list_files(
    services: ServicesDep,
    caller: Authenticated,
    after: Cursor = "",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: Name | None = None,
) -> Page[FileObject]:
    with services.db.read() as session:
        files = repository.list_files(
            session, caller.tenant, after=after, limit=limit + 1, order=order, purpose=purpose
        )
    return Page[FileObject].of([FileObject.of(file) for file in files], limit)


@router.get("/{file_id}")
def retrieve_file(file_id: Name, services: ServicesDep, caller: Authenticated) -> FileObject:
    with services.db.read() as session:
        return FileObject.of(repository.get_file(session, caller.tenant, file_id))


@router.get("/{file_id}/content", response_class=StreamingResponse)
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


@router.delete("/{file_id}")
def delete_file(file_id: Name, services: ServicesDep, caller: Authenticated) -> FileDeleted:
    """A batch that uses the file runs on, and its copy is deleted when it ends."""

    def hide() -> None:
        with services.db.write() as session:
            removal.hide(repository.get_file(session, caller.tenant, file_id, lock=True))
            record(session, caller, "file.delete", file_id)

    try:
        hide()
    except OperationalError as error:
        if getattr(error.orig, "sqlite_errorcode", None) != sqlite3.SQLITE_FULL:
            raise
        removal.make_room(services, caller.tenant, file_id)
        hide()
    removal.remove(services, file_id)
    services.broker.wake(Task.CLEAN_UP)
    return FileDeleted(id=file_id)
