from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool

from app.access.auth import Authenticated
from app.files.uploads import completion, service
from app.files.uploads.schemas import PartObject, UploadCompletion, UploadCreate, UploadObject
from app.http.dependencies import ServicesDep
from app.http.multipart import received_form
from app.http.shapes import IdempotencyKey, Name

router = APIRouter(prefix="/v1/uploads", tags=["Uploads"])

_PART_FORM = {
    "type": "object",
    "properties": {"data": {"type": "string", "format": "binary"}},
    "required": ["data"],
}


@router.post("")
def create_upload(
    form: UploadCreate, caller: Authenticated, services: ServicesDep, key: IdempotencyKey = None
) -> UploadObject:
    """Announce a file that will come in parts. It expires after an hour without one."""
    return UploadObject.of(service.create_upload(services, caller, form, key))


@router.post(
    "/{upload_id}/parts",
    openapi_extra={
        "requestBody": {
            "required": True,
            "content": {"multipart/form-data": {"schema": _PART_FORM}},
        }
    },
)
async def add_upload_part(
    upload_id: Name, request: Request, caller: Authenticated, services: ServicesDep
) -> PartObject:
    """Up to 64 MiB. Parts may be sent in any order, and at the same time."""
    incoming = await run_in_threadpool(service.IncomingPart, services, caller.tenant, upload_id)
    try:
        async with received_form(
            request, caller.tenant, "data", incoming.write, service.MAX_PART_BYTES
        ):
            part = await run_in_threadpool(incoming.keep)
    finally:
        await run_in_threadpool(incoming.close)
    return PartObject(id=part.id, upload_id=upload_id, created_at=int(part.created_at))


@router.post("/{upload_id}/complete")
def complete_upload(
    upload_id: Name, form: UploadCompletion, caller: Authenticated, services: ServicesDep
) -> UploadObject:
    """Join the parts into a file. Repeating the call returns the same file."""
    return UploadObject.of(*completion.complete_upload(services, caller, upload_id, form))


@router.post("/{upload_id}/cancel")
def cancel_upload(upload_id: Name, caller: Authenticated, services: ServicesDep) -> UploadObject:
    return UploadObject.of(service.cancel_upload(services, caller.tenant, upload_id))
