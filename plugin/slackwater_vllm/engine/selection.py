"""What both modes do around one call of the stock `schedule()`.

vLLM never preempts for a request that waits, so batch work is preempted from here whenever chat
needs what it holds. And batch requests start only while there is room for them.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import filterfalse
from math import inf
from operator import attrgetter
from typing import Any

from vllm.v1.request import RequestStatus

from slackwater_vllm.engine.kv_cache import KvCache
from slackwater_vllm.engine.tracker import Tracker
from slackwater_vllm.policy import KV_RESERVE, NOTHING, Passing, StepLoad

# So many waiting requests may be passed over in one step, for a grammar or an adapter.
_MOST_SKIPPED = 32
# After vLLM has refused to start a request, none is offered for so many steps. And what batch work
# holds of the KV cache is counted this often, unless requests come or go.
_RETRY_STEPS = 16
_SAMPLE = 32

is_prefill = attrgetter("is_prefill_chunk")
_urgency = attrgetter("priority", "arrival_time")
_computed = attrgetter("num_computed_tokens")
drafts_of = attrgetter("spec_token_ids")


class Selector(ABC):
    def __init__(self, scheduler: Any, config: Any, tracker: Tracker) -> None:
        self.scheduler, self.config, self.tracker = scheduler, config, tracker
        self.preempted: set[str] = set()
        """Those that it has preempted for this step."""
        self._kv = KvCache(scheduler)
        self._passing = Passing(lambda request: request.num_tokens - request.num_computed_tokens)
        self._generates = config.model_config.runner_type != "pooling"
        self._chats: list[Any] = []
        self._batch: list[Any] = []
        """Running batch requests, the most urgent first. `_chats` has the others that run."""
        self._sorted_from: tuple[Any, list[Any]] | None = None
        """The settings and the running requests that those two were made from."""
        self._held_blocks: float | None = None
        self._closed_until = 0
        self._slots: float = 0
        self._adapters: set[int] = set()
        self._pieces: dict[Any, int] = {}
        """The tokens that each batch prompt that was chosen for the step is meant to get."""

    def begin(self, guarded: Callable[..., Any], undo: ExitStack) -> None:
        """Prepare the scheduler for a step. What is patched for it is taken back by `undo`."""
        scheduler, held = self.scheduler, self.tracker.held
        self._guarded, self._undo = guarded, undo
        self._sort_running()
        if len(held.released) > len(self._batch):
            held.hold_returned()
        arriving = self._arriving_chats()
        self._make_room(arriving)
        decodes, prompts = self._split(self._chats)
        prefill = sum([r.num_tokens - r.num_computed_tokens for r in prompts])
        prefill += sum([request.num_tokens for request in arriving])
        chat = StepLoad(decodes.decode_tokens, prefill, decodes.context_tokens)
        batch = self._choose(chat, arriving)
        # Tokens are handed out from the start of this list, and victims are taken from its end.
        scheduler.running = self._chats + batch
        most_blocks = len(scheduler.running) * self._kv.blocks_for_decode
        if chat.prefill_tokens or self._pieces or self._kv.free < most_blocks:
            self._watch_allocations()

    def end(self, output: Any) -> None:
        if self._pieces or output.preempted_req_ids:
            self.tracker.held.hold_returned()

    @abstractmethod
    def _choose(self, chat: StepLoad, arriving: list[Any]) -> list[Any]:
        """Offer waiting batch requests to vLLM, and return the running ones that it is to see."""

    @abstractmethod
    def _free_blocks_for(self, request: Any) -> bool:
        """The KV cache is too full for this request. Returns whether to try again at once."""

    def _watch_allocations(self) -> None:
        allocate = self.scheduler.kv_cache_manager.allocate_slots

        def allocate_slots(request: Any, *args: Any, **kwargs: Any) -> Any:
            if request.request_id in self.preempted:
                # A fault may have left it in the queue, and it cannot resume in the same step.
                return None
            while (blocks := allocate(request, *args, **kwargs)) is None:
                if not self._guarded(self._free_blocks_for, request):
                    break
            return blocks

        patch(self.scheduler.kv_cache_manager, "allocate_slots", allocate_slots, self._undo)

    def _sort_running(self) -> None:
        running, batch = self.scheduler.running, self.tracker.batch
        if self._sorted_from != (self.tracker.pacer.settings, running):
            self._chats = [request for request in running if request.request_id not in batch]
            self._batch = sorted([r for r in running if r.request_id in batch], key=_urgency)
            self._held_blocks = None
        elif self.tracker.schedules % _RETRY_STEPS == 0:
            self._held_blocks = None
        self._sorted_from = None

    def _remember_running(self) -> None:
        """Spare the next step the sorting, unless a request starts or ends meanwhile."""
        self.scheduler.running = self._chats + self._batch
        self._sorted_from = self.tracker.pacer.settings, self.scheduler.running.copy()

    def _arriving_chats(self) -> list[Any]:
        chats = self.tracker.chats
        # In a pause vLLM starts none, and waits for the running requests to end.
        if len(chats) == len(self._chats) or self.tracker.held.paused:
            return []
        # A session that waits for its user's next input has nothing to compute.
        idle = RequestStatus.RUNNING, getattr(RequestStatus, "WAITING_FOR_STREAMING_REQ", None)
        return [request for request in chats.values() if request.status not in idle]

    def _make_room(self, arriving: list[Any]) -> None:
        scheduler, batch = self.scheduler, self._batch
        slots = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)
        slots -= len(self._chats) + getattr(scheduler, "num_waiting_for_streaming_input", 0)
        while batch and len(batch) + len(arriving) > slots:
            self._preempt(batch[-1])
        if len(batch) > 1 and self._spare_blocks() < -KV_RESERVE * self._kv.size:
            self._preempt(batch[-1])
        if self.config.lora_config:
            self._free_adapter_slots([*self._chats, *arriving])
        self._slots = slots - len(self.tracker.held.released)

    def _spare_blocks(self) -> float:
        """What is left of the share of the KV cache that batch work may hold."""
        share = self.tracker.pacer.kv_share
        if share == 1:
            return inf
        if self._held_blocks is None:
            self._held_blocks = sum(
                self._kv.blocks(request.num_tokens, decodes=not request.is_prefill_chunk)
                for request in self.tracker.held.released
            )
        return share * self._kv.size - self._held_blocks

    def _free_adapter_slots(self, chats: list[Any]) -> None:
        """Requests that sit out count too, since vLLM may be shown them all in any later step."""
        wanted, most = _adapters(chats), self.config.lora_config.max_loras
        # If chat alone wants too many, there is no telling which of them it will get.
        spared = wanted if len(wanted) <= most else set()
        while len(wanted | (used := _adapters(self._batch))) > most and used - spared:
            victim = _adapters([r for r in self._batch if _adapters([r]) - spared][-1:])
            for request in [r for r in self._batch if _adapters([r]) == victim]:
                self._preempt(request)
        self._adapters = wanted | used

    def _preempt(self, request: Any) -> None:
        scheduler = self.scheduler
        # These are the arguments of vLLM's own call.
        more = {"drop_stale_output": True} if getattr(scheduler, "requires_kv_delivery", 0) else {}
        self.preempted.add(request.request_id)
        scheduler._preempt_request(request, time.monotonic(), **more)
        self._batch.remove(request)
        self._held_blocks = None
        self.tracker.held.hold(request)

    def _split(self, running: list[Any]) -> tuple[StepLoad, list[Any]]:
        """About what the decodes have to compute, and the requests that are in their prompts."""
        prompts = list(filter(is_prefill, running))
        decodes = list(filterfalse(is_prefill, running)) if prompts else running
        if not (decodes and self._generates):
            return NOTHING, prompts
        # This only plans a step, which is then charged as it was. So a sample will do.
        sample = decodes[:: 1 + len(decodes) // _SAMPLE]
        scale = len(decodes) / len(sample)
        drafts = sum(map(len, map(drafts_of, sample))) if self.scheduler.num_spec_tokens else 0
        return StepLoad(
            len(decodes) + scale * drafts, 0, scale * sum(map(_computed, sample))
        ), prompts

    def _open_admission(self) -> "AdmissionRoom":
        held, free = self.tracker.held, self._kv.free - KV_RESERVE * self._kv.size
        closed = held.paused or self.tracker.schedules < self._closed_until
        return AdmissionRoom(
            self._kv,
            slots=0 if closed else self._slots,
            blocks=min(free, self._spare_blocks()) if held.released else free,
            is_alone=not (held.released or self._chats),
            adapters=self._adapters,
            most_adapters=self.config.lora_config.max_loras if self.config.lora_config else 0,
            preempted=self.preempted,
        )

    def _close_admission(self) -> None:
        self._closed_until = self.tracker.schedules + _RETRY_STEPS


@dataclass(slots=True)
class AdmissionRoom:
    """The room that one step has for batch requests to start in."""

    kv: KvCache
    slots: float
    blocks: float
    is_alone: bool
    adapters: set[int]
    most_adapters: int
    preempted: set[str]
    skipped: int = 0

    def ready(self, waiting: Iterable[Any]) -> Iterator[Any]:
        """Those that vLLM could start, for as long as there is room."""
        for request in waiting:
            if self.slots < 1 or self.skipped >= _MOST_SKIPPED:
                return
            structure = request.structured_output_request
            if (
                (structure and structure.grammar is None)
                or request.request_id in self.preempted
                or getattr(request, "num_stale_output_tokens", 0)
            ):
                self.skipped += 1
            else:
                yield request

    def admit(self, request: Any) -> int | None:
        """Returns its cached tokens, or None if it has to wait."""
        adapters = self.adapters | _adapters([request])
        if self.slots < 1 or len(adapters) > max(self.most_adapters, len(self.adapters)):
            self.skipped += 1
            return None
        cached = self.kv.cached_tokens(request)
        self.blocks -= self.kv.blocks(request.num_tokens - cached)
        if self.blocks < 0 and not self.is_alone:
            self.slots = 0
            return None
        self.slots, self.is_alone, self.adapters = self.slots - 1, False, adapters
        return cached


def patch(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = value


def _adapters(requests: list[Any]) -> set[int]:
    return {request.lora_request.lora_int_id for request in requests if request.lora_request}
