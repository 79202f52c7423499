"""Events, as the `openai` client reads them."""

import json
from typing import Literal, get_args

from app.infra.ids import new_id

EventType = Literal[
    "batch.completed", "batch.failed", "batch.expired", "batch.cancelled", "batch.at_risk"
]
EVENT_TYPES: tuple[EventType, ...] = get_args(EventType)


def event_body(event_type: str, batch_id: str, moment: float, **details: object) -> str:
    event = {"id": new_id("evt_"), "object": "event", "created_at": int(moment)}
    return json.dumps(event | {"type": event_type, "data": {"id": batch_id, **details}})
