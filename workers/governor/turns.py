"""Between chats, prefill and decode take turns.

A chat that arrives while we decode waits for the steps already scheduled, and then shares its own.
One that arrives during a lone slice waits only for the rest of that slice. So prompts go into the
prefix cache while nothing of ours generates, and are then decoded together with no prefill between.
"""

from enum import Enum, auto

from app.backends.pacing import Reason
from app.contract.policy import Policy
from workers.governor.admission import Admission
from workers.governor.budget import Budget
from workers.governor.observer import Observer
from workers.governor.tuning import TUNING
from workers.governor.work import Work


class Turn(Enum):
    NONE = auto()
    """Prefill and decode share steps."""
    PREFILL = auto()
    DECODE = auto()


class Turns:
    def __init__(self, observer: Observer, admission: Admission) -> None:
        self._observer, self._admission = observer, admission
        self.turn = Turn.NONE
        self._credit = 0.0
        """The delay allowed to an arrival less the delay that it would meet, summed over time."""
        self._overdrawn = False
        self._counted_at = self._supplied_at = 0.0

    def waited(self, now: float, budget: Budget) -> None:
        elapsed, self._counted_at = now - self._counted_at, now
        if budget.turn is None:
            # A turn outlasts the chats that interrupt it, and ends when the budget has grown.
            if budget.chat_gone or budget.reason is Reason.PACING:
                self.turn = Turn.NONE
        elif self.turn is not Turn.NONE:
            allowed = budget.turn.delay_s
            credit = self._credit + (allowed - self._delay_s(budget)) * elapsed
            self._credit = min(credit, TUNING.turn_credit_s * allowed)
            self._overdrawn = credit < -TUNING.turn_debt_s * allowed

    @property
    def must_wait(self) -> bool:
        """Whether a slice is under way, or the engine has to rest to pay back delay."""
        running = self._observer.running
        if self.turn is not Turn.PREFILL or running.decode_sequences:
            return False
        return bool(running) or self._credit < 0

    def advance(self, now: float, ready: list[Work], short: bool, policy: Policy) -> Work | None:
        """Move on to the turn that is due, and return the next prompt to cache.

        `short` says that more work was asked for than is `ready`.
        """
        observer, running, cache = self._observer, self._observer.running, self._observer.cache
        if running.unresumable_sequences or observer.chat.depends_on_cache(observer.costs):
            self.turn = Turn.NONE
            return None
        decoding = self.turn is Turn.DECODE
        if decoding and not self._overdrawn and ready and not cache.missing(ready[0]):
            return None
        cacheable = self._cacheable(ready, policy)
        uncached = [work for work in cacheable if cache.missing(work)]
        if self.turn is not Turn.PREFILL:
            worth = len(uncached) >= max(TUNING.turn_least_prompts, running.decode_sequences)
            self.turn = Turn.PREFILL if worth or (decoding and self._overdrawn) else Turn.NONE
        has_room = short and len(cacheable) == len(ready)
        more_to_come = has_room and now - self._supplied_at < TUNING.turn_supply_s
        if uncached or running:
            self._supplied_at = now
        elif self.turn is Turn.PREFILL and not more_to_come:
            self.turn = Turn.DECODE
        return next(iter(uncached), None)

    def _cacheable(self, ready: list[Work], policy: Policy) -> list[Work]:
        """The first of `ready`, as far as they can wait in the cache beside what we would pause."""
        observer = self._observer
        room = TUNING.turn_kv_share * observer.sample.cache_tokens - observer.running.context_tokens
        for count, work in enumerate(ready):
            room -= work.length
            if room < 0 or not work.resumable or not self._admission.may_slice(work, policy):
                return ready[:count]
        return ready

    def _delay_s(self, budget: Budget) -> float:
        """What our work would add to the TTFT of a chat that arrived now."""
        observer, costs, running = self._observer, self._observer.costs, self._observer.running
        if running.decode_sequences:
            ours = observer.decode_s
            shared = min(ours, budget.beside_chat_s) if observer.chat.all_announced else ours
            return observer.queue_delay.steps_ahead * (costs.fixed + ours) + shared
        if not running:
            return 0.0
        # A chat waits for half of the slice, unless it comes while the slice is in transit.
        step = costs.fixed + costs.prompt(running.prefill_tokens)
        return step / 2 * step / (step + observer.queue_delay.transit_s)
