"""Pacing in full: the stock scheduler sees only chat and the batch work that fits in the step.

The other batch requests sit the step out, and keep their KV and their slot.
"""

import heapq
from bisect import bisect_right
from collections.abc import Iterator
from itertools import filterfalse, islice
from math import ceil
from operator import attrgetter
from typing import Any

from vllm.v1.request import RequestStatus

from slackwater_vllm.engine.pieces import CUT_FLAG, CUT_METHOD, Pieces
from slackwater_vllm.engine.selection import AdmissionRoom, Selector, drafts_of, is_prefill, patch
from slackwater_vllm.engine.tracker import Tracker
from slackwater_vllm.policy import BatchCandidate, StepLoad

# Decodes are priced in groups of this size, since one by one they would be most of our time.
_DECODE_GROUP = 128
# A prompt that vLLM has left out of so many steps in a row is taken to be blocked.
_MOST_STALLS = 3

_priority = attrgetter("priority")


class FullSelector(Selector):
    def __init__(self, scheduler: Any, config: Any, tracker: Tracker) -> None:
        super().__init__(scheduler, config, tracker)
        self._cutter = Pieces(scheduler, config, recurrent=self._kv.recurrent_groups > 0)
        self._shown: list[Any] = []
        """The running batch requests that are in the step."""
        self._stalls = 0
        self._was_asked = False

    def end(self, output: Any) -> None:
        scheduler, scheduled = self.scheduler, output.num_scheduled_tokens
        if scheduler.running == self._chats + self._shown:
            self._remember_running()
        else:
            scheduler.running += self._hidden()
        super().end(output)
        if any(request.request_id in scheduled for request in self._pieces):
            self._stalls = 0
            if not self._was_asked:
                raise RuntimeError(f"schedule() no longer calls {CUT_METHOD}")
        elif self._pieces:
            self._stalls += 1

    def _choose(self, chat: StepLoad, arriving: list[Any]) -> list[Any]:
        scheduler, tracker = self.scheduler, self.tracker
        if chat.prefill_tokens and any(map(_reads_media, [*self._chats, *arriving])):
            self._free_encoder_cache(spared=None)
        elif self._stalls >= _MOST_STALLS:
            self._stalls = 0
            self._free_encoder_cache(spared=next(iter(self._pieces), None))
            self._close_admission()

        now, room = tracker.clock(), scheduler.max_num_scheduled_tokens - int(chat.tokens)
        if tracker.held.paused and not self._chats:
            # The pause waits for these, and no chat can start before it ends.
            chosen = list(self._candidates(now))
        else:
            chosen = tracker.pacer.plan(now, chat, self._candidates(now), room).chosen
        self._shown, self._pieces = [], {}
        for request, tokens, _, decodes, least in chosen:
            if decodes:
                self._shown += request[: tokens // least]
            else:
                self._pieces[request] = tokens
        for request in self._pieces:
            if request.status == RequestStatus.RUNNING:
                self._shown.append(request)
            else:
                tracker.held.release(request)

        if scheduler.num_spec_tokens:
            # A model runner keeps drafts for one step only.
            for request in set(filter(drafts_of, self._batch)).difference(self._shown):
                request.spec_token_ids = []
        if self._pieces:
            self._set_pieces()
        return self._shown

    def _set_pieces(self) -> None:
        pieces, cutter, self._was_asked = self._pieces, self._cutter, False

        def cut(request: Any, tokens: int, *hits: int) -> int:
            if request not in pieces:
                return cutter.stock(request, tokens, *hits)
            self._was_asked = True
            return self._guarded(cutter.cut, request, pieces[request], tokens, *hits) or 0

        patch(self.scheduler, CUT_FLAG, True, self._undo)
        patch(self.scheduler, CUT_METHOD, cut, self._undo)

    def _candidates(self, now: float) -> Iterator[BatchCandidate]:
        """By priority. Within one, decodes come before prompts."""
        running, waiting = self._batch, self.tracker.held.requests
        admission, ran, waited = None, 0, 0
        while heads := running[ran : ran + 1] + waiting[waited : waited + 1]:
            priority = min(map(_priority, heads))
            runs = bisect_right(running, priority, key=_priority)
            waits = bisect_right(waiting, priority, key=_priority)
            started: list[Any] = []
            for at in range(ran, runs, _DECODE_GROUP):
                group = running[at : min(at + _DECODE_GROUP, runs)]
                load, prompts = self._split(group)
                if prompts:
                    started += prompts
                    group = list(filterfalse(is_prefill, group))
                if load.tokens:
                    each = ceil(load.tokens / len(group))
                    yield BatchCandidate(
                        group, each * len(group), int(load.context_tokens), True, each
                    )
            if started or (waits > waited and self._slots > 0):
                admission = admission or self._open_admission()
                ready = admission.ready(islice(waiting, waited, waits))
                yield from self._prompts(now, iter(heapq.merge(started, ready)), admission)
            ran, waited = runs, waits

    def _prompts(
        self, now: float, prompts: Iterator[Any], room: AdmissionRoom
    ) -> Iterator[BatchCandidate]:
        budget = self.scheduler.max_num_scheduled_tokens
        for request in self._passing.order(now, prompts, self.tracker.pacer.settings):
            cached = 0 if request.status == RequestStatus.RUNNING else room.admit(request)
            if cached is not None:
                computed = request.num_computed_tokens + cached
                tokens = request.num_tokens - computed
                least = self._cutter.cut(request, 1, min(tokens, budget), cached)
                yield BatchCandidate(request, tokens, computed, False, max(least, 1))

    def _hidden(self) -> list[Any]:
        return list(filterfalse(set(self._shown).__contains__, self._batch))

    def _free_blocks_for(self, request: Any) -> bool:
        if request in self._pieces and request.status != RequestStatus.RUNNING:
            self._close_admission()
        elif hidden := self._hidden():
            self._preempt(hidden[-1])
            return True
        return False

    def _free_encoder_cache(self, spared: Any) -> None:
        """A half-read prompt holds its images there, while it waits for a more urgent one."""
        for request in [r for r in self._batch if r is not spared and _reads_media(r)]:
            self._preempt(request)


def _reads_media(request: Any) -> bool:
    return bool(
        request.has_encoder_inputs
        and (request.status != RequestStatus.RUNNING or request.is_prefill_chunk)
    )
