"""A tenant's webhook endpoints."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from app.http.errors import InvalidRequest, NotFound
from app.infra.db import now
from app.infra.ids import new_id
from app.webhooks.addresses import Networks, fault_of
from app.webhooks.events import EventType, event_body, new_secret
from app.webhooks.models import WebhookEndpoint
from app.webhooks.schemas import WebhookCreate, WebhookUpdate
from app.webhooks.sending import Message

# Each one is a row in the transaction that ends a batch, and a request to the outside.
MAX_ENDPOINTS = 50
_OLD_SECRET_SECONDS = 24 * 3600


def create(
    session: Session, tenant: str, form: WebhookCreate, allowed: Networks
) -> WebhookEndpoint:
    _check_url(form.url, allowed)
    count = select(func.count()).where(WebhookEndpoint.tenant == tenant)
    if session.execute(count).scalar_one() >= MAX_ENDPOINTS:
        message = f"There are already {MAX_ENDPOINTS} webhook endpoints. Delete one first."
        raise InvalidRequest(message, code="too_many_endpoints")
    moment = now(session)
    endpoint = WebhookEndpoint(
        id=new_id("whe_"),
        tenant=tenant,
        secret=new_secret(),
        created_at=moment,
        updated_at=moment,
        **form.model_dump(),
    )
    session.add(endpoint)
    return endpoint


def get(session: Session, tenant: str, id: str, *, lock: bool = False) -> WebhookEndpoint:
    endpoint = session.get(WebhookEndpoint, id, with_for_update=lock)
    if endpoint is None or endpoint.tenant != tenant:
        raise NotFound("webhook endpoint", id)
    return endpoint


def newest(session: Session, tenant: str, after: str | None, limit: int) -> list[WebhookEndpoint]:
    query = select(WebhookEndpoint).where(WebhookEndpoint.tenant == tenant)
    if after:
        query = query.where(WebhookEndpoint.id < after)
    return list(session.scalars(query.order_by(WebhookEndpoint.id.desc()).limit(limit)))


def update(
    session: Session, endpoint: WebhookEndpoint, form: WebhookUpdate, allowed: Networks
) -> None:
    if form.url is not None:
        _check_url(form.url, allowed)
    for name, value in form.model_dump(exclude_none=True).items():
        if getattr(endpoint, name) != value:
            setattr(endpoint, name, value)
            endpoint.updated_at = now(session)


def rotate_secret(session: Session, endpoint: WebhookEndpoint, *, keep_old: bool) -> None:
    endpoint.updated_at = now(session)
    endpoint.old_secret = endpoint.secret if keep_old else None
    endpoint.old_secret_expires_at = endpoint.updated_at + _OLD_SECRET_SECONDS if keep_old else None
    endpoint.secret = new_secret()


def sample_message(session: Session, endpoint: WebhookEndpoint, event_type: EventType) -> Message:
    moment = now(session)
    body = event_body(event_type, "batch_sample", moment)
    return Message.signed(new_id("wh_"), endpoint, body, moment)


def _check_url(url: str, allowed: Networks) -> None:
    if fault := fault_of(url, allowed):
        raise InvalidRequest(f"The url cannot be used: {fault}.", code="invalid_url", param="url")
