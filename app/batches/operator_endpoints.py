"""What an operator may see of any tenant's batches, and do to them."""

import time
from functools import partial
from math import inf
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from sqlalchemy.orm import Session

from app.access.audit import record
from app.access.auth import Operator
from app.access.caller import NAME_PATTERN
from app.backends.repository import list_backends
from app.batches import repository, service
from app.batches.schemas import AccusedRequest, BatchSuspects, SuspectList, TenantBatch
from app.batches.view import facts_of
from app.http.dependencies import ServicesDep
from app.http.shapes import Cursor, Name, Page
from app.infra.broker import Task
from app.infra.services import Services
from app.ledger import suspects
from app.ledger.models import Batch

_tenants = APIRouter(prefix="/tenants/batches", tags=["Tenants"])
_suspects = APIRouter(prefix="/suspects", tags=["Suspects"])

# The dashboard reads every second, so the audit log gets one entry for a whole visit.
_VISIT_SECONDS = 600.0

_changing = partial(service.changing, by="operator")


def _audit_reading(request: Request, services: ServicesDep, caller: Operator) -> None:
    noted_at = request.app.state.tenants_read_at
    if time.monotonic() - noted_at.get(caller.key_id, -inf) > _VISIT_SECONDS:
        with services.db.write() as session:
            record(session, caller, "tenants.read", "*")
        noted_at[caller.key_id] = time.monotonic()


@_tenants.get("", dependencies=[Depends(_audit_reading)])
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
        shown = map(TenantBatch.model_validate, facts_of(services, session, batches))
        return Page[TenantBatch].of(list(shown), limit)


@_tenants.get("/{batch_id}", dependencies=[Depends(_audit_reading)])
def retrieve_tenants_batch(batch_id: Name, services: ServicesDep) -> TenantBatch:
    with services.db.read() as session:
        batch = repository.get_batch(session, None, batch_id)
        return TenantBatch.model_validate(*facts_of(services, session, [batch]))


@_tenants.post("/{batch_id}/pause")
def pause_tenants_batch(batch_id: Name, services: ServicesDep, caller: Operator) -> TenantBatch:
    """Its owner cannot resume it. Its window keeps running."""
    with _changing(services, caller, batch_id, "tenants.pause") as (_, batch):
        service.set_paused(batch, True, "operator")
    return retrieve_tenants_batch(batch_id, services)


@_tenants.post("/{batch_id}/resume")
def resume_tenants_batch(batch_id: Name, services: ServicesDep, caller: Operator) -> TenantBatch:
    """If its owner has paused it too, it stays paused."""
    with _changing(services, caller, batch_id, "tenants.resume") as (_, batch):
        service.set_paused(batch, False, "operator")
    return retrieve_tenants_batch(batch_id, services)


@_tenants.post("/{batch_id}/cancel")
def cancel_tenants_batch(batch_id: Name, services: ServicesDep, caller: Operator) -> TenantBatch:
    """Its owner keeps what has finished, and is told who cancelled it."""
    with _changing(services, caller, batch_id, "tenants.cancel") as (session, batch):
        service.cancel(session, batch, "operator")
    services.broker.wake(Task.FINALIZE, batch_id)
    return retrieve_tenants_batch(batch_id, services)


@_suspects.get("")
def list_suspects(services: ServicesDep, _: Operator) -> SuspectList:
    """Every tenant's batches that have suspects, oldest first."""
    with services.db.read() as session:
        batches = session.scalars(suspects.BATCHES).all()
        return SuspectList(data=[_suspects_of(services, session, batch) for batch in batches])


@_suspects.post("/{batch_id}/release")
def release_suspects(batch_id: Name, services: ServicesDep, caller: Operator) -> BatchSuspects:
    """Let a held batch go on. The accused run one at a time, and another crash holds it again."""
    with _changing(services, caller, batch_id, "suspects.release") as (session, batch):
        suspects.release(session, batch)
        return _suspects_of(services, session, batch)


@_suspects.post("/{batch_id}/fail")
def fail_suspects(batch_id: Name, services: ServicesDep, caller: Operator) -> BatchSuspects:
    """Put a held batch's accused in its error file as `engine_crash`, and let the rest go on."""
    with _changing(services, caller, batch_id, "suspects.fail") as (session, batch):
        suspects.fail(services, session, batch)
        return _suspects_of(services, session, batch)


def _suspects_of(services: Services, session: Session, batch: Batch) -> BatchSuspects:
    names = {backend.id: backend.name for backend in list_backends(session)}
    owners = {at: names.get(s.backend_id) for at, s in suspects.of_batch(session, batch).items()}
    return BatchSuspects(
        batch_id=batch.id,
        tenant=batch.tenant,
        held=batch.held_at is not None,
        suspects=batch.suspects,
        backends=sorted({name for name in owners.values() if name}),
        accused=[
            AccusedRequest(
                index=row.index,
                custom_id=row.request["custom_id"].encode(errors="replace").decode(),
                backend=owners[row.position],
                crashes=row.crashes or 0,
            )
            for row in suspects.accused(services, session, batch)
        ],
    )


router = APIRouter(prefix="/slackwater/v1")
router.include_router(_tenants)
router.include_router(_suspects)
