"""Admission only: a batch request that has started is in every step, until it ends or is preempted.

The stock scheduler then makes no step that it could not have made by itself.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any

from slackwater_vllm.engine.selection import Selector, is_prefill
from slackwater_vllm.policy import BatchCandidate, StepLoad


class AdmissionSelector(Selector):
    _was_full = False
    """A request got no blocks in the last step."""

    def end(self, output: Any) -> None:
        if self.scheduler.running == self._chats + self._batch:
            self._remember_running()
        super().end(output)

    def _choose(self, chat: StepLoad, arriving: list[Any]) -> list[Any]:
        tracker, batch, now = self.tracker, self._batch, self.tracker.clock()
        self._pieces = {}
        if tracker.held.paused:
            # The pause waits for all that runs, and a preempted request would outlast it.
            return batch
        self._give_way(chat, arriving)

        running, prompts = self._split(batch)
        context = sum(request.num_tokens for request in tracker.held.requests[:1])
        if running.tokens:
            context = running.context_tokens / (len(batch) - len(prompts))
        each = StepLoad(1 + self.scheduler.num_spec_tokens, 0, context)
        most_running, most_started = tracker.pacer.running_limits(now, chat, each)
        while self._generates and len(batch) > most_running:
            self._preempt(batch[-1])
        if self._generates:
            self._slots = min(self._slots, most_started - len(tracker.held.released))

        room = self.scheduler.max_num_scheduled_tokens - int(chat.tokens + running.tokens)
        # While a prompt is being read there is no room, and the pacer only hears of the step.
        room = 0 if prompts else room
        for candidate in tracker.pacer.plan(now, chat, self._candidates(now), room).chosen:
            self._pieces[candidate.request] = candidate.tokens
            tracker.held.release(candidate.request)
        return batch

    def _give_way(self, chat: StepLoad, arriving: list[Any]) -> None:
        batch, kv = self._batch, self._kv
        was_full, self._was_full = self._was_full, False
        if chat.prefill_tokens:
            # A running prompt gets its tokens, and its place in the encoder's cache, first.
            for request in list(filter(is_prefill, batch)):
                self._preempt(request)
        if not (arriving and batch):
            return
        if was_full and not kv.freed_soon:
            # The estimate below was too low.
            self._preempt(batch[-1])
        needed = sum(kv.blocks(r.num_tokens - r.num_computed_tokens) for r in arriving)
        while batch and kv.free + kv.freed_soon < needed:
            self._preempt(batch[-1])

    def _candidates(self, now: float) -> Iterator[BatchCandidate]:
        admission, settings = self._open_admission(), self.tracker.pacer.settings
        waiting = admission.ready(self.tracker.held.requests)
        for _, prompts in groupby(waiting, attrgetter("priority")):
            for request in self._passing.order(now, prompts, settings):
                if (cached := admission.admit(request)) is not None:
                    tokens = request.num_tokens - cached
                    yield BatchCandidate(
                        request, tokens, cached, decodes=False, least_tokens=tokens
                    )

    def _free_blocks_for(self, request: Any) -> bool:
        # vLLM may have put any running request in the step by now, so victims wait for the next.
        self._was_full = True
        if request in self._pieces:
            self._close_admission()
        return False
