"""The dispatcher's waits and deadlines, in seconds, together because they bear on each other."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from app.backends.models import LEASE_SECONDS


@dataclass(frozen=True, slots=True)
class Timing:
    lease: float = LEASE_SECONDS
    renewal: float = 1.0
    """Status is saved at each renewal, so this is also how fresh it is."""
    commit: float = 0.25
    """Results are saved in groups, this far apart, and at once when no more are coming."""
    refresh: float = 0.25
    """Between readings of the open batches and the contract. A cancel takes up to this long."""
    linger: float = 1.0
    """How long to stay without work, so that a run of small batches needs one start and probe."""

    backoff: float = 1.0
    """Before a second attempt. It doubles for each one after."""
    inquest: float = 0.5
    """How long after a request breaks its engine may still turn out to have died."""
    rate_limit: float = 65.0
    """After a line that got a 429 or 503 has been let through, such replies are free this long."""
    check: float = 5.0
    """Between readings of a healthy backend's models."""
    recheck: float = 1.0
    """The same while it is in trouble."""
    hang: float = 30.0
    """With requests open, and nothing at all moving in the engine."""
    blind_hang: float = 600.0
    """The same without /metrics, where a long answer looks just like a hang."""
    silent_stream: float = 600.0
    """For one streamed request without a token, while the engine works on others."""
    silent_reply: float = 3600.0
    """For one unstreamed request."""

    share: float = 1.0
    """Claims that have not started in this long are shared with a backend that has run out."""
    hoard: float = 30.0
    """A batch that has sent nothing for this long gives its claims back for other backends."""
    hoard_paused: float = 600.0
    """The same for claims that have been begun, and would lose their tokens."""
    probe: float = 600.0
    """Between probes, since a rollout can change a server's flags without any outage."""


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    """Until the event is set or the time is up. Clears the event."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
