"""Delivers the webhooks that are due."""

import asyncio
import logging

from app.infra.services import Services
from app.webhooks import outbox
from app.webhooks.addresses import Networks
from app.webhooks.sending import Message, Undelivered, send

log = logging.getLogger(__name__)

# All are sent at once, so a pass takes one timeout at most and no receiver delays another.
_DELIVERIES_PER_PASS = 100


def notify(services: Services) -> None:
    """One pass. Any number may run at once, and the reconciler starts more while some are due."""
    with services.db.write() as session:
        messages = outbox.claim(session, _DELIVERIES_PER_PASS)
    if not messages:
        return
    accepted = asyncio.run(_send_all(messages, services.settings.webhook_allowed_networks))
    failed = {message.id for message in messages} - accepted
    with services.db.write() as session:
        abandoned = outbox.settle(session, accepted=accepted, failed=failed)
    for delivery_id in abandoned:
        log.error("Gave up on the webhook delivery %s", delivery_id)


async def _send_all(messages: list[Message], allowed: Networks) -> set[str]:
    outcomes = await asyncio.gather(*(_is_accepted(message, allowed) for message in messages))
    return {message.id for message, ok in zip(messages, outcomes, strict=True) if ok}


async def _is_accepted(message: Message, allowed: Networks) -> bool:
    try:
        status = await send(message, allowed)
        if 200 <= status < 300:
            return True
        cause = f"it answered {status}"
    except Undelivered as error:
        cause = str(error)
    log.warning("The webhook %s did not take %s: %s", message.endpoint.id, message.id, cause)
    return False
