"""Room that is kept free for chat: sequence slots, KV cache and a LoRA slot.

vLLM never displaces a running request for a waiting one, whatever their priorities.
"""

from collections.abc import Collection
from math import ceil, inf

from app.backends.pacing import Reason
from app.contract.policy import Policy
from workers.governor.signals import EngineSample, Load
from workers.governor.work import Work

# This share of the slots stays free, which is enough for the chats that come before we close.
_SLOT_RESERVE = 0.08
# Nothing starts above the first share of the KV cache. Open requests may grow up to the second.
KV_ADMIT, _KV_CLOSE = 0.82, 0.9
# One reading with a queue may have caught a request on its way in.
_FULL_READINGS = 2
# The number of slots is found again this often, since the engine may have restarted with more.
_RELEARN_S = 300.0
_NOTHING = EngineSample(running=0, waiting=0)


class Reserves:
    def __init__(self, slots: int | None) -> None:
        self.learned_slots = slots
        self._sample, self._replicas = _NOTHING, 1
        self._full_readings = self._most_running = 0
        self._learned_at = inf
        self._uncounted: dict[Work, None] = {}
        """Our requests that the last reading of the KV cache may lack."""
        self._kv_excess = 0.0

    @property
    def cache_tokens(self) -> int:
        return self._sample.cache_tokens

    def started(self, work: Work) -> None:
        self._uncounted[work] = None

    def ended(self, work: Work) -> None:
        self._uncounted.pop(work, None)

    def read(self, now: float, sample: EngineSample | None, load: Load, chat_gone: bool) -> None:
        """Nothing publishes the number of slots. It shows when requests wait for no other cause."""
        before, self._sample, self._replicas = self._sample, sample or _NOTHING, load.replicas
        running = load.requests - load.waiting
        self._most_running = max(self._most_running, running)
        self._learned_at = min(self._learned_at, now)
        if self.learned_slots is not None:
            self.learned_slots = max(self.learned_slots, running)
            if chat_gone and now - self._learned_at > _RELEARN_S:
                self.learned_slots, self._most_running = None, 0
        if load.slots:
            self.learned_slots, self._learned_at = load.slots, now
        if not (sample and sample.follows(before) and sample.has_stepped_since(before)):
            return
        for work in list(self._uncounted)[: int(sample.first_tokens - before.first_tokens)]:
            del self._uncounted[work]
        if sample.kv_usage > _KV_CLOSE and sample.kv_usage >= before.kv_usage:
            self._kv_excess = 1 - KV_ADMIT / sample.kv_usage
        stuck = (
            min(before.queued, sample.queued) > 0
            and sample.kv_usage < _KV_CLOSE
            and not self._short_of_adapter_slots
            and _had_tokens_to_spare(before, sample)
        )
        self._full_readings = self._full_readings + 1 if stuck else 0
        if self._full_readings >= _FULL_READINGS:
            self.learned_slots, self._learned_at = self._most_running, now

    def batch_slots(self, policy: Policy, chats: int) -> float:
        engines = max(self._sample.ranks, self._replicas)
        slots = min((policy.max_sequences or inf) * engines, self.learned_slots or inf)
        if slots == inf:
            return inf
        # Chat that is here brings more chat.
        return max(slots - chats - ceil(_SLOT_RESERVE * slots + chats / 2), 0 if chats else 1)

    def blocks(self, work: Work, ours: Collection[Work]) -> Reason | None:
        sample = self._sample
        if sample.queued:
            return Reason.ENGINE_FULL
        if sample.cache_tokens and (ours or sample.running):
            coming = sum(w.prompt_tokens - w.shared_tokens for w in (*self._uncounted, work))
            if sample.kv_usage + coming / sample.cache_tokens > KV_ADMIT:
                return Reason.KV_RESERVE
        if work.adapter and sample.max_adapters:
            loaded = _adapters(ours) | (sample.adapters if sample.running else set())
            # With a single slot there is none to spare; we then leave it when chat waits for it.
            full = len(loaded) >= max(1, sample.max_adapters - 1)
            if (full and work.adapter not in loaded) or self._short_of_adapter_slots:
                return Reason.ADAPTER_RESERVE
        return None

    def chat_keeps_out(self, adapter: str, ours: Collection[Work]) -> bool:
        """Whether the adapter would get no slot even if all of our own requests ended."""
        sample = self._sample
        if not (sample.max_adapters and sample.running) or adapter in sample.adapters:
            return False
        return len(sample.adapters - _adapters(ours)) >= max(1, sample.max_adapters - 1)

    def take_kv_excess(self) -> float:
        """The share of our requests that has to go. It is given once for each reading."""
        excess, self._kv_excess = self._kv_excess, 0.0
        return excess

    def adapter_wanted(self, ours: Collection[Work]) -> str | None:
        """An adapter of ours that has to go, because chat waits for its slot."""
        if self._short_of_adapter_slots and self._sample.adapters - _adapters(ours):
            return min(_adapters(ours), default=None)
        return None

    @property
    def _short_of_adapter_slots(self) -> bool:
        sample = self._sample
        return sample.waiting > 0 and len(sample.adapters) > (sample.max_adapters or inf)


def _adapters(requests: Collection[Work]) -> set[str]:
    return {work.adapter for work in requests if work.adapter}


def _had_tokens_to_spare(before: EngineSample, after: EngineSample) -> bool:
    """Whether there was a step with no prefill in it, so that tokens were not what was short."""
    steps = (after.token_gaps - before.token_gaps) / max(1, after.running)
    computed = after.computed_tokens - before.computed_tokens
    if not computed:
        return steps >= 1 and after.admitted_tokens == before.admitted_tokens
    # A budget that runs out does so in the middle of a prompt.
    whole = after.admitted_tokens - before.admitted_tokens == computed
    return whole and after.first_tokens - before.first_tokens < steps
