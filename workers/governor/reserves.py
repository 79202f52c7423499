"""Room that is kept free for chat: sequence slots, KV cache and a LoRA slot.

vLLM never displaces a running request for a waiting one, whatever their priorities.
"""

from math import ceil, inf

from app.backends.pacing import Reason
from app.contract.policy import Policy
from workers.governor.running import Request, Running
from workers.governor.signals import EngineSample
from workers.governor.tuning import TUNING
from workers.governor.window import Window
from workers.governor.work import Work

# One reading with a queue may have caught a request on its way in.
_FULL_READINGS = 2


class Reserves:
    def __init__(self, slots: int | None) -> None:
        self.learned_slots = slots
        self._sample = EngineSample(running=0, waiting=0)
        self._full_readings = 0
        self._most_running = 0
        self._learned_at: float | None = None
        self._unread_tokens = 0
        """Prompts of ours that have entered the KV cache since the last reading."""

    def prefilled(self, request: Request) -> None:
        if request.decodes:
            self._unread_tokens += request.context_tokens - request.work.shared_tokens

    def observe(self, now: float, window: Window, chat_gone: bool) -> None:
        """Nothing publishes the number of slots. It shows when requests wait for no other cause."""
        before, self._sample = window.before, window.after
        sample = window.after
        self._unread_tokens = 0
        self._most_running = max(self._most_running, sample.running)
        if self._learned_at is None:
            self._learned_at = now
        if self.learned_slots is not None:
            self.learned_slots = max(self.learned_slots, sample.running)
            if chat_gone and now - self._learned_at > TUNING.relearn_slots_s:
                self.learned_slots, self._most_running = None, 0
        if not window.steps:
            return
        stuck = (
            min(before.waiting - before.deferred, sample.waiting - sample.deferred) > 0
            and sample.kv_usage < TUNING.kv_pause
            and not self._short_of_adapter_slots
            and _had_tokens_to_spare(window)
        )
        self._full_readings = self._full_readings + 1 if stuck else 0
        if self._full_readings >= _FULL_READINGS:
            self.learned_slots, self._learned_at = self._most_running, now

    def batch_slots(self, policy: Policy, chat: int) -> float:
        declared = policy.max_sequences and policy.max_sequences * self._sample.ranks
        slots = min(declared or inf, self.learned_slots or inf)
        if slots == inf:
            return inf
        # Chat that is here brings more chat.
        room = slots - chat - ceil(TUNING.slot_reserve * slots + chat / 2)
        return max(room, 0 if chat else 1)

    def blocks(self, work: Work, running: Running) -> Reason | None:
        sample = self._sample
        if sample.waiting > sample.deferred:
            return Reason.ENGINE_FULL
        if sample.cache_tokens and (running.sequences or sample.running):
            coming = running.prefill_context_tokens + self._unread_tokens
            coming += work.length - work.shared_tokens
            if sample.kv_usage + coming / sample.cache_tokens > TUNING.kv_admit:
                return Reason.KV_RESERVE
        if work.adapter and sample.max_adapters:
            ours = {request.work.adapter for request in running if request.work.adapter}
            loaded = sample.adapters | ours if sample.running else ours
            # With a single slot there is none to spare; we then leave it when chat waits for it.
            full = len(loaded) >= max(1, sample.max_adapters - 1)
            if (full and work.adapter not in loaded) or self._short_of_adapter_slots:
                return Reason.ADAPTER_RESERVE
        return None

    def chat_keeps_out(self, adapter: str, running: Running) -> bool:
        """Whether the adapter would get no slot even if all of our own requests ended."""
        sample = self._sample
        if not (sample.max_adapters and sample.running) or adapter in sample.adapters:
            return False
        theirs = sample.adapters - {request.work.adapter for request in running}
        return len(theirs) >= max(1, sample.max_adapters - 1)

    @property
    def kv_excess(self) -> float:
        """The tokens that we have to give back."""
        sample, usage = self._sample, self._sample.kv_usage
        return (usage - TUNING.kv_admit) * sample.cache_tokens if usage > TUNING.kv_pause else 0.0

    def adapter_wanted(self, running: Running) -> str | None:
        """An adapter of ours that has to go, because chat waits for its slot."""
        if not self._short_of_adapter_slots:
            return None
        ours = {request.work.adapter for request in running if request.work.adapter}
        return min(ours, default=None) if self._sample.adapters - ours else None

    @property
    def _short_of_adapter_slots(self) -> bool:
        sample = self._sample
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
