"""What the pages need beyond the API. These routes are private, and change with the pages."""

from importlib.metadata import version
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Query, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel

from app.access.auth import Authenticated, Operator, authenticate
from app.access.caller import LOCAL_CALLER
from app.backends.repository import served_models
from app.contract.live import contract_of, live_contract
from app.contract.parsing import differences
from app.contract.permissions import job_classes, permitted_class
from app.contract.versions import find_version
from app.dashboard import batches
from app.dashboard.timeline import Timeline, timeline
from app.dashboard.uploads import MAX_TABLE_BYTES
from app.files.endpoints import download_file
from app.files.quotas import stored_bytes
from app.history.endpoints import Since
from app.http.dependencies import ServicesDep
from app.http.errors import ApiError
from app.http.shapes import Name
from app.observability.queues import ClassDepth, queue_depths

router = APIRouter(prefix="/dashboard", include_in_schema=False)
router.include_router(batches.router)

_VERSION = version("slackwater")
VersionNumber = Annotated[int, Query(ge=0, lt=2**31)]


class Viewer(BaseModel):
    name: str
    tenant: str
    operator: bool
    has_key: bool
    classes: dict[str, str]
    """What each is for."""
    default_class: str | None
    models: list[str]
    retention_seconds: int
    max_file_bytes: int
    max_table_bytes: int
    version: str


@router.get("/viewer")
def viewer(
    services: ServicesDep,
    key: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
) -> Viewer | None:
    """Null where a key is needed: a first visit is no error."""
    try:
        caller = authenticate(services, key)
    except ApiError:
        return None
    contract = live_contract(services).current()
    classes = {name: contract.classes[name].intent for name in job_classes(contract, caller)}
    with services.db.read() as session:
        models = sorted(served_models(session))
    return Viewer(
        name=caller.name,
        tenant=caller.tenant,
        operator=caller.operator,
        has_key=caller is not LOCAL_CALLER,
        classes=classes,
        default_class=permitted_class(contract, caller, None, "") if classes else None,
        models=[name for name in models if caller.models is None or name in caller.models],
        retention_seconds=int(services.settings.retention_days * 86400),
        max_file_bytes=services.settings.max_file_bytes,
        max_table_bytes=min(MAX_TABLE_BYTES, services.settings.max_file_bytes),
        version=_VERSION,
    )


@router.get("/timeline")
def backend_timeline(services: ServicesDep, _: Operator, backend: Name, since: Since) -> Timeline:
    with services.db.read() as session:
        return timeline(session, backend, since)


@router.get("/queues")
def queues(services: ServicesDep, _: Operator) -> list[ClassDepth]:
    with services.db.read() as session:
        return queue_depths(session, live_contract(services).current())


@router.get("/storage")
def storage(services: ServicesDep, caller: Authenticated) -> dict[str, int | None]:
    with services.db.read() as session:
        return {"used": stored_bytes(session, caller.tenant), "quota": caller.quotas.stored_bytes}


@router.get("/differences")
def contract_differences(
    services: ServicesDep, _: Operator, old: VersionNumber, new: VersionNumber
) -> list[str]:
    with services.db.read() as session:
        return differences(*(contract_of(find_version(session, n)) for n in (old, new)))


@router.post("/download")
def download(
    services: ServicesDep, file_id: Annotated[Name, Form()], key: Annotated[str, Form()] = ""
) -> Response:
    """A browser streams to disk only what a link or a form gives it, and a URL gets logged."""
    credentials = HTTPAuthorizationCredentials(scheme="Bearer", credentials=key) if key else None
    return download_file(file_id, services, authenticate(services, credentials))
