"""The dispatcher's loop: claim, order, send, settle.

It has two halves. `exchange_with_ledger` claims requests and commits what became of them. Its calls
run in threads, and one at a time, so that a claim never crosses a request's return. `step` orders
and sends what has been claimed. It never waits, so a chat is noticed at once.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from app.contract.live import live_contract
from app.infra.services import Services
from app.ledger import ledger
from app.ledger.leases import Lease, LeaseLost
from workers.dispatch.attribution import Attribution
from workers.dispatch.claiming import Claimer
from workers.dispatch.controls import Controls
from workers.dispatch.flex import FlexIntake, read_demand
from workers.dispatch.heartbeat import Heartbeat
from workers.dispatch.open_requests import OpenRequests
from workers.dispatch.outbox import Outbox
from workers.dispatch.preparation import Preparer
from workers.dispatch.proof import ProofLoad
from workers.dispatch.queues import ClaimedRequest
from workers.dispatch.stage import Stage
from workers.dispatch.surplus import SurplusClaims
from workers.dispatch.timeouts import Timeouts
from workers.governor.work import Close, Work

log = logging.getLogger(__name__)

# The governor is asked at least this often, since some of its decisions are a matter of time.
_TICK_SECONDS = 0.04
_MIN_WAIT_SECONDS = 0.01
# Claims wait while the open batches are read, so a long queue that is slow to read is read less
# often: after so many times as long as that took, within a limit.
_REST_PER_SECOND, _LONGEST_REST_SECONDS = 8, 2.0
# All open requests may be answered at once, and one answer with many embeddings takes megabytes.
_MAX_AWAITED_BYTES = 8 * 1024**2


@dataclass(eq=False, kw_only=True)
class Loop(Stage):
    services: Services
    lease: Lease
    changed: asyncio.Event
    claimer: Claimer
    flex: FlexIntake
    preparer: Preparer
    open_requests: OpenRequests
    controls: Controls
    proof: ProofLoad
    attribution: Attribution
    timeouts: Timeouts
    surplus: SurplusClaims
    outbox: Outbox
    heartbeat: Heartbeat

    def __post_init__(self) -> None:
        self._had_work_at, self._refreshed_at = self.clock.now(), 0.0
        self._refresh_s = self.timing.refresh_interval_s
        self._ledger_is_wanted = asyncio.Event()
        self._by_plugin = self._ending = self._closed = False

    async def run(self, stopping: Callable[[], bool]) -> None:
        """Serve until there is no work or `stopping()`, and save all. This raises `LeaseLost`."""
        async with asyncio.TaskGroup() as tasks:
            exchange = tasks.create_task(self.exchange_with_ledger())
            renewal = tasks.create_task(self.heartbeat.keep_lease())
            helpers = [
                tasks.create_task(self.monitor.run(self.services.settings.redis_url, self.step)),
                tasks.create_task(self.preparer.run()),
                tasks.create_task(self.heartbeat.keep_history()),
                tasks.create_task(self.proof.run()),
            ]
            try:
                while not stopping():
                    if not self.heartbeat.holds_lease:
                        raise LeaseLost("it could not be renewed in time")
                    if self._refreshed_at - self._had_work_at > self.timing.idle_exit_s:
                        break
                    self.timeouts.enforce(self.clock.now())
                    self.step()
                    await self.clock.wait(self.changed, _TICK_SECONDS)
            finally:
                self._ending = True
                for helper in helpers:
                    helper.cancel()
                self.open_requests.withdraw_all()
                self.proof.follow(None)
                await self.flex.close()
            self._closed = True
            self._ledger_is_wanted.set()
            await exchange
            renewal.cancel()
        await self.heartbeat.release_lease()

    async def exchange_with_ledger(self) -> None:
        now, outbox, commit_s = self.clock.now, self.outbox, self.timing.commit_interval_s
        while not self._closed:
            try:
                # This comes first, so that a store that refuses results cannot hide a cancel.
                if now() - self._refreshed_at >= self._refresh_s:
                    await self._refresh()
                if now() - outbox.committed_at >= commit_s or outbox.committing or outbox.is_urgent:
                    await self._settle()
                await self._claim()
            except LeaseLost:
                raise
            except Exception:
                # Results wait in memory. Nothing more is claimed meanwhile, which bounds them.
                log.exception("The ledger failed. Trying again")
                await self.clock.sleep(self.timing.first_backoff_s)
            due_at = self._refreshed_at + self._refresh_s
            if outbox.pending:
                due_at = min(due_at, outbox.committed_at + commit_s)
            wait_s = min(max(due_at - now(), _MIN_WAIT_SECONDS), commit_s)
            await self.clock.wait(self._ledger_is_wanted, wait_s)
        while outbox.committing or outbox.pending:
            await self._settle()

    def step(self) -> None:
        # A process that was frozen past its lease may wake up here first.
        if self._ending or not self.heartbeat.holds_lease:
            return
        now = self.clock.now()
        self.attribution.resolve(now)
        self._send(now)
        if self.claimer.running_low or self.outbox.is_urgent:
            self._ledger_is_wanted.set()
        if self.backlog.first_unready and self.backlog.first_unready.request:
            self.preparer.wake.set()

    async def _refresh(self) -> None:
        """Read which batches are open and under which contract, and let go of the others."""
        db, name, live = self.services.db, self.lease.backend.name, live_contract(self.services)
        models, models_are_fresh = list(self.monitor.models or ()), self.monitor.checked
        await asyncio.to_thread(live.refresh)
        begun = [queue.batch.number for queue in self.backlog.queues.values() if queue.requests]
        by_arrival = [key for key, own in live.cached.classes.items() if own.order == "fcfs"]
        asked_at = self.clock.now()
        batches = await asyncio.to_thread(ledger.open_batches, db, name, models, begun, by_arrival)
        rest_s = min(_REST_PER_SECOND * (self.clock.now() - asked_at), _LONGEST_REST_SECONDS)
        self._refresh_s = max(self.timing.refresh_interval_s, rest_s)
        self.flex.follow(await asyncio.to_thread(read_demand, db, name, models))
        await self.proof.refresh(db)

        now, known = self.clock.now(), self.backlog.queues
        self.claimer.measure_rate(now - self._refreshed_at)
        self._refreshed_at = now
        if batches or self.flex.has_work or self.proof.proof or not models_are_fresh:
            self._had_work_at = now
        if any(batch.id not in known for batch in batches):
            # Its answers will note the weights that gave them, which may have changed just now.
            self.monitor.require_check()
        if any(b.id in known and known[b.id].batch.account != b.account for b in batches):
            # A batch has another class, with other limits.
            self.preparer.apply_new_contract()
        for request in self.backlog.update(now, batches):
            self.open_requests.withdraw(request)
        if (contract := live.cached) is not self.backlog.contract:
            self.backlog.contract = contract
            self.monitor.follow(contract)
            self.preparer.apply_new_contract()
        self.surplus.release_stalled(now)
        self.preparer.requests_came()
        await self.surplus.rebalance(now, db, self.lease)

    async def _claim(self) -> None:
        """Take from the ledger the requests that are next in the order."""
        await self.claimer.return_orphaned_claims()
        if not self.monitor.usable:
            return
        for queue, count in self.claimer.plan(self.clock.now()):
            if self.outbox.pending.returned:
                # Returned requests come earlier in the file than whatever this would claim.
                await self._settle()
            if self._closed or self.clock.now() - self._refreshed_at > 2 * self._refresh_s:
                break
            if not queue.is_blocked:
                await self.claimer.claim(self.clock.now(), queue, count)
                self.preparer.requests_came()
            self._ledger_is_wanted.set()

    def _in_order(self, now: float, offered: dict[Work, ClaimedRequest]) -> Iterator[Work]:
        """Yield all that is ready to start, in the order in which it is owed."""
        if not self.monitor.usable or self.outbox.full:
            return
        yield from self.controls.waiting()
        for request in self.backlog.ready(now):
            awaited = len(self.open_requests.by_work) + len(offered)
            if awaited * self.open_requests.answer_bytes > _MAX_AWAITED_BYTES:
                return
            assert request.call
            offered[request.call.work] = request
            yield request.call.work
        yield from self.proof.waiting(now)

    def _send(self, now: float) -> None:
        """Start and close what the governor says. Each request that ends goes to the outbox."""
        self.governor.check(now)
        if self._by_plugin != self.governor.by_plugin:
            # A request is prepared for an engine either with the plugin or without it.
            self._by_plugin = self.governor.by_plugin
            self.open_requests.withdraw_all()
        offered: dict[Work, ClaimedRequest] = {}
        for action in self.governor.decide(now, self._in_order(now, offered)):
            if action.work in self.controls.by_work:
                self.controls.obey(action)
            elif action.work in self.proof.by_work:
                self.proof.obey(action)
            elif isinstance(action, Close):
                offered[action.work] = self.open_requests.close(now, action.work)
            else:
                self.open_requests.start(now, offered[action.work], action.work)

    async def _settle(self) -> None:
        """Save the results that have gathered, and return the requests that have to wait."""
        await self.outbox.commit(self.services, self.lease)
