"""Tell the pacer what happens in vLLM: which chats come and go, and what each step held."""

import logging
import time
from collections import deque
from collections.abc import Callable
from itertools import repeat
from operator import sub
from typing import Any

from vllm.v1.core.sched.request_queue import SchedulingPolicy, create_request_queue
from vllm.v1.request import RequestStatus

from slackwater_vllm.policy import Load, Pacer
from slackwater_vllm.report import Report
from slackwater_vllm.settings import Settings

log = logging.getLogger("vllm.slackwater")

# Each release has the first, and at most one of the others.
_QUEUES = ("waiting", "skipped_waiting", "kv_holding_waiting")
# A step that has been in flight for longer may never report back, and nothing waits for it.
_LOST_STEP_SECONDS = 2.0
# The API server stamps a request by its own clock, which on another machine may be far off.
_LONGEST_LAG_SECONDS = 10.0


class Tracker:
    def __init__(self, scheduler: Any) -> None:
        self.set_clocks(time.monotonic, time.time)
        self.chats: dict[str, Any] = {}
        self.batch: dict[str, Any] = {}
        self.queue_names = [name for name in _QUEUES if hasattr(scheduler, name)]
        self.least_prefill_tokens = 1
        """Raised while the engine refuses smaller pieces, as it does in the middle of an image."""
        self.refused_at_free_blocks = -1
        """The free blocks that were too few for the last batch request to be let in."""

        self._scheduler = scheduler
        self._unanswered: dict[str, Any] = {}
        self._in_flight: deque[tuple[Any, float]] = deque()
        self._schedules = 0
        self._began_at = 0.0

    def set_clocks(self, clock: Callable[[], float], wall_clock: Callable[[], float]) -> None:
        """Only before the first request. `wall_clock` is that of a request's `arrival_time`."""
        self.clock, self._wall_clock = clock, wall_clock
        self.pacer = Pacer(clock())

    def is_batch(self, request: Any) -> bool:
        return bool(request.priority >= self.pacer.settings.batch_priority)

    def added(self, request: Any) -> None:
        self._forget_finished()
        settings = Settings.from_salt(request.cache_salt)
        if settings and settings != self.pacer.settings:
            self._configure(settings)
        if self._scheduler.requests.get(request.request_id) is request:
            self._track(request)

    def scheduling(self) -> None:
        self._began_at = self.clock()
        self._schedules += 1
        self._forget_finished()

    def scheduled(self, output: Any) -> None:
        tokens, cached = output.num_scheduled_tokens, output.scheduled_cached_reqs
        if not tokens:
            return
        # This runs for every sequence of every step, so it reads the output and no request.
        context = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        prefills = {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
        if output.total_num_scheduled_tokens > len(tokens) or 0 in cached.num_output_tokens:
            most = 1 + self._scheduler.num_spec_tokens
            for key, answered in zip(cached.req_ids, cached.num_output_tokens, strict=True):
                if not answered or tokens[key] > most:
                    prefills[key] = context.pop(key)
        for new in output.scheduled_new_reqs:
            if new.req_id in self.chats:
                self.pacer.chat_admitted(new.num_computed_tokens)
        batch = {key: tokens[key] for key in tokens if key in self.batch} if self.batch else {}
        total, ours = _load(tokens, context, prefills), _load(batch, context, prefills)
        chat = Load(*map(sub, total, ours))
        overlapped = bool(self._in_flight)
        self._in_flight.append((output, self._began_at))
        self.pacer.step_began(self._began_at, chat, ours, len(batch), overlapped)

    def executed(self, output: Any) -> None:
        now = self.clock()
        while any(output is sent for sent, _ in self._in_flight):
            self._in_flight.popleft()
            self.pacer.step_ended(now)
        for request_id in [key for key in self._unanswered if key in output.num_scheduled_tokens]:
            request = self._unanswered[request_id]
            # An embedding has no output token, and is answered when it stops.
            if request.num_output_tokens or request.status.name == "FINISHED_STOPPED":
                del self._unanswered[request_id]
                self.pacer.chat_answered(request_id, now)
        self._forget_finished()

    def awaits_step(self) -> bool:
        return bool(
            self._in_flight
            and self.batch
            and self.pacer.steps_singly
            and self.clock() - self._in_flight[-1][1] < _LOST_STEP_SECONDS
        )

    def count_only_chat_as_waiting(self, stats: Any) -> None:
        running = RequestStatus.RUNNING
        states = [one.status.name for one in self.chats.values() if one.status != running]
        waiting = states.count("WAITING") + states.count("PREEMPTED")
        blocked = sum(state.startswith("WAITING_FOR") for state in states)
        if hasattr(stats, "num_skipped_waiting_reqs"):
            stats.num_waiting_reqs, stats.num_skipped_waiting_reqs = waiting, blocked
        else:
            stats.num_waiting_reqs = waiting + blocked

    def report(self) -> Report:
        return self.pacer.report(self.clock(), len(self.batch), self._schedules)

    def _track(self, request: Any) -> None:
        if self.is_batch(request):
            self._order_by_priority()
            self.batch[request.request_id] = request
            return
        self.chats[request.request_id] = self._unanswered[request.request_id] = request
        now, lag = self.clock(), self._wall_clock() - request.arrival_time
        sent_at = now - (lag if 0 < lag < _LONGEST_LAG_SECONDS else 0.0)
        self.pacer.chat_arrived(request.request_id, now, sent_at, request.num_prompt_tokens)

    def _forget(self, request_id: str) -> None:
        self.batch.pop(request_id, None)
        self._unanswered.pop(request_id, None)
        if chat := self.chats.pop(request_id, None):
            self.pacer.chat_ended(request_id, self.clock(), chat.num_output_tokens)

    def _forget_finished(self) -> None:
        for request_id in self._scheduler.finished_req_ids:
            request = self.chats.get(request_id) or self.batch.get(request_id)
            if request and request.is_finished():
                self._forget(request_id)

    def _configure(self, settings: Settings) -> None:
        log.info("Slackwater paces batch work: %s", settings)
        self.pacer.configure(settings)
        for request in [*self.chats.values(), *self.batch.values()]:
            if self.is_batch(request) != (request.request_id in self.batch):
                self._forget(request.request_id)
                self._track(request)

    def _order_by_priority(self) -> None:
        """Chat has to pass waiting batch work. Until there is any, the engine's order is kept."""
        scheduler = self._scheduler
        if scheduler.policy == SchedulingPolicy.PRIORITY:
            return
        log.info("Batch work has arrived, so requests are now scheduled by priority.")
        queues = {
            name: create_request_queue(SchedulingPolicy.PRIORITY) for name in self.queue_names
        }
        for name, queue in queues.items():
            for request in getattr(scheduler, name):
                queue.add_request(request)
        vars(scheduler).update(queues, policy=SchedulingPolicy.PRIORITY)


def _load(tokens: dict[str, int], context: dict[str, int], prefills: dict[str, int]) -> Load:
    """The other two have what each decode and each prefill had computed before the step."""
    pieces = [(tokens[key], before) for key, before in prefills.items() if key in tokens]
    prefill = sum(piece for piece, _ in pieces)
    return Load(
        sum(tokens.values()) - prefill,
        prefill,
        sum(map(context.get, tokens, repeat(0))),
        sum(piece * (before + piece // 2) for piece, before in pieces),
    )
