"""The dispatcher's traffic with the ledger: commit, read the open batches, claim.

It runs in threads, one call at a time, so that the loop never waits for SQL or storage and a claim
never crosses the return of the same request.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from app.contract.live import live_contract
from app.infra.services import Services
from app.ledger import ledger
from app.ledger.leases import Lease, LeaseLost
from workers.dispatch.backlog import Backlog
from workers.dispatch.flights import Flights
from workers.dispatch.outbox import Group
from workers.dispatch.tickets import BatchQueue, Ticket
from workers.dispatch.timing import Timing, wait_for
from workers.dispatch.watch import Watch

log = logging.getLogger(__name__)

# A claim is a transaction, which is too dear for one request at a time.
_SMALLEST_CLAIM = 8
_LARGEST_CLAIM = 1024
_SUPPLY_SECONDS = 0.25
# Beyond this, only what is needed at once is claimed.
_WAITING_BYTES = 24 * 1024**2
# Beyond this, nothing more is claimed for a batch that has requests open.
_OPEN_BYTES = 64 * 1024**2
# The ledger's clock is not ours, and a claim that came a moment early would find nothing.
_CLOCK_MARGIN = 0.01


@dataclass(eq=False)
class Bookkeeping:
    services: Services
    lease: Lease
    backlog: Backlog
    flights: Flights
    watch: Watch
    timing: Timing
    on_change: Callable[[], None]

    wake: asyncio.Event = field(default_factory=asyncio.Event)
    idle_seconds: float = 0.0
    """For how long the ledger has been seen to have no work for this backend."""
    unreadable: set[str] = field(default_factory=set)
    """The batches whose last claim failed."""
    _strayed: dict[str, BatchQueue] = field(default_factory=dict)
    """Batches in which a claim that failed may have taken requests all the same."""
    _appetite: int = 1
    _recent_starts: int = 0
    _starts_at_refresh: int = 0
    _starts_at_pass: int = 0
    _shared_at: float = 0.0
    _unsaved: Group = field(default_factory=Group)
    _worked_at: float = field(default_factory=time.monotonic)
    _committed_at: float = 0.0
    _refreshed_at: float = 0.0
    _closing: bool = False

    async def run(self) -> None:
        """Until `close`, after which it saves what is left. Raises `LeaseLost`."""
        while not self._closing:
            try:
                await self._pass()
            except LeaseLost:
                raise
            except Exception:
                # Results wait in memory. Nothing more is claimed meanwhile, which bounds them.
                log.exception("The ledger failed. Trying again")
                await asyncio.sleep(self.timing.backoff)
            await wait_for(self.wake, self._next_due())
        while self._unsaved or self.flights.outbox.group:
            await self._commit()

    def close(self) -> None:
        self._closing = True
        self.wake.set()

    def nudge(self) -> None:
        """Act now if requests run low or results pile up. Else the next commit will do."""
        missing, started = self.backlog.missing, self.backlog.starts - self._starts_at_pass
        running_low = (missing and not missing.ticket) or started > self._appetite // 2
        if running_low or self._commit_is_urgent():
            self.wake.set()

    def _next_due(self) -> float:
        """Seconds until the next refresh or commit."""
        due = self._refreshed_at + self.timing.refresh
        if self.flights.outbox.group:
            due = min(due, self._committed_at + self.timing.commit)
        return min(max(due - time.monotonic(), _CLOCK_MARGIN), self.timing.commit)

    def _commit_is_urgent(self) -> bool:
        outbox, queues = self.flights.outbox, self.backlog.queues.values()
        return outbox.full or (bool(outbox.group) and not any(q.open or q.waiting for q in queues))

    async def _pass(self) -> None:
        # First, so that a store that refuses results cannot keep a cancel from being seen.
        if time.monotonic() - self._refreshed_at >= self.timing.refresh:
            await self._refresh()
        due = time.monotonic() - self._committed_at >= self.timing.commit
        if due or self._unsaved or self._commit_is_urgent():
            await self._commit()
        await self._return_strays()
        if not self.watch.usable:
            return
        for queue, count in self._wanted():
            if self.flights.outbox.group.returned:
                # They come before whatever this would claim.
                await self._commit()
            if self._closing or time.monotonic() - self._refreshed_at > 2 * self.timing.refresh:
                break
            await self._claim(queue, min(max(count, _SMALLEST_CLAIM), _LARGEST_CLAIM))
            self.wake.set()

    def _wanted(self) -> list[tuple[BatchQueue, int]]:
        queues = self.backlog.queues.values()
        self._starts_at_pass = self.backlog.starts
        # A quick engine must not run dry during a commit, nor need a claim for every few requests.
        self._appetite = max(1, self.flights.governor.appetite, self._recent_starts)
        if sum(one.claim.size for queue in queues for one in queue.waiting) > _WAITING_BYTES:
            self._appetite = 1
        full = sum(one.claim.size for queue in queues for one in queue.open) > _OPEN_BYTES
        wanted = self.backlog.wanted(time.monotonic(), self._appetite)
        return [(queue, count) for queue, count in wanted.items() if not (full and queue.open)]

    async def _commit(self) -> None:
        group = self._unsaved = self._unsaved or self.flights.outbox.take()
        if not group:
            return
        await asyncio.to_thread(
            ledger.commit,
            self.services,
            self.lease,
            group.finished,
            group.returned,
            group.wasted_tokens,
        )
        self._unsaved, self._committed_at = Group(), time.monotonic()
        for back in group.returned:
            if back.delay and (queue := self.backlog.queues.get(back.claim.batch_id)):
                queue.retries_due.append(self._committed_at + back.delay + _CLOCK_MARGIN)

    async def _claim(self, queue: BatchQueue, count: int) -> None:
        if queue.is_blocked:
            return
        asked_at, batch = time.monotonic(), queue.claimable
        try:
            claims = await asyncio.to_thread(
                ledger.claim, self.services, self.lease, batch, count, self.backlog.suspect_places()
            )
            self.unreadable.discard(batch.id)
        except LeaseLost:
            raise
        except Exception:
            # One batch whose input cannot be read must not hold up the others.
            if batch.id not in self.unreadable:
                log.exception("Could not claim requests of %s. Trying again", batch.id)
            self.unreadable.add(batch.id)
            self._strayed[batch.id] = queue
            claims = []
        self.backlog.add(asked_at, queue, claims)
        self.on_change()

    async def _return_strays(self) -> None:
        for batch_id, old in list(self._strayed.items()):
            queue, group = self.backlog.queues.get(batch_id, old), self.flights.outbox.group
            claims = [one.claim for one in (*queue.waiting, *queue.open)]
            claims += [one.claim for one in group.finished] + [one.claim for one in group.returned]
            held = [claim.position for claim in claims if claim.batch_id == batch_id]
            await asyncio.to_thread(
                ledger.return_strays, self.services.db, self.lease, queue.batch, held
            )
            del self._strayed[batch_id]

    async def _refresh(self) -> None:
        backend, models = self.lease.backend.name, list(self.watch.models or ())
        models_are_fresh = self.watch.checked
        await asyncio.to_thread(live_contract(self.services).refresh)
        batches = await asyncio.to_thread(ledger.open_batches, self.services.db, backend, models)
        now, starts = time.monotonic(), self.backlog.starts
        rate = (starts - self._starts_at_refresh) / (now - self._refreshed_at)
        self._recent_starts = min(int(rate * _SUPPLY_SECONDS), _LARGEST_CLAIM // 2)
        self._refreshed_at, self._starts_at_refresh = now, starts
        if batches or not models_are_fresh:
            self._worked_at = now
        self.idle_seconds = now - self._worked_at
        for ticket in self.backlog.update(now, batches):
            self.flights.withdraw(ticket)
        if live_contract(self.services).cached is not self.backlog.contract:
            self._adopt_contract()
        for queue in self.backlog.queues.values():
            self._stop_hoarding(now, queue)
        self.on_change()
        if now - self._shared_at > self.timing.share:
            await self._share(now)

    def _adopt_contract(self) -> None:
        contract = self.backlog.contract = live_contract(self.services).cached
        self.flights.governor.policy = contract.governor_policy(self.lease.backend.name)
        for queue in self.backlog.queues.values():
            for ticket in (*queue.waiting, *queue.open):
                if ticket.paid is None:
                    # Never sent, so it is prepared again under the new ceilings.
                    ticket.call, ticket.rough = None, False
                elif ticket.call:
                    ticket.call.work.resumable &= contract.resume

    def _stop_hoarding(self, now: float, queue: BatchQueue) -> None:
        """Give back what cannot be started here, so that another backend can have it."""
        still = 0.0 if queue.open else now - queue.moved_at
        for ticket in list(queue.waiting):
            patience = self.timing.hoard if ticket.paid is None else self.timing.hoard_paused
            # What comes back after an outage may be another model, to which old ids mean nothing.
            outdated = ticket.paid is not None and ticket.claimed_at < self.watch.restarted_at
            if self.watch.outage or outdated or still > patience:
                self._give_up(now, ticket)
        if self.watch.outage:
            queue.drained = False

    async def _share(self, now: float) -> None:
        """At the end of a batch, halve what waits here with any backend that has run out."""
        if not any(self._spare(now, queue) for queue in self.backlog.queues.values()):
            return
        self._shared_at = now
        wanted = await asyncio.to_thread(ledger.wanted_elsewhere, self.services.db, self.lease)
        for queue in self.backlog.queues.values():
            lanes = {
                n for n, model in queue.batch.lanes.items() if (queue.batch.id, model) in wanted
            }
            spare = [ticket for ticket in self._spare(now, queue) if ticket.claim.lane in lanes]
            for ticket in spare[len(spare) // 2 :]:
                self._give_up(now, ticket)

    def _spare(self, now: float, queue: BatchQueue) -> list[Ticket]:
        """Claims that wait for room here, and that would lose little by going elsewhere."""
        stalled = not queue.open and now - queue.moved_at > self.timing.hoard
        return [
            ticket
            for ticket in queue.waiting
            if now - ticket.claimed_at > self.timing.share
            and (ticket.paid is None or stalled)
            and ticket.not_before <= now
            and ticket.claim.crashes is None
        ]

    def _give_up(self, now: float, ticket: Ticket) -> None:
        self.flights.withdraw(ticket)
        # Long enough for the others to ask first.
        ticket.queue.drained, ticket.queue.claim_at = True, now + self.timing.recheck
