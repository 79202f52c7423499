"""The ways in which a ticket leaves the dispatcher, gathered for the next commit."""

import time
from collections import Counter
from dataclasses import dataclass, field
from random import Random

from app.ledger.ledger import Finished, Returned
from app.ledger.outcomes import Answer, Outcome
from app.ledger.suspects import Incident
from workers.dispatch.recorder import Output
from workers.dispatch.retries import Retry, after_own_failure, free_delay
from workers.dispatch.tickets import Ticket
from workers.dispatch.timing import Timing
from workers.engines.vllm.failures import Failure, Kind

# A longer wait is spent in the ledger, where it takes no memory and any backend can end it.
_LONGEST_HELD_DELAY = 5.0
# A retry without any delay would not be expected back, and so would lose its place in the order.
_SHORTEST_DELAY = 0.001
_FULL_BYTES = 4 * 1024**2
_REMEMBERED_REJECTIONS = 10_000


@dataclass(slots=True)
class Group:
    finished: list[Finished] = field(default_factory=list)
    returned: list[Returned] = field(default_factory=list)
    wasted_tokens: Counter[str] = field(default_factory=Counter)
    size: int = 0
    """The bytes of the finished requests and their answers, both of which it keeps in memory."""

    def __bool__(self) -> bool:
        return bool(self.finished or self.returned)


class Outbox:
    def __init__(self, timing: Timing) -> None:
        self.group = Group()
        self.output = Output()
        """Running totals for the whole turn."""
        self._timing = timing
        self._random = Random()
        self._rejected: set[tuple[str, int]] = set()

    @property
    def full(self) -> bool:
        """Results come faster than they are saved, and nothing more should be started."""
        return self.group.size > _FULL_BYTES

    def take(self) -> Group:
        group, self.group = self.group, Group()
        return group

    def finish(self, ticket: Ticket, outcome: Outcome) -> None:
        self._let_go(ticket)
        self.group.finished.append(Finished(ticket.claim, outcome))
        self.group.size += ticket.claim.size + (outcome.size if isinstance(outcome, Answer) else 0)
        if ticket.claim.crashes is not None:
            # There is a place for the next suspect.
            ticket.queue.claim_at = 0.0

    def give_back(
        self,
        ticket: Ticket,
        attempts: int | None = None,
        delay: float = 0.0,
        incident: Incident | None = None,
    ) -> None:
        if ticket.call:
            ticket.call.discard()
        self._let_go(ticket)
        self.group.returned.append(Returned(ticket.claim, attempts, delay, incident))

    def blame(self, ticket: Ticket, failure: Failure, waited: float = 0.0) -> None:
        """Charge it an attempt. `waited` is how long ago it failed."""
        request_id = ticket.call.request_id if ticket.call else ""
        attempts, unit = ticket.claim.attempts, self._timing.backoff
        repeated = failure.kind is Kind.REJECTED and self._note_rejection(ticket)
        match after_own_failure(failure, request_id, attempts, repeated, unit, self._random):
            case Retry(attempts, delay):
                self.give_back(ticket, attempts, max(delay - waited, _SHORTEST_DELAY))
            case outcome:
                if ticket.call:
                    ticket.call.discard()
                self.finish(ticket, outcome)

    def excuse(self, ticket: Ticket, failure: Failure) -> None:
        """Try it again at no cost, a little later each time."""
        delay = free_delay(failure, ticket.deferrals, self._timing.backoff, self._random)
        ticket.deferrals += 1
        self.defer(ticket, delay)

    def defer(self, ticket: Ticket, delay: float) -> None:
        if delay > _LONGEST_HELD_DELAY:
            self.give_back(ticket, delay=delay)
        else:
            ticket.wait_until(time.monotonic() + delay if delay else 0.0)

    def _note_rejection(self, ticket: Ticket) -> bool:
        """Whether it is the line's second. One that is forgotten only costs another try."""
        if len(self._rejected) > _REMEMBERED_REJECTIONS:
            self._rejected.clear()
        line = ticket.claim.batch_id, ticket.claim.position
        self._rejected ^= {line}
        return line not in self._rejected

    def _let_go(self, ticket: Ticket) -> None:
        ticket.queue.remove(ticket)
        ticket.gone = True
        if ticket.call and ticket.call.wasted_tokens:
            self.output.wasted_tokens += ticket.call.wasted_tokens
            self.group.wasted_tokens[ticket.claim.batch_id] += ticket.call.wasted_tokens
