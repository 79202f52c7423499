from typing import Annotated

from fastapi import APIRouter, Query
from starlette.concurrency import run_in_threadpool

from app.access.audit import record
from app.access.auth import Authenticated
from app.http.dependencies import ServicesDep
from app.http.errors import InvalidRequest
from app.http.shapes import Name, Page
from app.webhooks import service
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


@router.get("/webhook_event_types")
def list_webhook_event_types(_: Authenticated) -> EventTypeList:
    return EventTypeList()


@router.post("/webhook_endpoints")
def create_webhook_endpoint(
    form: WebhookCreate, caller: Authenticated, services: ServicesDep
) -> WebhookWithSecret:
    """Be told when any of the tenant's batches ends."""
    allowed = services.settings.webhook_allowed_networks
    with services.db.write() as session:
        endpoint = service.create(session, caller.tenant, form, allowed)
        record(session, caller, "webhook.create", endpoint.id)
    return WebhookWithSecret.of(endpoint)


@router.get("/webhook_endpoints")
def list_webhook_endpoints(
    caller: Authenticated,
    services: ServicesDep,
    after: Name | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Page[WebhookObject]:
    with services.db.read() as session:
        endpoints = service.newest(session, caller.tenant, after, limit + 1)
    return Page[WebhookObject].of([WebhookObject.of(each) for each in endpoints], limit)


@router.get("/webhook_endpoints/{webhook_id}")
def get_webhook_endpoint(
    webhook_id: Name, caller: Authenticated, services: ServicesDep
) -> WebhookObject:
    with services.db.read() as session:
        return WebhookObject.of(service.get(session, caller.tenant, webhook_id))


@router.post("/webhook_endpoints/{webhook_id}")
def update_webhook_endpoint(
    webhook_id: Name,
    caller: Authenticated,
    services: ServicesDep,
    form: WebhookUpdate | None = None,
) -> WebhookObject:
    """Deliveries that are still waiting go to the new url."""
    allowed = services.settings.webhook_allowed_networks
    with services.db.write() as session:
        endpoint = service.get(session, caller.tenant, webhook_id, lock=True)
        service.update(session, endpoint, form or WebhookUpdate(), allowed)
        record(session, caller, "webhook.update", endpoint.id)
    return WebhookObject.of(endpoint)


@router.delete("/webhook_endpoints/{webhook_id}")
def delete_webhook_endpoint(
    webhook_id: Name, caller: Authenticated, services: ServicesDep
) -> WebhookDeleted:
    """Deliveries that are still waiting go with it."""
    with services.db.write() as session:
        session.delete(service.get(session, caller.tenant, webhook_id, lock=True))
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
        endpoint = service.get(session, caller.tenant, webhook_id, lock=True)
        service.rotate_secret(session, endpoint, keep_old=keep_old)
        record(session, caller, "webhook.rotate_secret", endpoint.id)
    return WebhookWithSecret.of(endpoint)


@router.post("/webhook_endpoints/{webhook_id}/test")
async def send_test_event(
    webhook_id: Name, form: WebhookTrial, caller: Authenticated, services: ServicesDep
) -> TrialResult:
    """Send one signed sample event now. A receiver that gives no reply is a 400."""

    def prepare() -> Message:
        with services.db.read() as session:
            endpoint = service.get(session, caller.tenant, webhook_id)
            return service.sample_message(session, endpoint, form.event_type)

    message = await run_in_threadpool(prepare)
    try:
        status = await send(message, services.settings.webhook_allowed_networks)
    except Undelivered as error:
        explanation = f"The endpoint was not reached: {error}."
        raise InvalidRequest(explanation, code="webhook_unreachable") from error
    return TrialResult(
        webhook_endpoint_id=webhook_id, event_type=form.event_type, status_code=status
    )
