"""One call of the stock `schedule()`, which sees only chat and the batch work that fits.

Hidden requests keep their KV and their slot. vLLM preempts only among those that it sees, and never
for one that waits, so hidden ones are preempted from here whenever chat needs what they hold.
"""

import heapq
import time
from collections.abc import Iterable, Iterator
from math import inf
from operator import attrgetter
from typing import Any

from vllm.sampling_params import SamplingType
from vllm.v1.core.sched.request_queue import create_request_queue
from vllm.v1.request import RequestStatus

from slackwater_vllm.engine.tracker import Tracker
from slackwater_vllm.policy import Candidate, Load
from slackwater_vllm.policy.packing import KV_RESERVE

# So many waiting requests may be passed over in one step, for a grammar or an adapter.
_MOST_SKIPPED = 32

_urgency = attrgetter("priority", "arrival_time")


class Selection:
    def __init__(self, scheduler: Any, tracker: Tracker, preempted: set[str]) -> None:
        self._scheduler, self._tracker, self._preempted = scheduler, tracker, preempted
        self._queues = {name: getattr(scheduler, name) for name in tracker.queue_names}
        self._token_budget: int = scheduler.max_num_scheduled_tokens
        self._hidden: list[Any] = []
        """Running batch requests that sit this step out, the most urgent first."""
        self._taken: dict[Any, str] = {}
        """Waiting requests that are out of their queues, with the name of each one's queue."""
        self._cached: dict[Any, int] = {}
        """The tokens that each waiting candidate would not have to compute."""
        self._prefills: list[Candidate] = []
        self._refused = False
        self.has_waiting = False
        """Whether the stock scheduler sees any batch request that is not running."""

    def hide(self) -> None:
        scheduler, tracker = self._scheduler, self._tracker
        chats = [one for one in scheduler.running if one.request_id not in tracker.batch]
        batch = [one for one in scheduler.running if one.request_id in tracker.batch]
        scheduler.running, self._hidden = chats, sorted(batch, key=_urgency)

        slots = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)
        slots -= len(chats) + scheduler.num_waiting_for_streaming_input
        shown = self._take_waiting_chats(max(slots, 0) + _MOST_SKIPPED)
        # A session that waits for its user's next input has nothing to compute.
        arriving = [one for one in shown if one.status.name != "WAITING_FOR_STREAMING_REQ"]
        while self._hidden and len(self._hidden) + len(arriving) > slots:
            self._preempt(self._hidden[-1])
        if len(self._hidden) > 1 and self._spare_blocks() < -KV_RESERVE * self._pool.num_gpu_blocks:
            self._preempt(self._hidden[-1])
        chat = _load_of(chats, arriving)
        if chat.prefill_tokens and any(map(_reads_media, [*chats, *arriving])):
            self._free_encoder_cache(spared=0)
        elif tracker.least_prefill_tokens == self._token_budget:
            self._free_encoder_cache(spared=1)

        adapters = self._free_adapter_slots([*chats, *arriving]) if scheduler.lora_config else set()
        candidates = self._candidates(slots - len(self._hidden), adapters)
        room = self._token_budget - int(chat.tokens)
        work = tracker.pacer.plan(tracker.clock(), chat, candidates, room)

        self._prefills = [one for one in work.chosen if not one.decodes]
        # Tokens are handed out in this order, and so only the last prefill is cut short.
        chosen = [one.request for one in work.chosen if one.decodes]
        chosen += [one.request for one in self._prefills]
        running = [one for one in chosen if one not in self._taken]
        seen, self.has_waiting = set(running), len(running) < len(chosen)
        scheduler.running = chats + running
        self._hidden = [one for one in self._hidden if one not in seen]
        for request in self._hidden:
            # A model runner keeps drafts for one step only.
            if request.spec_token_ids:
                request.spec_token_ids = []
        if chosen:
            budget = int(chat.tokens) + work.tokens
            scheduler.max_num_scheduled_tokens = min(budget, self._token_budget)
        for name in self._queues:
            setattr(scheduler, name, create_request_queue(scheduler.policy))
        for request in (*shown, *(one for one in chosen if one in self._taken)):
            getattr(scheduler, self._taken.pop(request)).add_request(request)

    def restore(self) -> None:
        scheduler = self._scheduler
        scheduler.max_num_scheduled_tokens = self._token_budget
        scheduler.running += self._hidden
        for name, queue in self._queues.items():
            for request in getattr(scheduler, name):
                queue.add_request(request)
            setattr(scheduler, name, queue)
        for request, name in self._taken.items():
            self._queues[name].add_request(request)

    def forbids(
        self,
        request: Any,
        num_new_tokens: int,
        num_new_computed_tokens: int = 0,
        *_: Any,
        **__: Any,
    ) -> bool:
        """Whether a prompt is about to be cut that must not be, as when its prefix was evicted."""
        if request.status == RequestStatus.RUNNING or not self._tracker.is_batch(request):
            return False
        tokens = request.num_tokens - request.num_computed_tokens - num_new_computed_tokens
        return 0 < num_new_tokens < tokens and self._stays_whole(request, tokens)

    def make_room(self, request: Any) -> bool:
        """The KV cache is too full for this request. Returns whether any has been freed."""
        if self._tracker.is_batch(request) and request.status != RequestStatus.RUNNING:
            self._refused = True
        elif self._hidden:
            self._preempt(self._hidden[-1])
            return True
        return False

    def review(self, output: Any) -> None:
        """Learn from what the stock scheduler would not take, so as not to offer it for ever."""
        tracker, scheduled = self._tracker, output.num_scheduled_tokens
        if self._refused:
            tracker.refused_at_free_blocks = self._pool.get_num_free_blocks()
        elif any(one.request.request_id in scheduled for one in self._prefills):
            tracker.least_prefill_tokens, tracker.refused_at_free_blocks = 1, -1
        elif self._prefills:
            tracker.least_prefill_tokens = min(2 * tracker.least_prefill_tokens, self._token_budget)
            if tracker.least_prefill_tokens == self._token_budget:
                # Its size is not the cause, so it waits until a running request has ended.
                tracker.refused_at_free_blocks = self._pool.get_num_free_blocks()

    @property
    def _pool(self) -> Any:
        return self._scheduler.kv_cache_manager.block_pool

    def _spare_blocks(self) -> float:
        """What is left of the share of the KV cache that batch work may hold."""
        share = self._tracker.pacer.kv_share
        if share == 1:
            return inf
        held = sum([one.num_tokens for one in self._hidden]) / self._scheduler.block_size
        return float(share * self._pool.num_gpu_blocks - held)

    def _take_waiting_chats(self, most: int) -> list[Any]:
        for name, queue in self._queues.items():
            for _ in range(most):
                if not queue or self._tracker.is_batch(queue.peek_request()):
                    break
                self._taken[queue.pop_request()] = name
        return list(self._taken)

    def _candidates(self, slots: int, adapters: set[int]) -> Iterator[Candidate]:
        """Running and waiting batch requests together, the most urgent first."""
        requests: Iterable[Any] = self._hidden
        if any(self._queues.values()):
            requests = heapq.merge(requests, self._admissible(slots, adapters), key=_urgency)
        chunks = self._scheduler.scheduler_config.enable_chunked_prefill
        for request in requests:
            computed = self._cached.get(request, request.num_computed_tokens)
            if request.is_prefill_chunk or request in self._cached:
                tokens = request.num_tokens - computed
                whole = not chunks or self._stays_whole(request, tokens)
                least = tokens if whole else self._tracker.least_prefill_tokens
                # A prompt that came whole from another engine has its last token computed again.
                yield Candidate(request, max(tokens, 1), computed, False, least)
            elif tokens := _decode_tokens(request):
                yield Candidate(request, tokens, computed, True)

    def _admissible(self, slots: int, adapters: set[int]) -> Iterator[Any]:
        """Waiting batch requests while there is room."""
        scheduler, free = self._scheduler, self._pool.get_num_free_blocks()
        alone = not (self._hidden or scheduler.running)
        if free <= self._tracker.refused_at_free_blocks and not alone:
            return
        free -= KV_RESERVE * self._pool.num_gpu_blocks
        if self._hidden:
            free = min(free, self._spare_blocks())
        skipped = 0
        while slots > 0 and skipped < _MOST_SKIPPED:
            heads = [(queue.peek_request(), name) for name, queue in self._queues.items() if queue]
            if not heads:
                return
            request, name = min(heads)
            self._taken[self._queues[name].pop_request()] = name
            if not self._is_ready(request) or not self._has_adapter_slot(request, adapters):
                skipped += 1
                continue
            cached = self._cached[request] = self._cached_tokens(request)
            # An encoder keeps no KV, and its pool is one block that is never used.
            if self._pool.num_gpu_blocks > 1:
                free -= -((cached - request.num_tokens) // scheduler.block_size)
                if free < 0 and not alone:
                    return
            slots, alone = slots - 1, False
            adapters |= _adapters([request])
            yield request

    def _stays_whole(self, request: Any, tokens: int) -> bool:
        """On a CPU, vLLM dies if it cuts the prompt of a request that samples with a seed."""
        params = request.sampling_params
        return (
            tokens <= self._token_budget
            and params is not None
            and params.sampling_type == SamplingType.RANDOM_SEED
            and self._scheduler.vllm_config.device_config.device_type == "cpu"
        )

    def _is_ready(self, request: Any) -> bool:
        state = request.status.name
        if state == "WAITING_FOR_REMOTE_KVS":
            return request.request_id in self._scheduler.finished_recving_kv_req_ids
        if state in ("WAITING_FOR_FSM", "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR"):
            return request.structured_output_request.grammar is not None
        return bool(state != "WAITING_FOR_STREAMING_REQ")

    def _has_adapter_slot(self, request: Any, adapters: set[int]) -> bool:
        return (
            not request.lora_request
            or request.lora_request.lora_int_id in adapters
            or len(adapters) < self._scheduler.lora_config.max_loras
        )

    def _cached_tokens(self, request: Any) -> int:
        manager = self._scheduler.kv_cache_manager
        if request.num_computed_tokens or request.skip_reading_prefix_cache:
            return int(request.num_computed_tokens)
        if not manager.enable_caching:
            return 0
        # The manager's own lookup would count in the prefix cache's metrics.
        hit = manager.coordinator.find_longest_cache_hit(
            request.block_hashes, request.num_tokens - 1
        )
        return int(hit[1])

    def _free_adapter_slots(self, chats: list[Any]) -> set[int]:
        """Returns the adapters that are then in use.

        Hidden requests count too. vLLM stops if those that run have more adapters than it has
        slots, and it sees them all as soon as pacing ends.
        """
        wanted, most = _adapters(chats), self._scheduler.lora_config.max_loras
        while len(wanted | _adapters(self._hidden)) > most:
            # If chat alone wants too many, there is no telling which of them it will get.
            spared = wanted if len(wanted) <= most else set()
            held = [one for one in self._hidden if _adapters([one]) - spared]
            if not held:
                break
            for request in held:
                if _adapters([request]) == _adapters(held[-1:]):
                    self._preempt(request)
        return wanted | _adapters(self._hidden)

    def _free_encoder_cache(self, spared: int) -> None:
        """A half-read prompt holds its images there, while it waits for a more urgent one."""
        for request in [one for one in self._hidden if _reads_media(one)][spared:]:
            self._preempt(request)

    def _preempt(self, request: Any) -> None:
        scheduler = self._scheduler
        # It goes to the real queue, where the stock scheduler cannot resume it in the same step.
        shown, scheduler.waiting = scheduler.waiting, self._queues["waiting"]
        try:
            scheduler._preempt_request(request, time.monotonic())
        finally:
            scheduler.waiting = shown
        self._hidden.remove(request)
        self._preempted.add(request.request_id)


def _adapters(requests: list[Any]) -> set[int]:
    return {one.lora_request.lora_int_id for one in requests if one.lora_request}


def _reads_media(request: Any) -> bool:
    return bool(
        request.has_encoder_inputs
        and (request.status != RequestStatus.RUNNING or request.is_prefill_chunk)
    )


def _decode_tokens(request: Any) -> int:
    """For a running request whose prompt has been scheduled. None are left once its last is."""
    in_flight = request.num_output_placeholders
    if request.pooling_params or (
        in_flight
        and request.num_computed_tokens + 2 - in_flight
        >= request.num_prompt_tokens + request.max_tokens
    ):
        return 0
    return 1 + len(request.spec_token_ids)


def _load_of(running: list[Any], waiting: list[Any]) -> Load:
    decode = context = 0
    prefill = sum(request.num_tokens for request in waiting)
    for request in running:
        if request.is_prefill_chunk:
            prefill += request.num_tokens - request.num_computed_tokens
        elif tokens := _decode_tokens(request):
            decode += tokens
            context += request.num_computed_tokens
    return Load(decode, prefill, context)
