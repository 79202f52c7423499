"""The methods of vLLM's scheduler that pacing wraps.

Between calls, every request is where the stock scheduler would have it. So after any fault of our
own, it is enough to stop.
"""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar

from vllm.v1.core.sched.request_queue import create_request_queue
from vllm.v1.request import RequestStatus

from slackwater_vllm.engine.eviction import BatchFirstEviction
from slackwater_vllm.engine.selection import Selection
from slackwater_vllm.engine.tracker import Tracker
from slackwater_vllm.report import Report

log = logging.getLogger("vllm.slackwater")

T = TypeVar("T")
REPORT_PREFIX = "slackwater-report:"
_REPORT_SECONDS = 0.25

if TYPE_CHECKING:
    Stock = Any
else:
    Stock = object


class Pacing(Stock):  # type: ignore[misc]
    """Goes in front of `Scheduler` or `AsyncScheduler`. Arguments pass through unread."""

    reports = False
    tracker: Tracker | None = None
    """None while it is the stock scheduler."""
    _report_at = 0.0
    _empty_steps = 0

    def start_pacing(self) -> None:
        self.tracker = tracker = Tracker(self)
        manager = self.kv_cache_manager
        eviction = BatchFirstEviction(manager)
        queue = manager.block_pool.free_block_queue
        free, pop = manager.free, queue.popleft_n

        def free_request(request: Any, *args: Any, **kwargs: Any) -> Any:
            self._guarded(lambda: eviction.freeing(request, tracker.is_batch(request)))
            return free(request, *args, **kwargs)

        def popleft_n(count: int) -> Any:
            if not eviction.batch:
                return pop(count)
            blocks: list[Any] = []
            self._guarded(eviction.take, count, pop, blocks)
            return blocks + pop(count - len(blocks))

        manager.free = free_request
        queue.popleft_n = popleft_n
        log.info("Slackwater paces batch work: %s", tracker.pacer.settings)

    def stop_pacing(self) -> None:
        """Call it while handling the exception that is the cause."""
        log.exception("Slackwater's plugin failed. From now on this is vLLM's stock scheduler.")
        self.tracker, self._report_at = None, 0.0

    def add_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().add_request(request, *args, **kwargs)
        if self.tracker:
            self._guarded(self.tracker.added, request)
        return result

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        tracker = self.tracker
        if tracker is None:
            return super().schedule(*args, **kwargs)
        self._guarded(tracker.scheduling)
        if not (self.tracker and tracker.batch):
            output = super().schedule(*args, **kwargs)
        else:
            budget, preempted = self.max_num_scheduled_tokens, set[str]()
            selection = self._guarded(Selection, self, tracker, preempted)
            if selection:
                self._guarded(selection.hide)
            if self.tracker is None:
                # This step stays empty, since vLLM cannot resume what it preempts in the same one.
                self._recover(tracker.queue_names, budget=0)
            manager, allocate = self.kv_cache_manager, self.kv_cache_manager.allocate_slots
            if selection:
                manager.allocate_slots = self._allocator(selection, allocate)
            output = super().schedule(*args, **kwargs)
            manager.allocate_slots = allocate
            if selection:
                self._guarded(selection.restore)
                self._guarded(selection.review, output)
            if self.tracker is None:
                self._recover(tracker.queue_names, budget)
            # The model runner has to hear of these even if pacing has just failed.
            if preempted:
                output.preempted_req_ids = {*output.preempted_req_ids, *preempted}
        self._guarded(tracker.scheduled, output)
        return output

    def has_requests(self) -> bool:
        # Saying no makes an asynchronous engine wait for the step in flight, and then ask again.
        if self.tracker and self._guarded(self.tracker.awaits_step):
            return False
        return bool(super().has_requests())

    def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._empty_steps = 0 if scheduler_output.num_scheduled_tokens else self._empty_steps + 1
        outputs = super().update_from_output(scheduler_output, *args, **kwargs)
        if self.tracker:
            self._guarded(self.tracker.executed, scheduler_output)
        try:
            if self.reports:
                self._attach_report(outputs)
        except Exception:
            self.reports = self.tracker is not None
            self.stop_pacing()
        return outputs

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        holds = self.tracker and self.tracker.batch and self.requests
        # While all work is held, the engine makes an empty step every millisecond, and the API
        # server would have to record the same figures each time. A connector's may be new.
        resting = holds and self._empty_steps > 2 and not self.connector
        if resting and time.monotonic() < self._report_at:
            return None
        stats = super().make_stats(*args, **kwargs)
        if stats and self.tracker and holds:
            self._guarded(self.tracker.count_only_chat_as_waiting, stats)
        return stats

    def _allocator(
        self, selection: Selection, allocate: Callable[..., T]
    ) -> Callable[..., T | None]:
        def allocate_slots(request: Any, *args: Any, **kwargs: Any) -> T | None:
            if selection.has_waiting and self._guarded(selection.forbids, request, *args, **kwargs):
                return None
            while (blocks := allocate(request, *args, **kwargs)) is None:
                if not self._guarded(selection.make_room, request):
                    break
            return blocks

        return allocate_slots

    def _recover(self, queue_names: list[str], budget: int) -> None:
        """After a fault in the middle of a step, put each request where its status says."""
        self.max_num_scheduled_tokens, self.running = budget, list[Any]()
        for name in queue_names:
            setattr(self, name, create_request_queue(self.policy))
        enqueue = getattr(self, "_enqueue_waiting_request", self.waiting.add_request)
        for request in self.requests.values():
            if request.status == RequestStatus.RUNNING:
                self.running.append(request)
            elif not request.is_finished():
                enqueue(request)

    def _attach_report(self, outputs: dict[int, Any]) -> None:
        now = time.monotonic()
        # An engine that runs out of requests stops stepping, so its last report has to be current.
        if now < self._report_at and self.requests:
            return
        for output in outputs.values():
            if stats := output.scheduler_stats:
                report = self.tracker.report() if self.tracker else Report({"active": 0})
                # The stats have fixed fields. This takes any key, and our logger reads it first.
                stats.waiting_lora_adapters[REPORT_PREFIX + json.dumps(asdict(report))] = 0
                self._report_at = now + _REPORT_SECONDS
                return

    def _guarded(self, call: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
        if self.tracker is None:
            return None
        try:
            return call(*args, **kwargs)
        except Exception:
            self.stop_pacing()
            return None
