"""Take flex requests from the processes that hold their connections, and add them to the backlog.

From there on they go the way of a batch's lines, until the outbox hands them to their callers.
"""

import asyncio
import json
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from app.backends.repository import find_backend
from app.flex import pipes, queues
from app.flex.links import Link
from app.flex.messages import Message, Offer, Run, Withdraw, queue_id
from app.infra.db import Database, now
from app.ledger.intake import ramp_limit
from app.ledger.ledger import Claim, OpenBatch
from app.settings import Settings
from workers.dispatch.backlog import Backlog
from workers.dispatch.callers import FlexCaller
from workers.dispatch.clock import Clock
from workers.dispatch.monitor import Monitor
from workers.dispatch.open_requests import OpenRequests
from workers.dispatch.queues import ClaimedRequest

log = logging.getLogger(__name__)

# The last answers get this long to reach their callers when the dispatcher stops.
_FLUSH_SECONDS = 1.0


class Demand(NamedTuple):
    owners: Collection[str] = ()
    """The processes whose new requests this backend may take."""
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
    task: asyncio.Task[None] = field(init=False)
    link: Link | None = None
    requests: dict[int, ClaimedRequest] = field(default_factory=dict)  # The keys are tickets.


@dataclass(eq=False)
class FlexIntake:
    settings: Settings
    backlog: Backlog
    open_requests: OpenRequests
    monitor: Monitor
    clock: Clock
    on_change: Callable[[], None]
    _owners: dict[str, _Owner] = field(default_factory=dict)
    _demand: Demand = field(default_factory=Demand)
    _unreachable: set[str] = field(default_factory=set)
    _closed: bool = False

    @property
    def has_work(self) -> bool:
        return bool(self._demand.owners) or any(one.requests for one in self._owners.values())

    def follow(self, demand: Demand) -> None:
        """Link up with the owners that have work, and tell each what the engine is doing."""
        self._demand = demand
        self._unreachable.intersection_update(demand.owners)
        for name in () if self._closed else set(demand.owners) - self._owners.keys():
            owner = self._owners[name] = _Owner()
            owner.task = asyncio.create_task(self._serve(name, owner))
        for name, owner in self._owners.items():
            owner.requests = {at: one for at, one in owner.requests.items() if not one.removed}
            if owner.link and (demand.held or not (name in demand.owners or owner.requests)):
                self._withdraw_all(owner)
                owner.link.close()
            else:
                self._offer(name, owner)

    async def close(self) -> None:
        self._closed = True
        for owner in self._owners.values():
            if owner.link:
                owner.link.close()
        if tasks := [owner.task for owner in self._owners.values()]:
            await asyncio.wait(tasks, timeout=_FLUSH_SECONDS)

    async def _serve(self, name: str, owner: _Owner) -> None:
        try:
            link = owner.link = Link(await pipes.connect(self.settings, name))
            self._offer(name, owner)
            await link.run(lambda message: self._receive(owner, link, message))
        except pipes.BROKEN as error:
            if name not in self._unreachable:
                log.warning(
                    "Cannot reach a process with flex requests, which may be gone: %s", error
                )
            self._unreachable.add(name)
        finally:
            del self._owners[name]
            self._withdraw_all(owner)

    def _offer(self, name: str, owner: _Owner) -> None:
        if owner.link is None:
            return
        monitor, sent = self.monitor, self.open_requests.by_work
        withheld, governor = set(monitor.governor.withheld()), monitor.governor
        running = [
            ticket
            for ticket, one in owner.requests.items()
            if one.call and one.call.work in sent and one.call.work not in withheld
        ]
        takes_more = name in self._demand.owners and not monitor.outage
        models = list(monitor.models or ()) if takes_more else []
        has_chat = not governor.chat_gone
        owner.link.send(Offer(monitor.backend.name, models, self._demand.limit, has_chat, running))

    def _receive(self, owner: _Owner, link: Link, message: Message) -> None:
        if isinstance(message, Run) and not (self._closed or self._demand.held):
            body = json.loads(message.payload)
            name = queue_id(message.tenant, message.queue_class, message.endpoint, body["model"])
            where = message.tenant, message.queue_class, message.endpoint, {0: body["model"]}
            what = message.endpoint, body, len(message.payload), message.attempts
            queue = self.backlog.flex_queue(self.clock.now(), OpenBatch(name, 0, *where, 0, True))
            caller = FlexCaller(link, message.ticket, message.stream, message.include_usage)
            claim = Claim(name, message.number, 0, "", *what)
            owner.requests[message.ticket] = queue.add_one(self.clock.now(), claim, caller)
        elif isinstance(message, Withdraw):
            request = owner.requests.pop(message.ticket, None)
            if request and not request.removed:
                self.open_requests.withdraw(request)
        self.on_change()

    def _withdraw_all(self, owner: _Owner) -> None:
        for request in owner.requests.values():
            if not request.removed:
                self.open_requests.withdraw(request)
        owner.requests.clear()
        self.on_change()
