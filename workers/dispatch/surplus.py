"""Give back the claims that are not starting here, so that another backend can run them."""

import asyncio
from dataclasses import dataclass

from app.infra.db import Database
from app.ledger import ledger
from app.ledger.leases import Lease
from workers.dispatch.open_requests import OpenRequests
from workers.dispatch.queues import BatchQueue, ClaimedRequest
from workers.dispatch.stage import Stage


@dataclass(eq=False, kw_only=True)
class SurplusClaims(Stage):
    open_requests: OpenRequests
    _rebalanced_at: float = 0.0

    def release_stalled(self, now: float) -> None:
        for queue in self.backlog.queues.values():
            stalled_s = 0.0 if queue.open else now - queue.progressed_at
            if self.monitor.outage or stalled_s > self.timing.stall_s:
                for request in list(queue.waiting):
                    self._release(now, request)
            if self.monitor.outage:
                queue.drained = False

    async def rebalance(self, now: float, db: Database, lease: Lease) -> None:
        """Give back half of what waits here, when another backend has run out of that work."""
        due = now - self._rebalanced_at > self.timing.rebalance_after_s
        if not (due and any(self._spare(now, queue) for queue in self.backlog.queues.values())):
            return
        self._rebalanced_at = now
        wanted = await asyncio.to_thread(ledger.wanted_elsewhere, db, lease)
        for batch_id, queue in self.backlog.queues.items():
            lanes = {n for n, model in queue.batch.lanes.items() if (batch_id, model) in wanted}
            spare = [request for request in self._spare(now, queue) if request.claim.lane in lanes]
            for request in spare[len(spare) // 2 :]:
                self._release(now, request)

    def _spare(self, now: float, queue: BatchQueue) -> list[ClaimedRequest]:
        """List the requests that have waited for room here, and could go elsewhere."""
        return [
            request
            for request in queue.waiting
            if now - request.claimed_at > self.timing.rebalance_after_s
            and request.not_before <= now
            and request.claim.crashes is None
        ]

    def _release(self, now: float, request: ClaimedRequest) -> None:
        self.open_requests.withdraw(request)
        # This backend stops claiming from the batch long enough for the others to ask first.
        request.queue.drained = True
        request.queue.next_claim_at = now + self.timing.outage_check_interval_s
