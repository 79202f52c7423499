"""The methods of vLLM's scheduler that pacing wraps.

After any fault of our own, every request goes back to where the stock scheduler would have it, and
none of our code stays in its calls.
"""

import json
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from inspect import isfunction
from typing import Any, TypeVar

from slackwater_vllm.engine import features, needs
from slackwater_vllm.engine.admission_only import AdmissionSelector
from slackwater_vllm.engine.full import FullSelector
from slackwater_vllm.engine.held import restore_queues
from slackwater_vllm.engine.selection import Selector, patch
from slackwater_vllm.engine.tracker import Tracker
from slackwater_vllm.report import REPORT_PREFIX, PluginReport

log = logging.getLogger("vllm.slackwater")

T = TypeVar("T")
_REPORT_SECONDS = 0.25
# The class that `super()` reaches is known only when vLLM runs.
Stock: Any = object


def start_pacing(scheduler: Any, config: Any) -> None:
    """All that can fail comes before the scheduler is changed."""
    tracker, limitation = Tracker(scheduler), features.limitation(scheduler, config)
    selector = (AdmissionSelector if limitation else FullSelector)(scheduler, config, tracker)
    reports, queue_limits = needs.has_stat_logger(), needs.queue_limits(config)

    # Python lets an object change its class only if the first base has the same layout.
    stock = type(scheduler)
    scheduler.__class__ = type("Scheduler", (type("Layout", (stock,), {}), PacingMixin, stock), {})
    scheduler.tracker, scheduler.selector, scheduler.reason = tracker, selector, limitation or ""
    scheduler.reports, scheduler.queue_limits = reports, queue_limits
    scheduler.evict_batch_first()
    mode = f"by admission only, because {limitation}" if limitation else "in full"
    log.info("Slackwater's plugin paces vLLM %s %s.", needs.release(), mode)
    if not reports:
        log.warning(
            "Slackwater's stat logger is not loaded, so the service will not find the plugin. "
            "Install slackwater-vllm with pip, and add `slackwater` to VLLM_PLUGINS if that is set."
        )


