"""Batch requests wait here, and enter vLLM's queues only for the step in which they start.

So chat never stands behind them, whatever the scheduling policy, and neither vLLM's gauges nor its
balancer of data-parallel ranks takes them for a queue.
"""

from bisect import insort
from typing import Any

from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.request import RequestStatus


class HeldQueue:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._queues, self._enqueue = _queues_of(scheduler), _enqueue_of(scheduler)
        self.requests: list[Any] = []
        """The most urgent first."""
        self.released: dict[Any, None] = {}
        """The other batch requests, which run or are in a queue of vLLM's."""

    @property
    def paused(self) -> bool:
        return bool(getattr(self._scheduler, "pause_state", False))

    def hold(self, request: Any) -> None:
        """Take a batch request out of vLLM's queues, if it is one that may wait here."""
        # Blocks that a waiting request holds, as for a KV load, come free only after it has run.
        holds_blocks = request.status.name in ("RUNNING", "WAITING_FOR_REMOTE_KVS")
        if holds_blocks or request.num_computed_tokens or self.paused:
            self.released[request] = None
            return
        for queue in filter(None, self._queues):
            queue.remove_requests([request])
        getattr(self._scheduler, "deferred_waiting", set()).discard(request)
        self.released.pop(request, None)
        insort(self.requests, request)

    def hold_returned(self) -> None:
        """Take back what vLLM has preempted, or has not started."""
        for request in [r for r in self.released if r.status != RequestStatus.RUNNING]:
            self.hold(request)

    def release(self, request: Any) -> None:
        self.requests.remove(request)
        self.released[request] = None
        if not request.is_finished():
            self._enqueue(request)

    def forget(self, request: Any) -> None:
        if request not in self.released:
            self.release(request)
        del self.released[request]


def restore_queues(scheduler: Any) -> None:
    """Put each request where the stock scheduler would have it. It trusts no record of ours."""
    queued = {request for queue in _queues_of(scheduler) for request in queue}
    scheduler.running = []
    for request in scheduler.requests.values():
        if request.status == RequestStatus.RUNNING:
            scheduler.running.append(request)
        elif not request.is_finished() and request not in queued:
            _enqueue_of(scheduler)(request)


def _queues_of(scheduler: Any) -> list[Any]:
    return [queue for queue in vars(scheduler).values() if isinstance(queue, RequestQueue)]


def _enqueue_of(scheduler: Any) -> Any:
    return getattr(scheduler, "_enqueue_waiting_request", scheduler.waiting.add_request)
