from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from app.access.audit import entries
from app.access.auth import Operator
from app.access.caller import NAME_PATTERN
from app.http.dependencies import ServicesDep

router = APIRouter(prefix="/slackwater/v1/audit", tags=["Audit"])


class Entry(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: int
    at: float
    actor: str = Field(description="The key's name, or `local` on a service without keys.")
    key_id: str | None
    tenant: str
    action: str
    target: str
    detail: str | None


class EntryList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Entry]
    has_more: bool


@router.get("")
def read_audit_log(
    services: ServicesDep,
    _: Operator,
    tenant: Annotated[str | None, Query(pattern=NAME_PATTERN)] = None,
    after: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> EntryList:
    """Submissions, downloads and operator actions, the newest first."""
    with services.db.read() as session:
        found = entries(session, tenant=tenant, after=after, limit=limit + 1)
    return EntryList(
        data=list(map(Entry.model_validate, found[:limit])), has_more=bool(found[limit:])
    )
