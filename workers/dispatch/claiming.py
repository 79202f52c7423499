"""Claim requests from the ledger, far enough ahead that the engine never waits for them."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from app.infra.services import Services
from app.ledger import ledger, suspects
from app.ledger.leases import Lease, LeaseLost
from workers.dispatch.outbox import Outbox
from workers.dispatch.queues import BatchQueue, ClaimedRequest
from workers.dispatch.stage import Stage

log = logging.getLogger(__name__)

# Each claim is a transaction, which costs too much to make for one request.
_MIN_CLAIM_REQUESTS = 8
_MAX_CLAIM_REQUESTS = 1024
# This long's worth of requests is claimed ahead, so a fast engine stays busy during a commit.
_AHEAD_SECONDS = 0.25
# With more than this waiting, only what is needed at once is claimed.
_MAX_WAITING_BYTES = 24 * 1024**2
# With more than this open, nothing is claimed for a batch that has requests open.
_MAX_OPEN_BYTES = 64 * 1024**2


@dataclass(eq=False, kw_only=True)
class Claimer(Stage):
    services: Services
    lease: Lease
    outbox: Outbox
    unreadable: set[str] = field(default_factory=set)  # The last claim failed for these batches.
    _may_have_orphans: dict[str, BatchQueue] = field(default_factory=dict)
    _ahead: int = 1
    _ahead_by_rate: int = 0
    _count_when_measured: int = 0
    _count_when_planned: int = 0

    @property
    def running_low(self) -> bool:
        unready, started = self.backlog.first_unready, self.backlog.started_count
        unclaimed = unready is not None and unready.request is None
        return unclaimed or started - self._count_when_planned > self._ahead // 2

    def measure_rate(self, elapsed_s: float) -> None:
        per_s = (self.backlog.started_count - self._count_when_measured) / elapsed_s
        self._ahead_by_rate = min(int(per_s * _AHEAD_SECONDS), _MAX_CLAIM_REQUESTS // 2)
        self._count_when_measured = self.backlog.started_count

    def plan(self, now: float) -> list[tuple[BatchQueue, int]]:
        """Say how many requests to claim from which batches."""
        queues, self._count_when_planned = self.backlog.queues.values(), self.backlog.started_count
        self._ahead = max(1, self.governor.claim_size, self._ahead_by_rate)
        if sum(_bytes(queue.waiting) for queue in queues) > _MAX_WAITING_BYTES:
            self._ahead = 1
        full = sum(_bytes(queue.open) for queue in queues) > _MAX_OPEN_BYTES
        return [
            (queue, min(max(count, _MIN_CLAIM_REQUESTS), _MAX_CLAIM_REQUESTS))
            for queue, count in self.backlog.to_claim(now, self._ahead).items()
            if not (full and queue.open)
        ]

    async def claim(self, now: float, queue: BatchQueue, count: int) -> None:
        batch, crashes = queue.claimable, (held.claim.crashes for held in self.backlog.requests())
        places = suspects.AT_ONCE - sum(suspects.places(n) for n in crashes if n is not None)
        try:
            claims = await asyncio.to_thread(
                ledger.claim, self.services, self.lease, batch, count, max(0, places)
            )
            self.unreadable.discard(batch.id)
        except LeaseLost:
            raise
        except Exception:
            # A batch whose input cannot be read must not delay the others.
            if batch.id not in self.unreadable:
                log.exception("Could not claim requests of %s. Trying again", batch.id)
            self.unreadable.add(batch.id)
            self._may_have_orphans[batch.id], claims = queue, []
        queue.add(now, claims)

    async def return_orphaned_claims(self) -> None:
        """Give back the requests that a failed claim took in the ledger and never delivered."""
        for batch_id, old in list(self._may_have_orphans.items()):
            queue, db = self.backlog.queues.get(batch_id, old), self.services.db
            pending = self.outbox.pending
            claims = [request.claim for request in queue.requests]
            claims += [done.claim for done in pending.finished]
            claims += [back.claim for back in pending.returned]
            known = [claim.position for claim in claims if claim.batch_id == batch_id]
            await asyncio.to_thread(
                ledger.return_orphaned_claims, db, self.lease, queue.batch, known
            )
            del self._may_have_orphans[batch_id]


def _bytes(requests: Iterable[ClaimedRequest]) -> int:
    return sum(request.claim.size for request in requests)