class PacingMixin(Stock):  # type: ignore[misc]
    """Goes in front of `Scheduler` or `AsyncScheduler`. Arguments pass through unread."""

    tracker: Tracker | None
    """None after a fault."""
    selector: Selector
    reason: str
    reports: bool
    queue_limits: list[int]
    _needs_restoring = False
    _report_at = 0.0
    _reported_queue = (0, 0)
    _empty_steps = 0

    def evict_batch_first(self) -> None:
        eviction = self.selector.tracker.eviction
        queue = self.kv_cache_manager.block_pool.free_block_queue
        pop = queue.popleft_n

        def watching(put: Callable[[list[Any]], None]) -> Callable[[list[Any]], None]:
            def put_n(blocks: list[Any]) -> None:
                put(blocks)
                self._guarded(eviction.freed, blocks)

            return put_n

        def popleft_n(count: int) -> list[Any]:
            if not eviction.batch:
                return list(pop(count))
            blocks: list[Any] = []
            self._guarded(eviction.take, count, pop, blocks)
            return blocks if len(blocks) == count else blocks + pop(count - len(blocks))

        self._unpatch = ExitStack()
        for name in filter(partial(hasattr, queue), ("append_n", "prepend_n")):
            patch(queue, name, watching(getattr(queue, name)), self._unpatch)
        patch(queue, "popleft_n", popleft_n, self._unpatch)

    def add_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().add_request(request, *args, **kwargs)
        self._guarded(self.selector.tracker.added, request)
        return self._settled(result)

    def set_pause_state(self, *args: Any, **kwargs: Any) -> Any:
        result = super().set_pause_state(*args, **kwargs)
        self._guarded(self.selector.tracker.pausing)
        return self._settled(result)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        selector, tracker = self.selector, self.selector.tracker
        self._guarded(tracker.scheduling)
        selects, selector.preempted = bool(self.tracker and tracker.batch), set()
        with ExitStack() as undo:
            if selects:
                self._guarded(selector.begin, self._guarded, undo)
            if self._settled(self.tracker) is None and selects:
                # This step stays empty, since vLLM cannot resume what it preempts in the same one.
                patch(self, "max_num_scheduled_tokens", 0, undo)
            output = super().schedule(*args, **kwargs)
        if selects:
            self._guarded(selector.end, output)
        # The model runner has to hear of these even if pacing has just failed.
        if selector.preempted:
            output.preempted_req_ids = {*output.preempted_req_ids, *selector.preempted}
        self._guarded(tracker.scheduled, output)
        return self._settled(output)

    def get_num_unfinished_requests(self) -> int:
        held = len(self.tracker.held.requests) if self.tracker else 0
        return int(super().get_num_unfinished_requests()) + held

    def has_requests(self) -> bool:
        # Saying no makes an asynchronous engine wait for the step in flight, and then ask again.
        waits = self._settled(self._guarded(self.selector.tracker.awaits_step))
        return not waits and bool(super().has_requests())

    def update_from_output(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._empty_steps = 0 if scheduler_output.num_scheduled_tokens else self._empty_steps + 1
        outputs = super().update_from_output(scheduler_output, *args, **kwargs)
        self._guarded(self.selector.tracker.executed, scheduler_output)
        self._guarded(self._report, outputs)
        # The fault has to be reported first, and not every step has statistics to carry that.
        if self._settled(self.tracker) is None and (_has_stats(outputs) or not self.reports):
            try:
                self._attach(PluginReport({"active": 0}, reason=self.reason), outputs)
            except Exception:
                log.exception("Slackwater's plugin cannot report its fault.")
            self._step_aside()
        return outputs

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        # While all work is held, the engine makes an empty step every millisecond, and the API
        # server would have to record the same figures each time. A connector's may be new.
        resting = self._empty_steps > 2 and not getattr(self, "connector", None)
        if resting and self.tracker and self.tracker.batch and not self._is_report_due():
            return None
        return super().make_stats(*args, **kwargs)

    def _queue(self) -> tuple[int, int]:
        return len(self.selector.tracker.batch), self.selector.tracker.batch_queued_tokens

    def _is_report_due(self) -> bool:
        return (
            time.monotonic() >= self._report_at
            # An engine that runs out of requests stops stepping, so its last report is current.
            or not self.requests
            or (any(self.queue_limits) and self._queue() != self._reported_queue)
        )

    def _report(self, outputs: dict[int, Any]) -> None:
        if self._is_report_due() and _has_stats(outputs):
            tracker = self.selector.tracker
            report = tracker.pacer.report(tracker.clock(), len(tracker.batch), tracker.schedules)
            report.reason, gauges = self.reason, report.gauges
            gauges["batch_queued_tokens"] = tracker.batch_queued_tokens
            gauges["admission_only"] = int(isinstance(self.selector, AdmissionSelector))
            gauges["max_queued_requests"], gauges["max_queued_tokens"] = self.queue_limits
            self._attach(report, outputs)
            self._report_at = time.monotonic() + _REPORT_SECONDS
            self._reported_queue = self._queue()

    def _attach(self, report: PluginReport, outputs: dict[int, Any]) -> None:
        for output in outputs.values() if self.reports else ():
            if stats := output.scheduler_stats:
                # The stats have fixed fields. This takes any key, and our logger reads it first.
                stats.waiting_lora_adapters[REPORT_PREFIX + json.dumps(vars(report))] = 0

    def _guarded(self, call: Callable[..., T], *args: Any) -> T | None:
        if self.tracker is None:
            return None
        try:
            return call(*args)
        except Exception as error:
            log.exception(
                "Slackwater failed on vLLM %s. From now on this is vLLM's stock scheduler.",
                needs.release(),
            )
            # Only an error of this kind is sure not to quote a request on a public page.
            detail = error if isinstance(error, AttributeError) else type(error).__name__
            self.tracker, self.reason = None, f"it failed ({detail})"
            self._needs_restoring = True
            return None

    def _step_aside(self) -> None:
        """Calls now go straight to vLLM. The class stays, since others may hold a bound method."""
        self._unpatch.close()
        stock = type(self).__bases__[-1]
        for name, member in vars(PacingMixin).items():
            if isfunction(member) and hasattr(stock, name):
                setattr(type(self), name, getattr(stock, name))

    def _settled(self, result: T) -> T:
        """A fault may come in the middle of vLLM's own code, so it is cleared up only after."""
        if self._needs_restoring:
            self._needs_restoring = False
            restore_queues(self)
        return result


def _has_stats(outputs: dict[int, Any]) -> bool:
    return any(getattr(output, "scheduler_stats", None) for output in outputs.values())
