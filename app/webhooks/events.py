"""Events and their signatures, as the `openai` client verifies them."""

import base64
import hmac
import json
import secrets
from collections.abc import Iterable
from typing import Literal, get_args

from app.infra.ids import new_id

EventType = Literal[
    "batch.completed", "batch.failed", "batch.expired", "batch.cancelled", "batch.at_risk"
]
EVENT_TYPES: tuple[EventType, ...] = get_args(EventType)

_SECRET_PREFIX = "whsec_"


def event_body(event_type: str, batch_id: str, moment: float, **details: object) -> str:
    event = {"id": new_id("evt_"), "object": "event", "created_at": int(moment)}
    return json.dumps(event | {"type": event_type, "data": {"id": batch_id, **details}})


def new_secret() -> str:
    return _SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


def signed_headers(id: str, body: str, keys: Iterable[str], moment: float) -> dict[str, str]:
    """A receiver refuses an old timestamp, so each attempt is signed anew."""
    timestamp = str(int(moment))
    signed = f"{id}.{timestamp}.{body}".encode()
    digests = (
        hmac.digest(base64.b64decode(key.removeprefix(_SECRET_PREFIX)), signed, "sha256")
        for key in keys
    )
    return {
        "webhook-id": id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(f"v1,{base64.b64encode(d).decode()}" for d in digests),
    }
