from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import select

from app.access.auth import Operator
from app.access.caller import NAME_PATTERN
from app.access.models import AuditEntry
from app.http.dependencies import ServicesDep

router = APIRouter(prefix="/slackwater/v1/audit", tags=["Audit"])


class AuditRecord(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: int
    at: float
    actor: str = Field(description="The key's name, or `local` on a service without keys.")
    key_id: str | None
    tenant: str
    action: str
    target: str
    detail: str | None


class AuditRecordList(BaseModel):
    object: Literal["list"] = "list"
    data: list[AuditRecord]
    has_more: bool


@router.get("")
def read_audit_log(
    services: ServicesDep,
    _: Operator,
    tenant: Annotated[str | None, Query(pattern=NAME_PATTERN)] = None,
    after: Annotated[int | None, Query(ge=0, lt=2**63)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> AuditRecordList:
    """Submissions, downloads and operator actions, the newest first."""
    query = select(AuditEntry).order_by(AuditEntry.id.desc()).limit(limit + 1)
    if tenant is not None:
        query = query.where(AuditEntry.tenant == tenant)
    if after is not None:
        query = query.where(AuditEntry.id < after)
    with services.db.read() as session:
        found = list(map(AuditRecord.model_validate, session.scalars(query)))
    return AuditRecordList(data=found[:limit], has_more=len(found) > limit)
