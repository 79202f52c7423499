"""One flex request, as the process that holds its connection sees it."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

from app.ledger.models import BYTES_PER_TOKEN


class QueueKey(NamedTuple):
    tenant: str
    queue_class: str
    endpoint: str
    model: str
    backend: str | None = None
    """The only backend or group that may run it, if its class was full and rerouted it."""


class Ending(NamedTuple):
    status: int
    body: bytes
    retry_after_seconds: int | None = None


@dataclass(eq=False, slots=True)
class FlexRequest:
    queue: QueueKey
    body: bytes
    """It is kept as bytes, since parsed it would take many times the memory."""
    stream: bool
    include_usage: bool
    admission: str
    wait_limit_s: float
    retry_after_seconds: int

    # `Router` writes these, and sets `changed`.
    events: list[bytes] = field(default_factory=list)
    """Those that the caller has yet to be sent."""
    ending: Ending | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def tokens(self) -> int:
        """Estimated as for a batch's line, so that the two count alike towards a ceiling."""
        return len(self.body) // BYTES_PER_TOKEN
