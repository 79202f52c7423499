"""Events wait here from the transaction that caused them until a receiver accepts them."""

import random
from collections.abc import Collection

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.infra.db import NOW, now
from app.infra.ids import new_id
from app.webhooks.events import event_body
from app.webhooks.models import Delivery, WebhookEndpoint
from app.webhooks.sending import TIMEOUT_SECONDS, Message

# Longer than an attempt can take, so that two for one delivery do not overlap.
_FIRST_DELAY_SECONDS = 2 * TIMEOUT_SECONDS
_LONGEST_DELAY_SECONDS = 3600
# Outlasts a receiver that is down for a weekend.
_GIVE_UP_SECONDS = 72 * 3600


def announce(
    session: Session, *, tenant: str, batch_id: str, status: str, **details: object
) -> None:
    """Call it in the transaction that causes the event: then both happen, or neither."""
    event_type, moment = f"batch.{status}", now(session)
    body = event_body(event_type, batch_id, moment, **details)
    endpoints = session.scalars(select(WebhookEndpoint).where(WebhookEndpoint.tenant == tenant))
    session.add_all(
        [
            Delivery(
                id=new_id("wh_"), endpoint_id=each.id, body=body, created_at=moment, due_at=moment
            )
            for each in endpoints
            if event_type in each.event_types
        ]
    )


def any_due(session: Session) -> bool:
    return session.scalar(select(Delivery.id).where(Delivery.due_at <= NOW).limit(1)) is not None


def claim(session: Session, limit: int) -> list[Message]:
    """Take what is due and schedule its next attempt at once, so a crash needs no recovery."""
    moment = now(session)
    due = session.execute(
        select(Delivery, WebhookEndpoint)
        .join(WebhookEndpoint)
        .where(Delivery.due_at <= moment)
        .order_by(Delivery.due_at)
        .limit(limit)
        .with_for_update(of=Delivery, skip_locked=True)
    )
    messages = []
    for delivery, endpoint in due.all():
        delay = min(_FIRST_DELAY_SECONDS * 2**delivery.attempts, _LONGEST_DELAY_SECONDS)
        delivery.due_at = moment + delay * random.uniform(1, 1.25)
        delivery.attempts += 1
        messages.append(Message(delivery.id, endpoint, delivery.body, moment))
    return messages


def settle(session: Session, *, accepted: Collection[str], failed: Collection[str]) -> list[str]:
    """Forget what was accepted, and what has failed for too long. Returns the ids of the latter."""
    session.execute(delete(Delivery).where(Delivery.id.in_(accepted)))
    too_old = Delivery.created_at < now(session) - _GIVE_UP_SECONDS
    abandoned = delete(Delivery).where(Delivery.id.in_(failed), too_old).returning(Delivery.id)
    return list(session.scalars(abandoned))
