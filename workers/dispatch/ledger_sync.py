"""Keep the dispatcher in step with the ledger: read the open batches, commit, and claim.

The calls run in threads, and one at a time, so that a claim never crosses a request's return.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from app.backends.models import Backend
from app.contract.live import live_contract
from app.experiment.models import Proof
from app.experiment.store import proof_on
from app.forecast.repository import debts_on, save_debts
from app.infra.services import Services
from app.ledger import ledger
from app.ledger.leases import Lease, LeaseLost
from workers.dispatch.backlog import Backlog
from workers.dispatch.claiming import Claimer
from workers.dispatch.clock import Clock
from workers.dispatch.flex import FlexIntake, read_demand
from workers.dispatch.monitor import Monitor
from workers.dispatch.open_requests import OpenRequests
from workers.dispatch.outbox import Outbox
from workers.dispatch.preparation import Preparer
from workers.dispatch.proof import ProofLoad
from workers.dispatch.surplus import SurplusClaims
from workers.dispatch.timing import Timing

log = logging.getLogger(__name__)

_MIN_WAIT_SECONDS = 0.01
_REST_PER_SECOND = 8
_LONGEST_REST_SECONDS = 2.0


@dataclass(eq=False)
class LedgerSync:
    services: Services
    lease: Lease
    backlog: Backlog
    outbox: Outbox
    open_requests: OpenRequests
    preparer: Preparer
    flex: FlexIntake
    proof: ProofLoad
    monitor: Monitor
    timing: Timing
    clock: Clock
    on_change: Callable[[], None]

    def __post_init__(self) -> None:
        self.claimer = Claimer(self.services, self.lease, self.backlog)
        self._surplus = SurplusClaims(self.backlog, self.open_requests, self.monitor, self.timing)
        self.idle_s = 0.0  # There has been no work for this backend for this long.
        self._had_work_at, self._refreshed_at = self.clock.now(), 0.0
        self._proof_read_at, self._refresh_s = -inf, self.timing.refresh_interval_s
        with self.services.db.read() as session:
            self._saved_debts = debts_on(session, [self.lease.backend])
        self.backlog.debts.tokens.update(self._saved_debts)
        self._wake, self._closing = asyncio.Event(), False

    async def run(self) -> None:
        """Run until `close`, and then save what is left. This raises `LeaseLost`."""
        while not self._closing:
            try:
                await self._sync()
            except LeaseLost:
                raise
            except Exception:
                # Results wait in memory. Nothing more is claimed meanwhile, which bounds them.
                log.exception("The ledger failed. Trying again")
                await self.clock.sleep(self.timing.first_backoff_s)
            await self.clock.wait(self._wake, self._until_due_s())
        while self.outbox.committing or self.outbox.pending:
            await self.outbox.commit(self.services, self.lease)

    def close(self) -> None:
        self._closing = True
        self._wake.set()

    def wake_if_urgent(self) -> None:
        if self.claimer.running_low or self.outbox.is_urgent:
            self._wake.set()

    def _until_due_s(self) -> float:
        due_at = self._refreshed_at + self._refresh_s
        if self.outbox.pending:
            due_at = min(due_at, self.outbox.committed_at + self.timing.commit_interval_s)
        return min(max(due_at - self.clock.now(), _MIN_WAIT_SECONDS), self.timing.commit_interval_s)

    async def _sync(self) -> None:
        now, outbox, timing = self.clock.now, self.outbox, self.timing
        # This comes first, so that a store that refuses results cannot hide a cancel.
        if now() - self._refreshed_at >= self._refresh_s:
            await self._refresh()
        due = now() - outbox.committed_at >= timing.commit_interval_s
        if due or outbox.committing or outbox.is_urgent:
            await outbox.commit(self.services, self.lease)
        await self.claimer.return_orphaned_claims(outbox)
        if not self.monitor.usable:
            return
        for queue, count in self.claimer.plan(now(), self.monitor.governor.claim_size):
            if outbox.pending.returned:
                # Returned requests come earlier in the file than whatever this would claim.
                await outbox.commit(self.services, self.lease)
            if self._closing or now() - self._refreshed_at > 2 * self._refresh_s:
                break
            if not queue.is_blocked:
                await self.claimer.claim(now(), queue, count)
                self.on_change()
                self.preparer.wake.set()
            self._wake.set()

    async def _refresh(self) -> None:
        db, name, live = self.services.db, self.lease.backend.name, live_contract(self.services)
        models, models_are_fresh = list(self.monitor.models or ()), self.monitor.checked
        await asyncio.to_thread(live.refresh)
        begun = [queue.batch.number for queue in self.backlog.queues.values() if queue.requests]
        by_arrival = [key for key, own in live.cached.classes.items() if own.order == "fcfs"]
        asked_at = self.clock.now()
        batches = await asyncio.to_thread(ledger.open_batches, db, name, models, begun, by_arrival)
        # Claims wait meanwhile, so a long queue that is slow to read is read less often.
        rest_s = min(_REST_PER_SECOND * (self.clock.now() - asked_at), _LONGEST_REST_SECONDS)
        self._refresh_s = max(self.timing.refresh_interval_s, rest_s)
        self.flex.follow(await asyncio.to_thread(read_demand, db, name, models))
        if self.clock.now() - self._proof_read_at > self.timing.renewal_interval_s:
            self._proof_read_at = self.clock.now()
            self.proof.follow(await asyncio.to_thread(self._read_proof))
            if (debts := dict(self.backlog.debts.tokens)) != self._saved_debts:
                await asyncio.to_thread(save_debts, db, self.lease, debts)
                self._saved_debts = debts
        now = self.clock.now()
        self.claimer.measure_rate(now - self._refreshed_at)
        if batches or self.flex.has_work or self.proof.proof or not models_are_fresh:
            self._had_work_at = now
        self._refreshed_at, self.idle_s = now, now - self._had_work_at
        if any(batch.id not in self.backlog.queues for batch in batches):
            # Its answers will note the weights that gave them, which may have changed just now.
            self.monitor.require_check()
        known = self.backlog.queues
        if any(b.id in known and known[b.id].batch.account != b.account for b in batches):
            # A batch has another class, with other limits.
            self.preparer.apply_new_contract()
        for request in self.backlog.update(now, batches):
            self.open_requests.withdraw(request)
        if (contract := live.cached) is not self.backlog.contract:
            self.backlog.contract = contract
            self.monitor.follow(contract)
            self.preparer.apply_new_contract()
        self._surplus.release_stalled(now)
        self.on_change()
        self.preparer.wake.set()
        await self._surplus.rebalance(now, db, self.lease)

    def _read_proof(self) -> Proof | None:
        with self.services.db.read() as session:
            backend = session.get(Backend, self.lease.backend.id)
            return proof_on(session, backend.name) if backend and backend.takes_work else None
