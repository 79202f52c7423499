"""A tenant's webhook endpoints."""

from typing import Annotated

from fastapi import APIRouter, Query
from sqlalchemy import func, select
from sqlalchemy.orm import Session
from starlette.concurrency import run_in_threadpool

from app.access.audit import record
from app.access.auth import Authenticated
from app.access.caller import Caller
from app.http.dependencies import ServicesDep
from app.http.errors import InvalidRequest, NotFound
from app.http.shapes import Name, Page
from app.infra.db import now
from app.infra.ids import new_id
from app.settings import Settings
from app.webhooks.addresses import fault_of
from app.webhooks.events import event_body
from app.webhooks.models import WebhookEndpoint, new_secret
from app.webhooks.schemas import (
    EventTypeList,
    SecretRotation,
    TrialResult,
    WebhookCreate,
    WebhookDeleted,
    WebhookObject,
    WebhookTrial,
    WebhookUpdate,
    WebhookWithSecret,
)
from app.webhooks.sending import Message, Undelivered, send

router = APIRouter(prefix="/v1", tags=["Webhooks"])

# Each one is a row in the transaction that ends a batch, and a request to the outside.
MAX_ENDPOINTS = 50
_OLD_SECRET_SECONDS = 24 * 3600


@router.get("/webhook_event_types")
def list_webhook_event_types(_: Authenticated) -> EventTypeList:
    return EventTypeList()


@router.post("/webhook_endpoints")
def create_webhook_endpoint(
    form: WebhookCreate, caller: Authenticated, services: ServicesDep
) -> WebhookWithSecret:
    """Be told when any of the tenant's batches ends."""
    _check_url(form.url, services.settings)
    with services.db.write() as session:
        count = select(func.count()).where(WebhookEndpoint.tenant == caller.tenant)
        if session.execute(count).scalar_one() >= MAX_ENDPOINTS:
            message = f"There are already {MAX_ENDPOINTS} webhook endpoints. Delete one first."
            raise InvalidRequest(message, code="too_many_endpoints")
        endpoint = WebhookEndpoint(
            id=new_id("whe_"), tenant=caller.tenant, secret=new_secret(), **form.model_dump()
        )
        endpoint.created_at = endpoint.updated_at = now(session)
        session.add(endpoint)
        record(session, caller, "webhook.create", endpoint.id)
    return WebhookWithSecret.model_validate(endpoint)


@router.get("/webhook_endpoints")
def list_webhook_endpoints(
    caller: Authenticated,
    services: ServicesDep,
    after: Name | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Page[WebhookObject]:
    query = select(WebhookEndpoint).where(WebhookEndpoint.tenant == caller.tenant)
    if after:
        query = query.where(WebhookEndpoint.id < after)
    with services.db.read() as session:
        newest = session.scalars(query.order_by(WebhookEndpoint.id.desc()).limit(limit + 1))
        return Page[WebhookObject].of(list(map(WebhookObject.model_validate, newest)), limit)


@router.get("/webhook_endpoints/{webhook_id}")
def get_webhook_endpoint(
    webhook_id: Name, caller: Authenticated, services: ServicesDep
) -> WebhookObject:
    with services.db.read() as session:
        return WebhookObject.model_validate(_find(session, caller, webhook_id))


@router.post("/webhook_endpoints/{webhook_id}")
def update_webhook_endpoint(
    webhook_id: Name,
    caller: Authenticated,
    services: ServicesDep,
    form: WebhookUpdate | None = None,
) -> WebhookObject:
    """Deliveries that are still waiting go to the new url."""
    changes = form.model_dump(exclude_none=True) if form else {}
    with services.db.write() as session:
        endpoint = _find(session, caller, webhook_id, lock=True)
        if "url" in changes:
            _check_url(changes["url"], services.settings)
        for name, value in changes.items():
            if getattr(endpoint, name) != value:
                setattr(endpoint, name, value)
                endpoint.updated_at = now(session)
        record(session, caller, "webhook.update", endpoint.id)
    return WebhookObject.model_validate(endpoint)


@router.delete("/webhook_endpoints/{webhook_id}")
def delete_webhook_endpoint(
    webhook_id: Name, caller: Authenticated, services: ServicesDep
) -> WebhookDeleted:
    """Deliveries that are still waiting go with it."""
    with services.db.write() as session:
        session.delete(_find(session, caller, webhook_id, lock=True))
        record(session, caller, "webhook.delete", webhook_id)
    return WebhookDeleted(id=webhook_id)


@router.post("/webhook_endpoints/{webhook_id}/rotate_secret")
def rotate_webhook_secret(
    webhook_id: Name,
    caller: Authenticated,
    services: ServicesDep,
    form: SecretRotation | None = None,
) -> WebhookWithSecret:
    keep_old = form is not None and form.keep_old_secret_active_for_24_hours
    with services.db.write() as session:
        endpoint, moment = _find(session, caller, webhook_id, lock=True), now(session)
        endpoint.old_secret = endpoint.secret if keep_old else None
        endpoint.old_secret_expires_at = moment + _OLD_SECRET_SECONDS if keep_old else None
        endpoint.secret, endpoint.updated_at = new_secret(), moment
        record(session, caller, "webhook.rotate_secret", endpoint.id)
    return WebhookWithSecret.model_validate(endpoint)


@router.post("/webhook_endpoints/{webhook_id}/test")
async def send_test_event(
    webhook_id: Name, form: WebhookTrial, caller: Authenticated, services: ServicesDep
) -> TrialResult:
    """Send one signed sample event now. A receiver that gives no reply is a 400."""

    def prepare() -> Message:
        with services.db.read() as session:
            endpoint, moment = _find(session, caller, webhook_id), now(session)
        body = event_body(form.event_type, "batch_sample", moment)
        return Message(new_id("wh_"), endpoint, body, moment)

    message = await run_in_threadpool(prepare)
    try:
        status = await send(message, services.settings.webhook_allowed_networks)
    except Undelivered as error:
        explanation = f"The endpoint was not reached: {error}."
        raise InvalidRequest(explanation, code="webhook_unreachable") from error
    return TrialResult(
        webhook_endpoint_id=webhook_id, event_type=form.event_type, status_code=status
    )


def _find(session: Session, caller: Caller, id: str, *, lock: bool = False) -> WebhookEndpoint:
    endpoint = session.get(WebhookEndpoint, id, with_for_update=lock)
    if endpoint is None or endpoint.tenant != caller.tenant:
        raise NotFound("webhook endpoint", id)
    return endpoint


def _check_url(url: str, settings: Settings) -> None:
    if fault := fault_of(url, settings.webhook_allowed_networks):
        raise InvalidRequest(f"The url cannot be used: {fault}.", code="invalid_url", param="url")
