"""Find out whose fault a failure is: the line's, the backend's, or a crash's.

A reply cannot say. A proxy gives 403 to one prompt, and 404 to everything while a pod restarts. So
a request that has failed stays here, out of every other backend's reach, until there is something
to compare it with: a later request for the same model and route, or a control request of our own.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from math import inf

from app.ledger.suspects import Incident
from workers.dispatch.outbox import Outbox
from workers.dispatch.retries import asked_delay
from workers.dispatch.tickets import BatchQueue, Ticket
from workers.dispatch.timing import Timing
from workers.dispatch.trouble import Trouble, trouble_from
from workers.dispatch.watch import Watch
from workers.engines.vllm.failures import Failure, Kind

# A batch sends no more for a model while so many of its failures are unexplained.
_MOST_OPEN_CASES = 32
# While everything fails, the pause between tries doubles up to this many first backoffs.
_LONGEST_PAUSE = 8
_REMEMBERED_REFUSALS = 1024


@dataclass(slots=True)
class _Case:
    failure: Failure
    alive_at: float
    """When the engine was last known to be working on it."""
    failed_at: float
    may_be_a_crash: bool


@dataclass(slots=True)
class _Route:
    """What is known of one model on one endpoint."""

    served_at: float = -inf
    """When the latest request that succeeded was sent."""
    failed_at: float = -inf
    """When the latest control request that failed was sent."""
    trouble: Trouble | None = None
    """Set from a failed control request until anything succeeds."""
    pause: float = 0.0
    paused_until: float = -inf
    control: asyncio.Task[None] | None = None
    refused: dict[tuple[str, int], None] = field(default_factory=dict)
    """The lines that lately got a 429 or a 503 while others were served, oldest first."""
    rate_limited_until: float = -inf
    """One of those lines has since been let through, so the others probably will be."""


@dataclass(eq=False)
class Attribution:
    outbox: Outbox
    watch: Watch
    timing: Timing
    send_control: Callable[[Ticket], Coroutine[None, None, None]]
    """Sends a known-good request like the ticket's, and raises its `Failure`."""
    on_change: Callable[[], None]

    _cases: dict[Ticket, _Case] = field(default_factory=dict)
    _routes: defaultdict[tuple[str, str], _Route] = field(
        default_factory=lambda: defaultdict(_Route)
    )
    _open_cases: Counter[tuple[BatchQueue, int]] = field(default_factory=Counter)
    """By batch and lane, as of the last `conclude`."""

    def failed(self, now: float, ticket: Ticket, failure: Failure, alive_at: float) -> None:
        if failure.broke or failure.kind is Kind.UNREACHABLE:
            self.watch.doubt()
        if failure.broke or failure.may_be_the_lines:
            self._cases[ticket] = _Case(failure, alive_at, now, failure.broke)
        if failure.may_be_the_lines:
            ticket.wait_until(inf)
        else:
            self.outbox.excuse(ticket, failure)

    def succeeded(self, now: float, ticket: Ticket, sent_at: float) -> None:
        route = self._route_of(ticket)
        self._served(route, sent_at)
        if _line(ticket) in route.refused:
            del route.refused[_line(ticket)]
            route.rate_limited_until = now + self.timing.rate_limit

    def is_rate_limit(self, now: float, ticket: Ticket, failure: Failure) -> bool:
        return failure.overloaded and now < self._route_of(ticket).rate_limited_until

    def blocks(self, now: float, queue: BatchQueue, lane: int) -> bool:
        """Whether that batch's requests for that lane's model have to wait."""
        route = self._routes[queue.batch.lanes[lane], queue.batch.endpoint]
        return now < route.paused_until or self._open_cases[queue, lane] >= _MOST_OPEN_CASES

    def trouble(self, now: float, queue: BatchQueue, lane: int) -> Trouble | None:
        route = self._routes[queue.batch.lanes[lane], queue.batch.endpoint]
        # If nothing has been tried since the pause ended, the batch waits for something else.
        return route.trouble if now < route.paused_until + self.timing.check else None

    def conclude(self, now: float) -> None:
        """Settle the cases on which there is evidence by now, and seek it for the others."""
        for ticket, case in list(self._cases.items()):
            if ticket.gone:
                del self._cases[ticket]
            elif case.may_be_a_crash and self.watch.crashed_at > case.alive_at:
                if ticket not in ticket.queue.open:
                    self.give_back(ticket)
            else:
                self._weigh(now, ticket, case)
        self._open_cases = Counter((one.queue, one.claim.lane) for one in self._cases)

    def give_back(self, ticket: Ticket) -> None:
        """Return any ticket to the ledger now. One that may have caused a crash is a suspect."""
        case = self._cases.pop(ticket, None)
        if case is None or not case.may_be_a_crash:
            self.outbox.give_back(ticket)
            return
        incident = Incident.CRASH if self.watch.crashed_at > case.alive_at else None
        if case.failure.kind is Kind.FAULT:
            attempts = ticket.claim.attempts + 1
            self.outbox.give_back(ticket, attempts, incident=incident or Incident.UNCLEAR)
        else:
            self.outbox.give_back(ticket, incident=incident)

    def cancel_controls(self) -> None:
        for route in self._routes.values():
            if route.control:
                route.control.cancel()

    def _weigh(self, now: float, ticket: Ticket, case: _Case) -> None:
        route, failure, waited = self._route_of(ticket), case.failure, now - case.failed_at
        if waited >= self.timing.inquest and self.watch.checked_at > case.failed_at:
            case.may_be_a_crash = False
        if failure.may_be_the_lines and max(route.served_at, route.failed_at) < case.failed_at:
            if route.control is None or route.control.done():
                route.control = asyncio.create_task(self._compare(route, ticket))
            return
        if case.may_be_a_crash:
            return
        del self._cases[ticket]
        if not failure.may_be_the_lines:
            return
        if route.failed_at > case.failed_at:
            self.outbox.defer(ticket, asked_delay(failure))
            return
        if self.is_rate_limit(now, ticket, failure):
            self.outbox.excuse(ticket, failure)
        else:
            self.outbox.blame(ticket, failure, waited)
        if failure.overloaded:
            route.refused[_line(ticket)] = None
            if len(route.refused) > _REMEMBERED_REFUSALS:
                del route.refused[next(iter(route.refused))]

    async def _compare(self, route: _Route, like: Ticket) -> None:
        asked_at = time.monotonic()
        try:
            await self.send_control(like)
        except Failure as failure:
            unit = self.timing.backoff
            route.pause = min(max(2 * route.pause, unit / 4), _LONGEST_PAUSE * unit)
            wait = max(route.pause, asked_delay(failure))
            route.failed_at, route.paused_until = asked_at, time.monotonic() + wait
            route.trouble = trouble_from(failure, self.watch.api_key)
            # The check reads the key and the list of models again, and either may be the cause.
            self.watch.doubt()
        else:
            self._served(route, asked_at)
        self.on_change()

    def _served(self, route: _Route, sent_at: float) -> None:
        route.served_at = max(route.served_at, sent_at)
        route.trouble, route.pause, route.paused_until = None, 0.0, -inf

    def _route_of(self, ticket: Ticket) -> _Route:
        return self._routes[ticket.claim.body["model"], ticket.queue.batch.endpoint]


def _line(ticket: Ticket) -> tuple[str, int]:
    return ticket.claim.batch_id, ticket.claim.position
