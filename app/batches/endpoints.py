"""OpenAI's `/v1/batches`, and what Slackwater adds under `/slackwater/v1/batches`."""

import json
from typing import Annotated

from fastapi import APIRouter, Query, Response

from app.access.audit import record
from app.access.auth import Authenticated
from app.access.caller import Caller
from app.batches import creation, deletion, repository, schemas, service
from app.batches.changes import changes_since
from app.batches.schemas import BatchObject
from app.batches.view import describe
from app.http.dependencies import ServicesDep
from app.http.errors import ApiError, Conflict
from app.http.shapes import Cursor, IdempotencyKey, Name, Page
from app.infra.broker import Task
from app.infra.services import Services
from app.ledger.lifecycle import ENDED
from app.ledger.models import Batch
from app.ledger.results import Order, first_body, read_results
from app.ledger.validity import reject
from slackwater._shared.results.validity import schema_in

router = APIRouter(tags=["Batches"])


@router.post("/v1/batches")
def create_batch(
    body: schemas.CreateBatch,
    services: ServicesDep,
    caller: Authenticated,
    idempotency_key: IdempotencyKey = None,
) -> BatchObject:
    return _shown(services, creation.create(services, caller, body, idempotency_key))


@router.get("/v1/batches")
def list_batches(
    services: ServicesDep,
    caller: Authenticated,
    after: Cursor = "",
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Page[BatchObject]:
    with services.db.read() as session:
        batches = repository.list_batches(session, caller.tenant, after=after, limit=limit + 1)
        return Page[BatchObject].of(describe(services, session, batches), limit)


@router.get("/v1/batches/{batch_id}")
def retrieve_batch(batch_id: Name, services: ServicesDep, caller: Authenticated) -> BatchObject:
    with services.db.read() as session:
        batch = repository.get_batch(session, caller.tenant, batch_id)
        return describe(services, session, [batch])[0]


@router.post("/v1/batches/{batch_id}/cancel")
def cancel_batch(batch_id: Name, services: ServicesDep, caller: Authenticated) -> BatchObject:
    """What has finished is kept. The rest goes to the error file as `batch_cancelled`."""
    with service.changing(services, caller, batch_id, "batch.cancel") as (session, batch):
        service.cancel(session, batch)
    services.broker.wake(Task.FINALIZE, batch.id)
    return _shown(services, batch)


@router.get("/slackwater/v1/batches")
def find_batch(name: Name, services: ServicesDep, caller: Authenticated) -> Page[BatchObject]:
    """The batch of this name, in a list of one or none."""
    with services.db.read() as session:
        batch = repository.find_by_name(session, caller.tenant, name)
        return Page[BatchObject].of(describe(services, session, [batch] if batch else []), 1)


@router.get("/slackwater/v1/batches/{batch_id}/changes")
def batch_changes(
    batch_id: Name, services: ServicesDep, caller: Authenticated, endpoint: Name | None = None
) -> schemas.Changes:
    """Why a named batch's requests would be answered otherwise today, on `endpoint`."""
    batch = _own_batch(services, caller, batch_id)
    return schemas.Changes(data=list(changes_since(services, batch, endpoint)))


@router.patch("/slackwater/v1/batches/{batch_id}")
def change_batch(
    batch_id: Name, body: schemas.ChangeBatch, services: ServicesDep, caller: Authenticated
) -> BatchObject:
    """Change the deadline, the window or the class of a batch that has not ended."""
    return _shown(services, service.change(services, caller, batch_id, body))


@router.delete("/slackwater/v1/batches/{batch_id}")
def delete_batch(
    batch_id: Name,
    services: ServicesDep,
    caller: Authenticated,
    with_input: Annotated[bool, Query(description="Unless another batch has that file.")] = False,
) -> schemas.BatchDeleted:
    """Delete a batch that has ended, with its results."""
    with service.changing(services, caller, batch_id, "batch.delete") as (session, batch):
        deletion.delete_batch(session, batch, with_input=with_input)
    services.broker.wake(Task.CLEAN_UP)
    return schemas.BatchDeleted(id=batch_id)


@router.post("/slackwater/v1/batches/{batch_id}/pause")
def pause_batch(batch_id: Name, services: ServicesDep, caller: Authenticated) -> BatchObject:
    """Its status stays the same, and its window keeps running."""
    with service.changing(services, caller, batch_id, "batch.pause") as (_, batch):
        service.set_paused(batch, True)
    return _shown(services, batch)


@router.post("/slackwater/v1/batches/{batch_id}/resume")
def resume_batch(batch_id: Name, services: ServicesDep, caller: Authenticated) -> BatchObject:
    with service.changing(services, caller, batch_id, "batch.resume") as (_, batch):
        service.set_paused(batch, False)
    return _shown(services, batch)


@router.post("/slackwater/v1/batches/{batch_id}/extend")
def extend_batch(
    batch_id: Name, body: schemas.ExtendBatch, services: ServicesDep, caller: Authenticated
) -> BatchObject:
    """Give the whole new window, counted from the batch's creation."""
    with service.changing(services, caller, batch_id, "batch.extend") as (_, batch):
        service.extend(batch, body.completion_window)
    return _shown(services, batch)


@router.post("/slackwater/v1/batches/{batch_id}/retry")
def retry_batch(
    batch_id: Name,
    services: ServicesDep,
    caller: Authenticated,
    body: schemas.RetryBatch | None = None,
    idempotency_key: IdempotencyKey = None,
) -> BatchObject:
    """Make a new batch of the requests that failed or never finished."""
    wanted = body or schemas.RetryBatch()
    return _shown(services, creation.retry(services, caller, batch_id, wanted, idempotency_key))


@router.get("/slackwater/v1/batches/{batch_id}/results", response_model=schemas.ResultPage)
def batch_results(
    batch_id: Name,
    services: ServicesDep,
    caller: Authenticated,
    order: Order = "input",
    cursor: Annotated[int, Query(ge=0, lt=2**53, description="Rows already read.")] = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
    prompts: Annotated[bool, Query(description="Also give each result's prompt.")] = False,
) -> Response:
    """Results, failures included, also while the batch runs."""
    batch = _own_batch(services, caller, batch_id)
    if batch.results_deleted:
        message = "The results were deleted along with one of the batch's result files."
        raise ApiError(410, message, code="results_deleted")
    results, has_more = read_results(services, batch, order, cursor, limit, requests=prompts)
    if results:
        with services.db.write() as session:
            record(session, caller, "batch.results", batch.id)
    rest = {
        "prompts": [result.prompt for result in results] if prompts else None,
        "next_cursor": cursor + len(results),
        "has_more": has_more,
        "done": batch.status in ENDED and not has_more,
        "status": batch.status,
    }
    # The lines are JSON already. Parsing them again would cost more than all the rest.
    data = b",".join(result.line for result in results)
    content = b'{"object":"list","data":[%b],%b' % (data, json.dumps(rest)[1:].encode())
    return Response(content, media_type="application/json")


@router.post("/slackwater/v1/batches/{batch_id}/rejections")
def reject_answers(
    batch_id: Name, body: schemas.Rejections, services: ServicesDep, caller: Authenticated
) -> BatchObject:
    """Count these answers as failed, so that a retry repeats them and nothing reuses them."""
    batch = _own_batch(services, caller, batch_id)
    if not batch.validate_answers:
        raise Conflict("The batch was created without `validate_answers`.", code="not_validated")
    if batch.results_deleted or not (first := first_body(services, batch)):
        raise Conflict("The batch has not started, or its files are gone.", code="not_validated")
    if body.json_schema not in (None, schema_in(first)):
        raise Conflict("The batch's requests ask for another schema.", code="not_validated")
    reject(services, batch, body.reasons)
    with services.db.write() as session:
        record(session, caller, "batch.reject", batch.id)
    return retrieve_batch(batch.id, services, caller)


def _own_batch(services: Services, caller: Caller, batch_id: str) -> Batch:
    with services.db.read() as session:
        return repository.get_batch(session, caller.tenant, batch_id)


def _shown(services: Services, batch: Batch) -> BatchObject:
    with services.db.read() as session:
        return describe(services, session, [batch])[0]
