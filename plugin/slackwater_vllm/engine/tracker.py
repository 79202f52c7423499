"""Tell the pacer what happens in vLLM: which requests come and go, and what each step held."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from operator import sub
from typing import Any

from slackwater_vllm.engine.held import HeldQueue
from slackwater_vllm.engine.kv_cache import BatchFirstEviction
from slackwater_vllm.policy import NOTHING, Pacer, StepLoad
from slackwater_vllm.settings import PluginSettings, SettingsVerifier, operator_key

log = logging.getLogger("vllm.slackwater")

# A step that has been in flight for longer may never report back, and nothing waits for it.
_LOST_STEP_SECONDS = 2.0
# The API server stamps a request by its own clock, which on another machine may be far off.
_LONGEST_LAG_SECONDS = 10.0


class Tracker:
    def __init__(self, scheduler: Any) -> None:
        self.set_clocks(time.monotonic, time.time)
        self.chats: dict[str, Any] = {}
        self.batch: dict[str, Any] = {}
        self.held = HeldQueue(scheduler)
        self.eviction = BatchFirstEviction(scheduler.kv_cache_manager.block_pool.free_block_queue)
        self.schedules = 0
        self.batch_queued_tokens = 0
        """What vLLM's API server counts of batch work against its limit on queued tokens."""

        self._scheduler = scheduler
        self._verifier = SettingsVerifier(operator_key())
        self._unanswered: dict[str, int] = {}
        """The prompt tokens of each request that has had no output."""
        self._in_flight: deque[tuple[Any, float]] = deque()
        self._began_at = 0.0

    def set_clocks(self, clock: Callable[[], float], wall_clock: Callable[[], float]) -> None:
        """Only before the first request. `wall_clock` is that of a request's `arrival_time`."""
        self.clock, self._wall_clock = clock, wall_clock
        self.pacer = Pacer(clock())

    def added(self, request: Any) -> None:
        self._forget_finished()
        settings = self._verifier.read(request.cache_salt, self._wall_clock())
        if settings and settings != self.pacer.settings:
            self._configure(settings)
        if self._scheduler.requests.get(request.request_id) is request:
            self._track(request)

    def pausing(self) -> None:
        """vLLM ends a pause only once it can account for every request, so it gets them all."""
        for request in list(self.held.requests) if self.held.paused else ():
            self.held.release(request)

    def scheduling(self) -> None:
        self._began_at = self.clock()
        self.schedules += 1
        self._forget_finished()

    def scheduled(self, output: Any) -> None:
        tokens, cached = output.num_scheduled_tokens, output.scheduled_cached_reqs
        if not tokens:
            return
        self.eviction.scheduled(output, self.chats)
        # This covers every sequence of every step, so it reads the output and no request.
        names, context = cached.req_ids, cached.num_computed_tokens
        prefills = {new.req_id: new.num_computed_tokens for new in output.scheduled_new_reqs}
        for request_id in filter(self.chats.__contains__, prefills):
            self.pacer.chat_admitted(prefills[request_id])
        total_tokens = output.total_num_scheduled_tokens
        longest = 1 + self._scheduler.num_spec_tokens
        single = total_tokens == len(tokens)
        if not all(cached.num_output_tokens) or (not single and max(tokens.values()) > longest):
            context = context.copy()
            for n, answered in enumerate(cached.num_output_tokens):
                if not answered or tokens[names[n]] > longest:
                    prefills[names[n]], context[n] = context[n], 0
        chat, batch, served = _load(tokens, total_tokens, sum(context), prefills), NOTHING, 0
        if self.batch:
            is_batch = list(map(self.batch.__contains__, names))
            started = [new.req_id for new in output.scheduled_new_reqs if new.req_id in self.batch]
            ours = [*compress(names, is_batch), *started]
            served = len(ours)
            batch = _load(
                tokens,
                served if single else sum(map(tokens.__getitem__, ours)),
                sum(compress(context, is_batch)),
                {key: before for key, before in prefills.items() if key in self.batch},
            )
            chat = StepLoad(*map(sub, chat, batch))
        overlapped = bool(self._in_flight)
        self._in_flight.append((output, self._began_at))
        self.pacer.step_began(self._began_at, chat, batch, served, overlapped)

    def executed(self, output: Any) -> None:
        now = self.clock()
        while any(output is sent for sent, _ in self._in_flight):
            self._in_flight.popleft()
            self.pacer.step_ended(now)
        stepped = output.num_scheduled_tokens if self._unanswered else ()
        for request_id in list(filter(self._unanswered.__contains__, stepped)):
            request = self.chats.get(request_id) or self.batch[request_id]
            # An embedding has no output token, and is answered when it stops.
            if request.num_output_tokens or request.status.name == "FINISHED_STOPPED":
                prompt_tokens = self._unanswered.pop(request_id)
                if request_id in self.chats:
                    self.pacer.chat_answered(request_id, now)
                else:
                    self.batch_queued_tokens -= prompt_tokens
        self._forget_finished()

    def awaits_step(self) -> bool:
        return bool(
            self._in_flight
            and self.batch
            and self.pacer.steps_singly
            and self.clock() - self._in_flight[-1][1] < _LOST_STEP_SECONDS
        )

    def _is_batch(self, request: Any) -> bool:
        return bool(request.priority >= self.pacer.settings.batch_priority)

    def _track(self, request: Any) -> None:
        self._unanswered[request.request_id] = request.num_prompt_tokens
        if self._is_batch(request):
            self.batch[request.request_id], self.eviction.enabled = request, True
            self.batch_queued_tokens += request.num_prompt_tokens
            self.held.hold(request)
            return
        self.chats[request.request_id] = request
        now, lag = self.clock(), self._wall_clock() - request.arrival_time
        sent_at = now - (lag if 0 < lag < _LONGEST_LAG_SECONDS else 0.0)
        self.pacer.chat_arrived(request.request_id, now, sent_at, request.num_prompt_tokens)

    def _forget(self, request: Any) -> None:
        prompt_tokens = self._unanswered.pop(request.request_id, 0)
        if self.batch.pop(request.request_id, None):
            self.batch_queued_tokens -= prompt_tokens
            self.held.forget(request)
        else:
            del self.chats[request.request_id]
            self.pacer.chat_ended(request.request_id, self.clock(), request.num_output_tokens)

    def _forget_finished(self) -> None:
        for request_id in self._scheduler.finished_req_ids:
            request = self.chats.get(request_id) or self.batch.get(request_id)
            if request and request.is_finished():
                self._forget(request)

    def _configure(self, settings: PluginSettings) -> None:
        # Each control window is a change too, and is not worth a line.
        window = {"hold_from": settings.hold_from, "hold_seconds": settings.hold_seconds}
        if replace(self.pacer.settings, **window) != settings:
            log.info("Slackwater's plugin now goes by %s", settings)
        self.pacer.configure(settings, self._verifier.signed_at - self.clock())
        for request in [*self.chats.values(), *self.batch.values()]:
            if self._is_batch(request) != (request.request_id in self.batch):
                self._forget(request)
                self._track(request)


def _load(tokens: dict[str, int], total: int, context: int, prefills: dict[str, int]) -> StepLoad:
    """`prefills` has what each prompt had computed before the step."""
    prefill = attended = 0
    for key, before in prefills.items():
        prefill += tokens[key]
        attended += tokens[key] * (before + tokens[key] // 2)
    return StepLoad(total - prefill, prefill, context, attended)
