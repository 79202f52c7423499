"""Spends the allowance. Open requests take their share of each step, and the rest buys prefill.

No number of requests is set anywhere. The more are open, the less is left to start new ones, so
the number settles where requests start as fast as they end.
"""

from math import inf

from app.backends.pacing import Reason
from app.contract.policy import Policy
from workers.governor.allowance import RARE, Allowance
from workers.governor.observer import Observer
from workers.governor.pausing import RESTARTS
from workers.governor.window import Window
from workers.governor.work import Work

DEBT = 1000  # steps' worth of allowance that an overshoot is held against us at most
DEEP_DEBT = 30  # the same, from which open requests are paused to pay it back
OVERDRAFT = 8  # the same, for which one request may stay that is dearer than the allowance
CACHE_TURNOVER = 240.0  # seconds in which we may fill the cache once, while chat depends on it


class Admission:
    def __init__(self, seen: Observer) -> None:
        self._seen = seen
        self._credit = 0.0
        """Seconds of prefill that may be sent. Sending takes it below zero."""
        self._counted_at: float | None = None

    @property
    def resident_cost(self) -> float:
        """What our open requests add to each step."""
        flights, seen = self._seen.flights, self._seen
        cost = seen.costs.resident(flights.resident_sequences, flights.context_tokens)
        return cost / seen.reserves.sample.ranks

    def stepped(self, window: Window, allowance: Allowance) -> None:
        """Credit comes by the step: a long one may be the prefill of a chat not yet seen."""
        if self._by_steps and not allowance.free:
            self._earn(window.steps / window.after.ranks, allowance)

    def waited(self, now: float, allowance: Allowance) -> None:
        elapsed = now - (now if self._counted_at is None else self._counted_at)
        self._counted_at = now
        if allowance.free:
            self._credit = 0.0
        elif not self._by_steps:
            self._earn(elapsed / (self._seen.costs.fixed + allowance.per_step), allowance)

    def closed(self, allowance: Allowance) -> bool:
        """No request at all could be sent now."""
        seen = self._seen
        if seen.census.unsure and not seen.chat_sequences:
            return True
        ahead = seen.costs.prefill * seen.flights.prefill_tokens
        ahead /= seen.reserves.sample.ranks
        if allowance.free:
            # On a very quick engine, most of what is ahead is on its way there or back.
            quick = seen.flights.prefill_tokens < seen.pace(self._counted_at or 0.0)
            return ahead >= allowance.stall and not quick
        return self._credit < 0 or ahead >= 2 * allowance.stall or bool(seen.chat.unanswered)

    def surprised(self, allowance: Allowance) -> None:
        """A chat has sat through some steps that were sized for an engine without any."""
        self._credit = min(self._credit, 0.0) - 2 * (allowance.per_step - allowance.beside_chat)

    def in_debt(self, allowance: Allowance) -> bool:
        """By more than prefill explains."""
        return self._credit < -DEEP_DEBT * allowance.per_step

    def overdrawn(self, allowance: Allowance) -> bool:
        return allowance.per_step <= 0 or self._credit < -OVERDRAFT * allowance.per_step

    def cached(self, work: Work, tokens: int) -> None:
        """The engine has computed so much of `work`, and keeps it until the room is needed."""
        reserves = self._seen.reserves
        if reserves.sample.prefix_caching:
            work.cached = tokens - tokens % self._block
            spare = reserves.kv_tokens * (1 - reserves.sample.kv_usage)
            work.cached_until = self._seen.stored_tokens + spare

    def consider(
        self, work: Work, policy: Policy, allowance: Allowance
    ) -> Reason | tuple[int, int | None]:
        """Why not, or else the tokens to prefill, and where to stop if that is a slice."""
        seen, flights = self._seen, self._seen.flights
        if self.closed(allowance):
            return Reason.GROWING if allowance.free else allowance.reason
        if reason := seen.reserves.blocks(work, flights):
            return reason
        slots = seen.reserves.slots_for_us(policy, seen.chat_sequences)
        if (flights.sequences or not slots) and flights.sequences + work.sequences > slots:
            return Reason.ENGINE_FULL
        if not self._has_room(work, allowance):
            return allowance.reason

        tokens, upto = self._next_prefill(work, policy, allowance)
        cost = seen.costs.prompt(tokens, flights.resident_sequences) / seen.reserves.sample.ranks
        if not allowance.free:
            self._credit -= self._price(cost, tokens, allowance)
        return tokens, upto

    def may_slice(self, work: Work, policy: Policy) -> bool:
        long = work.prompt_tokens > (policy.long_prompt_tokens or 0)
        return work.sliceable and long and self._seen.reserves.sample.prefix_caching

    def uncached(self, work: Work) -> int:
        """The tokens that slices could still put in the cache. The last one is always computed."""
        last = work.prompt_tokens + work.generated - 1
        return max(0, last - last % self._block - self._in_cache(work))

    def lone_slice(self, work: Work, policy: Policy, stall: float) -> Reason | tuple[int, int]:
        """As `consider`, for a slice that has its step to itself."""
        seen = self._seen
        if seen.census.unsure:
            return Reason.PACING
        if reason := seen.reserves.blocks(work, seen.flights):
            return reason
        tokens = min(self._slice_tokens(stall, policy), self.uncached(work))
        return tokens, self._in_cache(work) + tokens

    @property
    def evicts_chat(self) -> bool:
        """Chat lives on long cached prefixes, and each token that we store evicts one of them."""
        chat, costs = self._seen.chat, self._seen.costs
        reused, computed = chat.reused.value or 0.0, chat.prompt_sizes[0]
        return reused > 4 * computed and reused * costs.prefill > 8 * costs.fixed

    @property
    def _by_steps(self) -> bool:
        return self._seen.reserves.sample.running > 0

    @property
    def _block(self) -> int:
        return self._seen.reserves.sample.block_size or 16

    def _earn(self, steps: float, allowance: Allowance) -> None:
        spare = allowance.per_step - self.resident_cost
        floor = min(self._credit, -DEBT * allowance.beside_chat)
        # Unspent credit would come out as a burst, so little of it is kept.
        most = max(0.0, min(allowance.stall / 2, 2 * spare))
        self._credit = max(floor, min(self._credit + steps * spare, most))

    def _has_room(self, work: Work, allowance: Allowance) -> bool:
        seen, flights, costs = self._seen, self._seen.flights, self._seen.costs
        if allowance.per_step <= 0:
            return False
        # One that is too dear ever to fit beside chat runs alone, and its debt makes that rare.
        if work.max_tokens in (0, 1) or not flights.resident_sequences:
            return True
        sequences = flights.resident_sequences + work.sequences
        context = flights.context_tokens + work.prompt_tokens + work.generated
        own = costs.resident(sequences, context) / seen.reserves.sample.ranks - self.resident_cost
        if not work.resumable:
            # What cannot be paused has to fit beside the chat that is likely to come.
            share = flights.unresumable_sequences / max(1, flights.resident_sequences)
            room = allowance.beside_chat + (allowance.at_risk if work.restarts < RESTARTS else 0.0)
            if share and self.resident_cost * share + own > room:
                return False
        return allowance.free or self.resident_cost + own <= allowance.per_step

    def _next_prefill(
        self, work: Work, policy: Policy, allowance: Allowance
    ) -> tuple[int, int | None]:
        length, have = work.prompt_tokens + work.generated, self._in_cache(work)
        spare = allowance.stall - self.resident_cost * (not self._seen.census.chat)
        size = self._slice_tokens(spare, policy)
        if not self.may_slice(work, policy) or length - have <= size:
            return length - have, None
        return size, have + size

    def _slice_tokens(self, seconds: float, policy: Policy) -> int:
        size = int(min(seconds / self._seen.costs.prefill, policy.slice_tokens or inf))
        return max(self._block, size - size % self._block)

    def _in_cache(self, work: Work) -> int:
        if not self._seen.reserves.sample.prefix_caching:
            return 0
        if self._seen.stored_tokens > work.cached_until:
            work.cached = 0
        shared = work.shared_tokens - work.shared_tokens % self._block
        return min(max(work.cached, shared), work.prompt_tokens + work.generated - 1)

    def _price(self, cost: float, tokens: int, allowance: Allowance) -> float:
        """Prefill is charged its time, and more where it harms chat in other ways."""
        seen, costs = self._seen, self._seen.costs
        duty = allowance.per_step / (costs.fixed + allowance.per_step)
        price = cost
        if tokens > self._block and cost > 2 * allowance.stall:
            # A stall too long for the bound has to be so rare that few chats ever meet one.
            price *= max(1.0, min(cost / (2 * allowance.stall), duty / (2 * RARE)))
        if self.evicts_chat:
            price = max(price, duty * CACHE_TURNOVER * tokens / max(1, seen.reserves.kv_tokens))
        return price
