"""One flex request, as the process that holds its connection sees it."""

import asyncio
from dataclasses import dataclass, field
from typing import Literal

from app.ledger.models import BYTES_PER_TOKEN

CLASS_HEADER = "X-Slackwater-Class"
AdmissionOutcome = Literal["accepted", "queued", "downgraded", "rerouted", "rejected"]


def admission_headers(queue_class: str, outcome: AdmissionOutcome) -> dict[str, str]:
    """A reply has these whether it is to a flex request or to a chat at the gateway."""
    return {CLASS_HEADER: queue_class, "X-Slackwater-Admission": outcome}


@dataclass(frozen=True, slots=True)
class QueueKey:
    tenant: str
    queue_class: str
    endpoint: str
    model: str
    backend: str | None = None
    """The only backend or group that may run it, if its class was full and rerouted it."""

    @property
    def id(self) -> str:
        """To a dispatcher, the requests that have this in common are one batch."""
        return f"flex {self.tenant} {self.queue_class} {self.endpoint} {self.model}"


@dataclass(frozen=True, slots=True)
class FlexResult:
    status: int
    body: bytes
    retry_after_seconds: int | None = None


@dataclass(eq=False, slots=True, kw_only=True)
class FlexRequest:
    queue: QueueKey
    body: bytes
    """It is kept as bytes, since parsed it would take many times the memory."""
    headers: dict[str, str]
    """Those that the engine is to get."""
    stream: bool
    include_usage: bool
    admission: AdmissionOutcome
    wait_limit_s: float
    retry_after_seconds: int

    # `Router` writes these, and sets `changed`.
    events: list[bytes] = field(default_factory=list)
    """Those that the caller has yet to be sent."""
    result: FlexResult | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def tokens(self) -> int:
        """Estimated as for a batch's line, so that the two count alike towards a ceiling."""
        return len(self.body) // BYTES_PER_TOKEN
