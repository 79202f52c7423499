"""The simulated engine with the plugin's own policy in it. This is its `slackwater_vllm.engine`."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby, takewhile
from math import inf
from operator import attrgetter

from bench.engine.profiles import Profile
from bench.engine.scheduler import Engine, Step
from bench.engine.sequence import Sequence, State
from slackwater_vllm.policy import KV_RESERVE, BatchCandidate, Pacer, Passing, StepLoad
from slackwater_vllm.report import BUCKET_SECONDS
from workers.engines.vllm.plugin_metrics import plugin_sample
from workers.governor.signals import EngineSample, Histogram, PluginSample

_rank = attrgetter("rank")


def engine_for(profile: Profile, now: float = 0.0) -> Engine:
    return PluginEngine(profile, now) if profile.plugin else Engine(profile)


class PluginEngine(Engine):
    def __init__(self, profile: Profile, now: float = 0.0) -> None:
        super().__init__(profile)
        self.pacer = Pacer(now)
        self._latencies = {"ttft": Histogram(), "tpot": Histogram()}
        self._chats: dict[Sequence, None] = {}
        self._resident: list[Sequence] = []
        """Batch sequences that hold KV, the most urgent first."""
        self._queued: list[Sequence] = []
        self._served: set[Sequence] = set()
        self._pieces: dict[Sequence, int] = {}
        self._passing = Passing(self._tokens_left)
        self._schedules = 0
        self._empty = self._sleeps = False

    def sample(self) -> EngineSample:
        return replace(super().sample(), plugin=self._plugin_sample())

    def finish(self) -> Step:
        step = super().finish()
        if not self._empty:
            self.pacer.step_ended(step.ended_at)
        for sequence in step.prefilled:
            if sequence in self._chats and sequence.first_token_at == step.ended_at:
                self.pacer.chat_admitted(sequence.cached_tokens)
                self.pacer.chat_answered(sequence, step.ended_at)
        for sequence in [chat for chat in self._chats if chat.state in _ENDED]:
            del self._chats[sequence]
            self.pacer.chat_ended(sequence, step.ended_at, sequence.generated)
        return step

    def _plugin_sample(self) -> PluginSample:
        if not self._schedules:
            return PluginSample()
        batch_requests = len(self._resident) + len(self._queued)
        report = self.pacer.report(self._last_ended_at, batch_requests, self._schedules)
        for name, samples in report.latencies.items():
            for seconds in samples:
                bucket = bisect_left(BUCKET_SECONDS, seconds)
                buckets = tuple(float(n == bucket) for n in range(len(BUCKET_SECONDS) + 1))
                self._latencies[name] += Histogram(buckets, seconds)
        return plugin_sample([report.gauges], **self._latencies)

    def _has_work(self) -> bool:
        chats = any(chat.state is not State.ARRIVING for chat in self._chats)
        return chats or bool(self._resident or self._queued)

    def _may_overlap(self) -> bool:
        return super()._may_overlap() and not (self.pacer.steps_singly or self._empty)

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence in self._chats:
            super()._enqueue(sequence)
        else:
            sequence.state = State.QUEUED
            insort(self._queued, sequence, key=_rank)

    def _receive(self, until: float, now: float) -> None:
        # The plugin hears of a chat between two steps, even if the next one is already scheduled.
        for sequence in self._arriving:
            if sequence.sent_at + self.profile.arrival_seconds > now:
                break
            is_chat = sequence.priority < self.pacer.settings.batch_priority
            if is_chat and sequence.state is State.ARRIVING and sequence not in self._chats:
                self._chats[sequence] = None
                self.pacer.chat_arrived(sequence, now, sequence.sent_at, sequence.prompt_tokens)
        super()._receive(until, now)

    def _run(self, now: float, overlapped: bool) -> float:
        if self._sleeps:
            self._sleeps, self._empty = False, True
            self._serve([])
            return self.profile.sleep_seconds
        self._schedules += 1
        self._make_room_for_chat()
        decoding = [chat for chat in self._chats if chat.state is State.DECODING]
        prefills = [chat for chat in self._chats if chat.state in (State.WAITING, State.PREFILLING)]
        context = sum(chat.length for chat in decoding)
        wanted = StepLoad(len(decoding), sum(chat.length for chat in prefills), context)
        most = self.profile.max_step_tokens
        work = self.pacer.plan(now, wanted, self._candidates(now), most - int(wanted.tokens))

        self._pieces = {piece.request: piece.tokens for piece in work.chosen if not piece.decodes}
        self._serve([piece.request for piece in work.chosen])
        tokens = self._schedule(now, len(decoding) + work.tokens if work.chosen else most)
        self._requeue_refused()

        self._empty = not (tokens or self._decoding)
        if self._empty:
            return self.profile.sleep_seconds
        # Chat's prefill and batch work are never in one step.
        prefill = StepLoad(0, tokens, 0, self._attended)
        chat = StepLoad(len(decoding), 0, context)
        batch = StepLoad(len(self._decoding) - len(decoding), 0, self._context - context)
        chat, batch = (
            (chat, batch.plus(prefill)) if work.chosen else (chat.plus(prefill), StepLoad())
        )
        self.pacer.step_began(now, chat, batch, len(self._served), overlapped)
        self._sleeps = self.profile.asynchronous and self.pacer.steps_singly
        profile, sequences = self.profile, len(self._decoding) + len(self._prefilling)
        own = profile.plugin_step_seconds + profile.plugin_sequence_seconds * sequences
        return self._duration(tokens, overlapped) + own

    def _prefill(self, sequence: Sequence, budget: int) -> int:
        return super()._prefill(sequence, min(budget, self._pieces.get(sequence, budget)))

    def _candidates(self, now: float) -> Iterator[BatchCandidate]:
        cache, taken = self._cache, len(self._resident) + len(self._chats)
        free = cache.free - KV_RESERVE * cache.blocks
        if self._resident:
            free = min(free, self._spare_kv_tokens() / self.profile.block_size)
        merged = heapq.merge(self._resident, self._queued, key=lambda one: one.rank[0])
        for level in (group for _, group in groupby(merged, lambda one: one.rank[0])):
            started: list[Sequence] = []
            queued: Iterable[Sequence] = ()
            for sequence in level:
                if sequence.state is State.QUEUED:
                    queued = chain([sequence], level)
                    break
                if sequence.state is State.DECODING or self._is_held_decode(sequence):
                    yield BatchCandidate(sequence, 1, sequence.length, decodes=True)
                else:
                    started.append(sequence)
            # It reads `free` as that is when the next one is asked for.
            queued = takewhile(lambda _: free > -inf, queued)  # noqa: B023
            prompts = heapq.merge(started, queued, key=_rank)
            for sequence in self._passing.order(now, iter(prompts), self.pacer.settings):
                computed = sequence.computed
                if sequence.state is State.QUEUED:
                    free -= cache.blocks_for(sequence.length)
                    if taken >= self.profile.max_sequences or (free < 0 and taken):
                        free = -inf
                        continue
                    taken, computed = taken + 1, cache.look_up(sequence)[0]
                yield BatchCandidate(sequence, sequence.length - computed, computed, decodes=False)

    @staticmethod
    def _tokens_left(sequence: Sequence) -> int:
        return sequence.length - (0 if sequence.state is State.QUEUED else sequence.computed)

    def _serve(self, chosen: list[Sequence]) -> None:
        """Put these in the step, and take all other batch work out."""
        before, self._served = self._served, set(chosen)
        for sequence in before - self._served:
            if sequence.state is State.DECODING:
                self._stop_decoding(sequence)
            else:
                self._prefilling.remove(sequence)
            sequence.state = State.HELD
        for sequence in [new for new in chosen if new not in before]:
            if self._is_held_decode(sequence):
                self._start_decoding(sequence)
            elif sequence.state is State.HELD:
                sequence.state = State.PREFILLING
                self._prefilling.append(sequence)
            else:
                self._queued.remove(sequence)
                insort(self._resident, sequence, key=_rank)
                super()._enqueue(sequence)

    def _requeue_refused(self) -> None:
        if self._served and self._waiting:
            self._queue.clear()
            for sequence in [served for served in self._served if served.state is State.WAITING]:
                self._withdraw(sequence, State.WAITING)
                self._enqueue(sequence)

    def _make_room_for_chat(self) -> None:
        cache = self._cache
        waiting = [chat for chat in self._chats if chat.state is State.WAITING]
        blocks = sum(cache.blocks_for(chat.length) + 1 for chat in waiting) + len(self._chats)
        while (
            waiting
            and self._resident
            and (
                len(self._resident) + len(self._chats) > self.profile.max_sequences
                or cache.free < blocks
            )
        ):
            self._preempt(self._resident[-1])
        if (
            len(self._resident) > 1
            and self._spare_kv_tokens() < -KV_RESERVE * self.profile.kv_tokens
        ):
            self._preempt(self._resident[-1])

    def _spare_kv_tokens(self) -> float:
        if self.pacer.kv_share == 1:
            return inf
        held = sum(sequence.length for sequence in self._resident)
        return self.pacer.kv_share * self.profile.kv_tokens - held

    def _running(self) -> list[Sequence]:
        return super()._running() + [
            sequence for sequence in self._resident if sequence.state is State.HELD
        ]

    def _withdraw(self, sequence: Sequence, state: State) -> None:
        if sequence.state is State.QUEUED:
            self._queued.remove(sequence)
        elif sequence.state is not State.ARRIVING and sequence not in self._chats:
            if sequence.state is State.HELD:
                self._release(sequence)
            if sequence.state is not State.ABORTED:
                self._resident.remove(sequence)
            self._served.discard(sequence)
        super()._withdraw(sequence, state)

    def _release(self, sequence: Sequence) -> None:
        self._cache.release(sequence, sequence.computed, evict_first=sequence not in self._chats)

    def _read_gauges(self) -> None:
        super()._read_gauges()
        self.counters.running += len(self._resident) - len(self._served)

    @staticmethod
    def _is_held_decode(sequence: Sequence) -> bool:
        caught_up = sequence.generated > 0 and sequence.computed == sequence.length - 1
        return sequence.state is State.HELD and caught_up


_ENDED = (State.FINISHED, State.ABORTED)
