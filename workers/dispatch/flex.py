"""Take flex requests from the processes that hold their connections, and add them to the backlog.

From there on they go the way of a batch's lines, until the outbox hands them to their callers.
"""

import asyncio
import json
import logging
from collections.abc import Collection
from dataclasses import dataclass, field

from yarl import URL

from app.backends.repository import find_backend
from app.flex import queues
from app.flex.links import Link
from app.flex.messages import Message, Offer, Run, Withdraw
from app.infra.db import Database, now
from app.ledger.intake import ramp_limit
from app.ledger.ledger import Claim, OpenBatch
from workers.dispatch.callers import FlexCaller
from workers.dispatch.open_requests import OpenRequests
from workers.dispatch.preparation import Preparer
from workers.dispatch.queues import ClaimedRequest
from workers.dispatch.stage import Stage

log = logging.getLogger(__name__)

# The last answers get this long to reach their callers when the dispatcher stops.
_FLUSH_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Demand:
    owners: Collection[str] = ()
    """The URLs of the processes whose new requests this backend may take."""
    held: bool = False
    limit: int | None = None


def read_demand(db: Database, name: str, models: Collection[str]) -> Demand:
    with db.read() as session:
        owners = queues.owners(session, models)
        backend = find_backend(session, name)
        if backend is None or not backend.takes_work:
            return Demand(held=backend is None or backend.held)
        return Demand(owners, limit=ramp_limit(backend, now(session)))


@dataclass(eq=False, slots=True)
class _Owner:
    url: str
    link: Link
    task: asyncio.Task[None] = field(init=False)
    requests: dict[int, ClaimedRequest] = field(default_factory=dict)  # The keys are tickets.


@dataclass(eq=False, kw_only=True)
class FlexIntake(Stage):
    open_requests: OpenRequests
    preparer: Preparer
    _owners: dict[str, _Owner] = field(default_factory=dict)
    _demand: Demand = field(default_factory=Demand)
    _unreachable: set[str] = field(default_factory=set)
    _closed: bool = False

    @property
    def has_work(self) -> bool:
        return bool(self._demand.owners) or any(owner.requests for owner in self._owners.values())

    def follow(self, demand: Demand) -> None:
        """Link up with the owners that have work, and tell each what the engine is doing."""
        self._demand = demand
        self._unreachable.intersection_update(demand.owners)
        for url in () if self._closed else set(demand.owners) - self._owners.keys():
            owner = self._owners[url] = _Owner(url, Link(url, "dispatcher"))
            owner.task = asyncio.create_task(self._serve(owner))
        for owner in self._owners.values():
            owner.requests = {ticket: r for ticket, r in owner.requests.items() if not r.removed}
            if demand.held or not (owner.url in demand.owners or owner.requests):
                self._withdraw_all(owner)
                owner.link.close()
            else:
                self._offer(owner)

    async def close(self) -> None:
        self._closed = True
        for owner in self._owners.values():
            owner.link.close()
        if tasks := [owner.task for owner in self._owners.values()]:
            await asyncio.wait(tasks, timeout=_FLUSH_SECONDS)

    async def _serve(self, owner: _Owner) -> None:
        try:
            await owner.link.call(lambda message: self._receive(owner, message))
        except OSError as error:
            if owner.url not in self._unreachable:
                log.warning(
                    "Cannot reach %s for its flex requests: %r. If that process has not gone, let "
                    "workers reach its port, or give it --advertised-host",
                    URL(owner.url).origin(),
                    error,
                )
            self._unreachable.add(owner.url)
        finally:
            del self._owners[owner.url]
            self._withdraw_all(owner)

    def _offer(self, owner: _Owner) -> None:
        monitor, sent = self.monitor, self.open_requests.by_work
        withheld = set(self.governor.withheld())
        takes_more = owner.url in self._demand.owners and not monitor.outage
        offer = Offer(
            backend=monitor.backend.name,
            models=list(monitor.models or ()) if takes_more else [],
            limit=self._demand.limit,
            has_chat=not self.governor.chat_gone,
            running=[
                ticket
                for ticket, request in owner.requests.items()
                if request.call and request.call.work in sent and request.call.work not in withheld
            ],
        )
        owner.link.send(offer)

    def _receive(self, owner: _Owner, message: Message) -> None:
        if isinstance(message, Run) and not (self._closed or self._demand.held):
            owner.requests[message.ticket] = self._add(owner.link, message)
        elif isinstance(message, Withdraw):
            request = owner.requests.pop(message.ticket, None)
            if request and not request.removed:
                self.open_requests.withdraw(request)
        self.preparer.requests_came()

    def _add(self, link: Link, run: Run) -> ClaimedRequest:
        key, moment = run.queue, self.clock.now()
        batch = OpenBatch(
            id=key.id,
            number=0,
            tenant=key.tenant,
            queue_class=key.queue_class,
            endpoint=key.endpoint,
            lanes={0: key.model},
            unfinished=0,
            flex=True,
        )
        claim = Claim(
            batch_id=key.id,
            position=run.number,
            lane=0,
            custom_id="",
            url=key.endpoint,
            body=json.loads(run.payload),
            size=len(run.payload),
            attempts=run.attempts,
        )
        caller = FlexCaller(link, run.ticket, run.stream, run.include_usage, run.headers)
        return self.backlog.flex_queue(moment, batch).add_one(moment, claim, caller)

    def _withdraw_all(self, owner: _Owner) -> None:
        for request in owner.requests.values():
            if not request.removed:
                self.open_requests.withdraw(request)
        owner.requests.clear()
        self.preparer.requests_came()
