"""Spends the budget. Open requests take their share of each step, and the rest buys prefill.

The more requests are open, the less is left to start new ones. So unless a reserve or the contract
caps it, their number settles where they start as fast as they end.
"""

from math import inf
from typing import NamedTuple

from app.backends.pacing import Reason
from app.contract.policy import Policy
from workers.governor.budget import Budget
from workers.governor.observer import Observer
from workers.governor.tuning import TUNING
from workers.governor.window import Window
from workers.governor.work import Work


class Prefill(NamedTuple):
    """What a request may be sent with."""

    tokens: int
    """How many the engine will have to compute."""
    upto: int | None = None
    """Where in the prompt to stop, if this is only a slice."""


class Admission:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._credit_s = 0.0
        """The prefill that may be sent. Sending takes it below zero."""
        self._counted_at: float | None = None

    def stepped(self, window: Window, budget: Budget) -> None:
        """Credit comes by the step, since a long one may be the prefill of a chat not yet seen."""
        if self._observer.sample.running and not budget.chat_gone:
            self._earn(window.steps / window.after.ranks, budget)

    def waited(self, now: float, budget: Budget) -> None:
        """An idle engine takes no steps, so credit then comes with time."""
        elapsed = now - (now if self._counted_at is None else self._counted_at)
        self._counted_at = now
        if budget.chat_gone:
            self._credit_s = 0.0
        elif not self._observer.sample.running:
            self._earn(elapsed / (self._observer.costs.fixed + budget.step_s), budget)

    def is_closed(self, budget: Budget) -> bool:
        """Whether no request at all could be sent now."""
        observer, tokens = self._observer, self._observer.running.prefill_tokens
        if observer.detector.unsure and not observer.chat_sequences:
            return True
        ahead_s = observer.costs.prefill * tokens / observer.sample.ranks
        if budget.chat_gone:
            # On a very quick engine, most of what is ahead is on its way there or back.
            in_transit = observer.recent_prefill_tokens(self._counted_at or 0.0)
            return ahead_s >= budget.prefill_s and tokens >= in_transit
        if observer.chat.unanswered:
            return True
        return self._credit_s < 0 or ahead_s >= 2 * budget.prefill_s

    def admit(self, work: Work, policy: Policy, budget: Budget) -> Prefill | Reason:
        """Charge for the next part of this request, or say why it has to wait."""
        observer, running = self._observer, self._observer.running
        if self.is_closed(budget):
            return Reason.GROWING if budget.chat_gone else budget.reason
        if reason := observer.reserves.blocks(work, running):
            return reason
        slots = observer.reserves.batch_slots(policy, observer.chat_sequences)
        if (running.sequences or not slots) and running.sequences + work.sequences > slots:
            return Reason.ENGINE_FULL
        if not self._fits(work, budget):
            return budget.reason
        prefill = self._next_prefill(work, policy, budget)
        if not budget.chat_gone:
            self._credit_s -= self._price_s(prefill.tokens, budget)
        return prefill

    def admit_slice(self, work: Work, policy: Policy, slice_s: float) -> Prefill | Reason:
        """The same for a slice that has its step to itself. `Turns` keeps account of those."""
        observer = self._observer
        if observer.detector.unsure:
            return Reason.PACING
        if reason := observer.reserves.blocks(work, observer.running):
            return reason
        tokens = min(self._slice_tokens(slice_s, policy), observer.cache.missing(work))
        return Prefill(tokens, observer.cache.tokens(work) + tokens)

    def may_slice(self, work: Work, policy: Policy) -> bool:
        long = work.prompt_tokens > (policy.long_prompt_tokens or 0)
        return work.sliceable and long and self._observer.sample.prefix_caching

    def _earn(self, steps: float, budget: Budget) -> None:
        spare = budget.step_s - self._observer.decode_s
        floor = min(self._credit_s, -TUNING.longest_debt_steps * budget.beside_chat_s)
        # Unspent credit would come out as a burst, so little of it is kept.
        most = max(0.0, min(budget.prefill_s / 2, 2 * spare))
        self._credit_s = max(floor, min(self._credit_s + steps * spare, most))

    def _fits(self, work: Work, budget: Budget) -> bool:
        """Whether the budget has room for this request's decoding."""
        observer, running = self._observer, self._observer.running
        if budget.step_s <= 0:
            return False
        # One that costs too much ever to fit beside chat runs alone, and its debt makes that rare.
        if not work.decodes or not running.decode_sequences:
            return True
        sequences, context = running.decode_sequences, running.context_tokens + work.length
        total_s = observer.costs.decoding(sequences + work.sequences, context)
        total_s /= observer.sample.ranks
        if not work.resumable and running.unresumable_sequences:
            # What cannot be paused has to fit beside the chat that is likely to come.
            resumable_s = observer.decode_s * (1 - running.unresumable_sequences / sequences)
            at_risk_s = budget.at_risk_s if work.restarts < TUNING.most_restarts else 0.0
            if total_s - resumable_s > budget.beside_chat_s + at_risk_s:
                return False
        return budget.chat_gone or total_s <= budget.step_s

    def _next_prefill(self, work: Work, policy: Policy, budget: Budget) -> Prefill:
        observer = self._observer
        cached = observer.cache.tokens(work)
        # An arrival waits for a whole step, so without chat our decoding counts against the slice.
        spare_s = budget.prefill_s - (0.0 if observer.detector.sequences else observer.decode_s)
        size = self._slice_tokens(spare_s, policy)
        if not self.may_slice(work, policy) or work.length - cached <= size:
            return Prefill(work.length - cached)
        return Prefill(size, cached + size)

    def _slice_tokens(self, seconds: float, policy: Policy) -> int:
        size = int(min(seconds / self._observer.costs.prefill, policy.slice_tokens or inf))
        cache = self._observer.cache
        return max(cache.block_tokens, cache.whole_blocks(size))

    def _price_s(self, tokens: int, budget: Budget) -> float:
        """Prefill is charged its time, and more where it harms chat in other ways."""
        observer, costs = self._observer, self._observer.costs
        price = costs.prompt(tokens, observer.running.decode_sequences) / observer.sample.ranks
        our_share = budget.step_s / (costs.fixed + budget.step_s)
        if tokens > observer.cache.block_tokens and price > 2 * budget.prefill_s:
            # A stall too long for the bound has to be so rare that few chats ever meet one.
            rarity = min(price / (2 * budget.prefill_s), our_share / TUNING.long_stall_share)
            price *= max(1.0, rarity)
        if observer.chat.depends_on_cache(costs):
            evicted = tokens / max(1, observer.sample.cache_tokens)
            price = max(price, our_share * TUNING.cache_turnover_s * evicted)
        return price
