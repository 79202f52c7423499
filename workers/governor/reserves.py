"""Room that is kept free for chat: sequence slots, KV cache and a LoRA slot.

vLLM never displaces a running request for a waiting one, whatever their priorities.
"""

from math import ceil, inf

from app.backends.pacing import Reason
from app.contract.policy import Policy
from workers.governor.flights import Flight, Flights
from workers.governor.signals import EngineSample
from workers.governor.window import Window
from workers.governor.work import Work

SLOT_RESERVE = 0.08
KV_ADMIT, KV_PAUSE = 0.82, 0.9  # usage; open requests grow into the gap between the two
FULL_READINGS = 2
RETRY_SLOTS_AFTER = 300.0  # seconds; the engine may have been restarted with more


class Reserves:
    def __init__(self, slots: int | None) -> None:
        self.learned_slots = slots
        self.sample = EngineSample(running=0, waiting=0)
        self._full_readings = 0
        self._most_running = 0
        self._learned_at: float | None = None
        self._unread_tokens = 0
        """Prompts of ours that have entered the KV cache since the last reading."""

    def prefilled(self, flight: Flight) -> None:
        if flight.resident:
            self._unread_tokens += flight.context_tokens - flight.work.shared_tokens

    def observe(self, now: float, window: Window, chat_gone: bool) -> None:
        """Nothing publishes the number of slots. It shows when requests wait for no other cause."""
        before, self.sample = window.before, window.after
        sample = window.after
        self._unread_tokens = 0
        self._most_running = max(self._most_running, sample.running)
        if self._learned_at is None:
            self._learned_at = now
        if self.learned_slots is not None:
            self.learned_slots = max(self.learned_slots, sample.running)
            if chat_gone and now - self._learned_at > RETRY_SLOTS_AFTER:
                self.learned_slots, self._most_running = None, 0
        if not window.steps:
            return
        stuck = (
            min(before.waiting - before.deferred, sample.waiting - sample.deferred) > 0
            and sample.kv_usage < KV_PAUSE
            and not self._short_of_adapter_slots
            and _had_tokens_to_spare(window)
        )
        self._full_readings = self._full_readings + 1 if stuck else 0
        if self._full_readings >= FULL_READINGS:
            self.learned_slots, self._learned_at = self._most_running, now

    def slots_for_us(self, policy: Policy, chat: int) -> float:
        declared = policy.max_sequences and policy.max_sequences * self.sample.ranks
        slots = min(declared or inf, self.learned_slots or inf)
        if slots == inf:
            return inf
        # Chat that is here brings more chat.
        room = slots - chat - ceil(SLOT_RESERVE * slots + chat / 2)
        return max(room, 0 if chat else 1)

    def blocks(self, work: Work, flights: Flights) -> Reason | None:
        sample = self.sample
        if sample.waiting > sample.deferred:
            return Reason.ENGINE_FULL
        if self.kv_tokens and (flights.sequences or sample.running):
            coming = flights.prefill_context_tokens + self._unread_tokens
            coming += work.prompt_tokens + work.generated - work.shared_tokens
            if sample.kv_usage + coming / self.kv_tokens > KV_ADMIT:
                return Reason.KV_RESERVE
        if work.adapter and sample.max_adapters:
            ours = {flight.work.adapter for flight in flights if flight.work.adapter}
            loaded = sample.adapters | ours if sample.running else ours
            # With a single slot there is none to spare; we then leave it when chat waits for it.
            full = len(loaded) >= max(1, sample.max_adapters - 1)
            if (full and work.adapter not in loaded) or self._short_of_adapter_slots:
                return Reason.ADAPTER_RESERVE
        return None

    def chat_keeps_out(self, adapter: str, flights: Flights) -> bool:
        """Whether the adapter would get no slot even if all of our own requests ended."""
        sample = self.sample
        if not (sample.max_adapters and sample.running) or adapter in sample.adapters:
            return False
        theirs = sample.adapters - {flight.work.adapter for flight in flights}
        return len(theirs) >= max(1, sample.max_adapters - 1)

    @property
    def kv_tokens(self) -> int:
        """Zero where the cache holds nothing, as on a server for embeddings."""
        sample = self.sample
        tokens = sample.kv_tokens or 0
        return tokens * sample.ranks if tokens > (sample.block_size or 0) else 0

    @property
    def kv_excess(self) -> float:
        """Tokens to give back."""
        usage = self.sample.kv_usage
        return (usage - KV_ADMIT) * self.kv_tokens if usage > KV_PAUSE else 0.0

    def adapter_wanted(self, flights: Flights) -> str | None:
        """An adapter of ours that has to go, because chat waits for its slot."""
        if not self._short_of_adapter_slots:
            return None
        ours = {flight.work.adapter for flight in flights if flight.work.adapter}
        return min(ours, default=None) if self.sample.adapters - ours else None

    @property
    def _short_of_adapter_slots(self) -> bool:
        sample = self.sample
        return sample.waiting > 0 and len(sample.adapters) > (sample.max_adapters or inf)


def _had_tokens_to_spare(window: Window) -> bool:
    """The budget of tokens for a step is not what kept requests waiting."""
    sample = window.after
    steps = window.steps / sample.ranks
    if not window.prefilled:
        return window.gaps + 0.5 > steps * sample.running > 0
    # Where short answers free a slot every few steps, no window is without prefill. But a budget
    # that runs out does so in the middle of a prompt.
    return sample.prefix_caching and not window.splits_a_prefill and window.first_tokens < steps
