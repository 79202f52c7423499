"""The route by which a client reports the answers that its own validators refuse."""

from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from app.access.audit import record
from app.access.auth import Authenticated
from app.batches.repository import get_batch
from app.batches.schemas import BatchObject
from app.batches.view import describe
from app.http.dependencies import ServicesDep
from app.http.errors import Conflict
from app.http.shapes import Name
from app.ledger.exchanges import read_bodies
from app.ledger.outcomes import Unanswered
from app.ledger.validity import reject
from slackwater._shared.results.validity import INVALID, LONGEST_MESSAGE, schema_in

router = APIRouter(tags=["Batches"])


class Rejections(BaseModel):
    model_config = ConfigDict(extra="forbid")

    json_schema: dict[str, Any] | None = Field(
        default=None, description="If given, it must be the schema of the batch's first request."
    )
    reasons: dict[
        Annotated[int, Field(ge=0, lt=2**31)], Annotated[str, Field(max_length=LONGEST_MESSAGE)]
    ] = Field(default={}, max_length=1000, description="By each result's `slackwater.index`.")


@router.post("/slackwater/v1/batches/{batch_id}/rejections")
def reject_answers(
    batch_id: Name, body: Rejections, services: ServicesDep, caller: Authenticated
) -> BatchObject:
    """Count these answers as failed, so that a retry repeats them and nothing reuses them."""
    with services.db.read() as session:
        batch = get_batch(session, caller.tenant, batch_id)
    if not batch.validate_answers:
        raise Conflict("The batch was created without `validate_answers`.", code="not_validated")
    if batch.results_deleted or not (first := read_bodies(services, batch, "input", 0, 1)):
        raise Conflict("The batch has not started, or its files are gone.", code="not_validated")
    if body.json_schema not in (None, schema_in(first[0])):
        raise Conflict("The batch's requests ask for another schema.", code="not_validated")
    faults = {index: Unanswered(INVALID, reason) for index, reason in body.reasons.items()}
    reject(services, batch, faults)
    with services.db.write() as session:
        record(session, caller, "batch.reject", batch.id)
    with services.db.read() as session:
        return describe(services, session, [get_batch(session, caller.tenant, batch_id)])[0]
