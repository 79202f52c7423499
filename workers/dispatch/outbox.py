"""Gather the requests that finish or go back to the ledger, and commit them together.

A flex request is never in the ledger, and goes to its caller at once.
"""

import asyncio
from dataclasses import dataclass, field

from app.infra.services import Services
from app.ledger import ledger
from app.ledger.leases import Lease
from app.ledger.outcomes import Answer, Outcome
from app.ledger.suspects import Incident
from app.ledger.validity import validate_all
from workers.dispatch.queues import ClaimedRequest
from workers.dispatch.recorder import Totals
from workers.dispatch.stage import Stage

# Beyond this, results come faster than they are saved, and nothing more is started.
_FULL_BYTES = 4 * 1024**2
# The ledger has its own clock, and a claim that came a moment early would find nothing.
_CLOCK_SKEW_SECONDS = 0.01


@dataclass(slots=True)
class Commit:
    finished: list[ledger.Finished] = field(default_factory=list)
    returned: list[ledger.Returned] = field(default_factory=list)
    size_bytes: int = 0

    def __bool__(self) -> bool:
        return bool(self.finished or self.returned)


@dataclass(eq=False, kw_only=True)
class Outbox(Stage):
    totals: Totals = field(default_factory=Totals)
    pending: Commit = field(default_factory=Commit)
    committing: Commit = field(default_factory=Commit)  # If it fails, it stays to be tried again.
    committed_at: float = 0.0

    @property
    def full(self) -> bool:
        return self.pending.size_bytes > _FULL_BYTES

    @property
    def is_urgent(self) -> bool:
        """Waiting for the usual interval gains nothing when it is full, or no more will come."""
        queues = self.backlog.queues.values()
        return self.full or (bool(self.pending) and not any(q.open or q.waiting for q in queues))

    def finish(self, request: ClaimedRequest, outcome: Outcome) -> None:
        request.queue.remove(request)
        if request.caller:
            request.caller.finish(outcome, request.call, request.open_s)
            return
        self.pending.finished.append(ledger.Finished(request.claim, outcome))
        answer_bytes = outcome.size if isinstance(outcome, Answer) else 0
        self.pending.size_bytes += request.claim.size + answer_bytes
        if request.claim.crashes is not None:
            # A suspect has ended, so the next one can be claimed at once.
            request.queue.next_claim_at = 0.0

    def give_back(
        self,
        request: ClaimedRequest,
        attempts: int | None = None,
        delay_s: float = 0.0,
        incident: Incident | None = None,
    ) -> None:
        request.queue.remove(request)
        if request.caller:
            request.caller.give_back(attempts or request.claim.attempts, delay_s, bool(incident))
            return
        self.pending.returned.append(ledger.Returned(request.claim, attempts, delay_s, incident))

    async def commit(self, services: Services, lease: Lease) -> None:
        if not self.committing:
            self.committing, self.pending = self.pending, Commit()
        if not (changes := self.committing):
            return
        await asyncio.to_thread(_save, services, lease, changes)
        self.committing, self.committed_at = Commit(), self.clock.now()
        for back in changes.returned:
            if back.delay and (queue := self.backlog.queues.get(back.claim.batch_id)):
                queue.retries_due_at.append(self.committed_at + back.delay + _CLOCK_SKEW_SECONDS)


def _save(services: Services, lease: Lease, changes: Commit) -> None:
    ledger.commit(services, lease, validate_all(services, changes.finished), changes.returned)
