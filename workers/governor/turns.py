"""Between chats, prefill and decode take turns.

A chat that arrives while we decode waits for the steps already scheduled, and then shares its own.
One that arrives during a lone slice waits only for the rest of that slice. So prompts go into the
prefix cache while nothing of ours generates, and are then decoded together with no prefill between.
"""

from enum import Enum, auto
from math import inf

from app.backends.pacing import Reason
from app.contract.policy import Policy
from workers.governor.admission import Admission
from workers.governor.allowance import Allowance
from workers.governor.flights import Flight
from workers.governor.observer import Observer
from workers.governor.work import Work

BACKLOG = 8  # uncached prompts, at least, that make a turn worth the pauses that it takes
STOCK = 0.5  # of the KV cache: more prompts ahead might be evicted before they are decoded
SUPPLY = 0.3  # seconds for which we wait for more work, since paused work takes time to be ready
SAVED, OWED = 1.0, 5.0  # seconds' worth of the allowed delay that may be put by, and run up
LATE = 1.25  # times its predicted step, after which a lone slice is taken to be stuck


class Turn(Enum):
    NONE = auto()
    """Prefill and decode share steps."""
    PREFILL = auto()
    DECODE = auto()


class Turns:
    def __init__(self, seen: Observer, admission: Admission) -> None:
        self._seen, self._admission = seen, admission
        self.turn = Turn.NONE
        self._credit = 0.0
        """The delay allowed to an arrival less the delay that it would meet, summed over time."""
        self._overdrawn = False
        self._counted_at = self._supplied_at = 0.0
        self._withdrawn_at = self._held_until = -inf

    def waited(self, now: float, allowance: Allowance) -> None:
        elapsed, self._counted_at = now - self._counted_at, now
        if allowance.turn is None:
            # A turn outlasts the chats that interrupt it, but not a time of plenty.
            if allowance.free or allowance.reason is Reason.PACING:
                self.turn = Turn.NONE
        elif self.turn is not Turn.NONE:
            allowed = allowance.turn.delay
            credit = self._credit + (allowed - self._delay(allowance)) * elapsed
            self._credit = min(credit, SAVED * allowed)
            self._overdrawn = credit < -OWED * allowed

    def holding(self, now: float) -> bool:
        """Nothing is to be sent: a slice is under way, or the engine rests to pay back delay."""
        flights = self._seen.flights
        if self.turn is not Turn.PREFILL or flights.resident_sequences:
            return False
        return bool(flights.by_work) or self._credit < 0 or now < self._held_until

    def advance(self, now: float, ready: list[Work], short: bool, policy: Policy) -> Work | None:
        """Move on to the turn that is due, and return the next prompt to cache.

        `short`: more work was asked for than is `ready`.
        """
        flights, admission = self._seen.flights, self._admission
        if flights.unresumable_sequences or admission.evicts_chat:
            self.turn = Turn.NONE
            return None
        decoding = self.turn is Turn.DECODE
        if decoding and not self._overdrawn and ready and not admission.uncached(ready[0]):
            return None
        stock = self._stock(ready, policy)
        backlog = [work for work in stock if admission.uncached(work)]
        if self.turn is not Turn.PREFILL:
            worth = len(backlog) >= max(BACKLOG, flights.resident_sequences)
            self.turn = Turn.PREFILL if worth or (decoding and self._overdrawn) else Turn.NONE
        more_to_come = short and len(stock) == len(ready) and now - self._supplied_at < SUPPLY
        if backlog or flights.by_work:
            self._supplied_at = now
        elif self.turn is Turn.PREFILL and not more_to_come:
            self.turn = Turn.DECODE
        return next(iter(backlog), None)

    def overdue(self, now: float) -> Flight | None:
        """A lone slice to withdraw, since it probably waits behind the prefill of a chat.

        No reading shows that chat yet, and the slice would lengthen its next step.
        """
        seen, queue, costs = self._seen, self._seen.queue, self._seen.costs
        flight = next(iter(seen.flights), None)
        if self.turn is not Turn.PREFILL or flight is None or flight.upto is None:
            return None
        # The engine may just have slowed, so the next slice is left to finish and show that.
        if not flight.sent_idle or self._withdrawn_at > queue.last_wait_at:
            return None
        step = costs.fixed + costs.prompt(flight.prefill_tokens)
        due = max(queue.transit, queue.last_wait) + LATE * step
        first_token = costs.first_token(seen.chat.prompt_sizes[0])
        if not due < now - flight.sent_at < first_token:
            return None
        self._withdrawn_at, self._held_until = now, flight.sent_at + LATE * first_token
        return flight

    def _stock(self, ready: list[Work], policy: Policy) -> list[Work]:
        """The first of `ready`, as far as they can wait in the cache beside what we would pause."""
        room = STOCK * self._seen.reserves.kv_tokens - self._seen.flights.context_tokens
        for count, work in enumerate(ready):
            room -= work.prompt_tokens + work.generated
            if room < 0 or not work.resumable or not self._admission.may_slice(work, policy):
                return ready[:count]
        return ready

    def _delay(self, allowance: Allowance) -> float:
        """What our work would add to the TTFT of a chat that arrived now."""
        seen, costs, flights = self._seen, self._seen.costs, self._seen.flights
        if flights.resident_sequences:
            ours = self._admission.resident_cost
            shared = min(ours, allowance.beside_chat) if seen.chat.all_announced else ours
            return seen.queue.steps_ahead * (costs.fixed + ours) + shared
        if not flights.by_work:
            return 0.0
        step = costs.fixed + costs.prompt(flights.prefill_tokens)
        return step / 2 * step / (step + seen.queue.transit)
