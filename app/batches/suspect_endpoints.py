"""What an operator does about a batch that may be crashing an engine."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field
from sqlalchemy.orm import Session

from app.access.auth import Operator
from app.batches import repository, service
from app.http.dependencies import ServicesDep
from app.http.shapes import Name
from app.infra.services import Services
from app.ledger import suspects
from app.ledger.models import Batch

router = APIRouter(prefix="/slackwater/v1/suspects", tags=["Suspects"])


class AccusedRequest(BaseModel):
    index: int = Field(description="Its place among the batch's requests, from 0.")
    custom_id: str
    backend: str | None = Field(description="Null if it has been removed.")
    crashes: int


class BatchSuspects(BaseModel):
    batch_id: str
    tenant: str
    held: bool
    suspects: int = Field(description="Unfinished requests that were open at a crash or a hang.")
    backends: list[str] = Field(description="Where they are retried.")
    accused: list[AccusedRequest] = Field(description="Those open at the crash that held it.")


class SuspectList(BaseModel):
    object: Literal["list"] = "list"
    data: list[BatchSuspects]


@router.get("")
def list_suspects(services: ServicesDep, _: Operator) -> SuspectList:
    """Every tenant's batches that have suspects, oldest first."""
    with services.db.read() as session:
        batches = repository.with_suspects(session)
        return SuspectList(data=[_describe(services, session, batch) for batch in batches])


@router.post("/{batch_id}/release")
def release_suspects(batch_id: Name, services: ServicesDep, caller: Operator) -> BatchSuspects:
    """Let a held batch go on. The accused run one at a time, and another crash holds it again."""
    with service.changing(services, caller, None, batch_id, "suspects.release") as (session, batch):
        suspects.release(session, batch)
        return _describe(services, session, batch)


@router.post("/{batch_id}/fail")
def fail_suspects(batch_id: Name, services: ServicesDep, caller: Operator) -> BatchSuspects:
    """Put a held batch's accused in its error file as `engine_crash`, and let the rest go on."""
    with service.changing(services, caller, None, batch_id, "suspects.fail") as (session, batch):
        suspects.fail(session, services.storage, batch)
        return _describe(services, session, batch)


def _describe(services: Services, session: Session, batch: Batch) -> BatchSuspects:
    names = repository.backends_of_suspects(session, batch)
    return BatchSuspects(
        batch_id=batch.id,
        tenant=batch.tenant,
        held=batch.held_at is not None,
        suspects=batch.suspects,
        backends=sorted(names.values()),
        accused=[
            AccusedRequest(
                index=index,
                custom_id=custom_id.encode(errors="replace").decode(),
                backend=names.get(one.backend_id),
                crashes=one.crashes,
            )
            for one, custom_id, index in suspects.accused(session, services.storage, batch)
        ],
    )
