"""What an operator may see of any tenant's batches, and do to them."""

import time
from math import inf
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from app.access.audit import record
from app.access.auth import Operator
from app.access.caller import NAME_PATTERN
from app.batches import repository, service
from app.batches.schemas import TenantBatch
from app.batches.view import describe_for_operator
from app.http.dependencies import ServicesDep
from app.http.shapes import Cursor, Name, Page
from app.infra.broker import Task

router = APIRouter(prefix="/slackwater/v1/tenants/batches", tags=["Tenants"])

# The dashboard reads every second, so the audit log gets one entry for a whole visit.
_VISIT_SECONDS = 600.0


def _audit_reading(request: Request, services: ServicesDep, caller: Operator) -> None:
    noted_at = request.app.state.tenants_read_at
    if time.monotonic() - noted_at.get(caller.key_id, -inf) > _VISIT_SECONDS:
        with services.db.write() as session:
            record(session, caller, "tenants.read", "*")
        noted_at[caller.key_id] = time.monotonic()


@router.get("", dependencies=[Depends(_audit_reading)])
def list_tenants_batches(
    services: ServicesDep,
    tenant: Annotated[str | None, Query(pattern=NAME_PATTERN)] = None,
    show: repository.Show = "all",
    search: Annotated[Cursor, Query(description="Part of a name or an id.")] = "",
    after: Cursor = "",
    limit: Annotated[int, Query(ge=1, le=100)] = 25,
) -> Page[TenantBatch]:
    """Newest first, without anything that a request or a result holds."""
    with services.db.read() as session:
        batches = repository.list_batches(
            session, tenant, after=after, limit=limit + 1, show=show, search=search
        )
        return Page[TenantBatch].of(describe_for_operator(services, session, batches), limit)


@router.get("/{batch_id}", dependencies=[Depends(_audit_reading)])
def retrieve_tenants_batch(batch_id: Name, services: ServicesDep) -> TenantBatch:
    with services.db.read() as session:
        batch = repository.get_batch(session, None, batch_id)
        return describe_for_operator(services, session, [batch])[0]


@router.post("/{batch_id}/pause")
def pause_tenants_batch(batch_id: Name, services: ServicesDep, caller: Operator) -> TenantBatch:
    """Its owner cannot resume it. Its window keeps running."""
    with service.changing(services, caller, None, batch_id, "tenants.pause") as (_, batch):
        service.set_paused(batch, True, "operator")
    return retrieve_tenants_batch(batch_id, services)


@router.post("/{batch_id}/resume")
def resume_tenants_batch(batch_id: Name, services: ServicesDep, caller: Operator) -> TenantBatch:
    """If its owner has paused it too, it stays paused."""
    with service.changing(services, caller, None, batch_id, "tenants.resume") as (_, batch):
        service.set_paused(batch, False, "operator")
    return retrieve_tenants_batch(batch_id, services)


@router.post("/{batch_id}/cancel")
def cancel_tenants_batch(batch_id: Name, services: ServicesDep, caller: Operator) -> TenantBatch:
    """Its owner keeps what has finished, and is told who cancelled it."""
    with service.changing(services, caller, None, batch_id, "tenants.cancel") as (session, batch):
        service.cancel(session, batch, "operator")
    services.broker.wake(Task.FINALIZE, batch_id)
    return retrieve_tenants_batch(batch_id, services)
