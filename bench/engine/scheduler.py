"""vLLM's scheduler, one step at a time. Pure: the caller owns the clock.

    engine.submit(sequence, now)
    while (start := engine.next_start(now)) is not None:
        now = engine.begin(start)   # when the step will end; submit and abort as you like till then
        step = engine.finish()

Every decoding sequence gets a token in each step. What is left of the token budget goes to the
unfinished prefill, then to the head of the waiting queue while it has a slot and its whole prompt
fits. Only a running sequence that needs a block preempts another.

An asynchronous engine schedules a step when the one before it begins. So a step that follows
another knows only of the arrivals and aborts that had come by then.
"""

import heapq
from collections import deque
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import NamedTuple

from bench.engine.cache import KVCache
from bench.engine.profiles import Profile
from bench.engine.sequence import Sequence, State, StepCount
from workers.governor.signals import EngineSample


class Step(NamedTuple):
    ended_at: float
    decoded: tuple[Sequence, ...]
    """Each got one more token. The same tuple comes back until its members change."""
    prefilled: list[Sequence]
    """Each got its first token (none if it generates nothing), or its first since a preemption."""
    finished: list[Sequence]
    """Those of both kinds that are complete."""


@dataclass(slots=True)
class Counters:
    """They move when vLLM's do: at the end of a step, and a prompt only with its first token."""

    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    generated_tokens: int = 0
    prompt_tokens: int = 0
    computed_prompt_tokens: int = 0
    cache_queries: int = 0
    cache_hits: int = 0
    preemptions: int = 0
    first_tokens: int = 0
    first_token_seconds: float = 0.0
    token_gaps: int = 0
    token_gap_seconds: float = 0.0
    finished: int = 0
    finished_tpot_seconds: float = 0.0
    steps: int = 0
    """Only steps with an output count."""


class Engine:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.slowness = 1.0
        """Multiplies the duration of each step from now on."""
        self.counters = Counters()
        self._cache = KVCache(profile.kv_tokens, profile.block_size, profile.prefix_caching)
        self._arrivals = count()
        self._arriving: deque[Sequence] = deque()
        self._queue: list[tuple[tuple[int, int], Sequence]] = []
        self._waiting = 0
        self._prefilling: list[Sequence] = []

        self._steps = StepCount()
        self._decoding: dict[Sequence, None] = {}
        self._decoded: tuple[Sequence, ...] | None = ()
        self._context = 0
        self._growing = [0] * profile.block_size
        """How many decoding sequences need a new block, by step number modulo the block size."""
        self._finishing: dict[int, list[Sequence]] = {}

        self._ends_at: float | None = None
        self._began_at = self._last_ended_at = 0.0
        self._random = Random(0)
        self._attended = 0
        self._aborted: list[Sequence] = []
        self._aborted_late: list[int] = []
        """The lengths of aborted sequences that were already in the next step."""
        self._queries = self._hits = self._preemptions = 0

    def submit(self, sequence: Sequence, now: float) -> None:
        """`now` is when the request is sent, and never earlier than at the last call."""
        needed = self._cache.blocks_for(sequence.prompt_tokens + sequence.output_tokens)
        if sequence.prompt_tokens < 1 or needed > self._cache.blocks:
            raise ValueError(
                f"a sequence of {sequence.prompt_tokens} + {sequence.output_tokens} tokens needs "
                f"a prompt and has to fit a KV cache of {self.profile.kv_tokens}"
            )
        priority = sequence.priority if self.profile.priority_scheduling else 0
        sequence.rank = (priority, next(self._arrivals))
        sequence.sent_at = now
        self._arriving.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        """As when its connection closes: a step under way still pays for it, to no effect."""
        if self._ends_at is not None and sequence.state in (State.PREFILLING, State.DECODING):
            self._aborted.append(sequence)
        elif sequence.state is not State.FINISHED:
            self._withdraw(sequence, State.ABORTED)
            if self._ends_at is None:
                self._read_gauges()

    def next_start(self, now: float) -> float | None:
        """When the next step can begin; None if there is nothing to do."""
        if self._has_work():
            return now
        while self._arriving and self._arriving[0].state is State.ABORTED:
            self._arriving.popleft()
        if self._arriving:
            return max(now, self._arriving[0].sent_at + self.profile.arrival_seconds)
        return None

    def begin(self, now: float) -> float:
        """Schedule a step, and return when it ends."""
        overlapped = self._may_overlap() and now == self._last_ended_at > 0
        if overlapped:
            self._receive(self._began_at, now)
            overlapped = self._has_work()
        if not overlapped:
            self._receive(now, now)
            self._aborted_late.clear()

        self._attended = 0
        self._began_at, self._ends_at = now, now + self._run(now, overlapped)
        self._aborted_late.clear()
        return self._ends_at

    def finish(self) -> Step:
        """End the step that `begin` scheduled."""
        now, counters = self._ends_at, self.counters
        assert now is not None, "no step is under way"
        self._ends_at = None
        self._steps.value += 1
        self._context += len(self._decoding)
        while self._aborted:
            sequence = self._aborted.pop()
            unseen = sequence.state is State.DECODING
            self._withdraw(sequence, State.ABORTED)
            sequence.offset -= unseen
            self._aborted_late += [sequence.length] * unseen

        if self._decoded is None:
            self._decoded = tuple(self._decoding)
        step = Step(now, self._decoded, [], self._finishing.pop(self._steps.value, []))
        counters.generated_tokens += len(step.decoded)
        counters.token_gaps += len(step.decoded)
        counters.token_gap_seconds += len(step.decoded) * (now - self._last_ended_at)
        self._last_ended_at = now
        for sequence in step.finished:
            self._withdraw(sequence, State.FINISHED)
        if self._prefilling:
            for sequence in [s for s in self._prefilling if s.computed == s.length]:
                self._end_prefill(sequence, step)
        for sequence in step.finished:
            decoding_s = now - (sequence.first_token_at or now)
            counters.finished += 1
            counters.finished_tpot_seconds += decoding_s / max(1, sequence.output_tokens - 1)
        counters.steps += bool(step.decoded or step.prefilled)
        counters.cache_queries, counters.cache_hits = self._queries, self._hits
        counters.preemptions = self._preemptions
        self._read_gauges()
        return step

    def sample(self) -> EngineSample:
        """What `/metrics` would say now."""
        counters = self.counters
        return EngineSample(
            running=counters.running,
            waiting=counters.waiting,
            kv_usage=counters.kv_usage,
            generated_tokens=counters.generated_tokens,
            prompt_tokens=counters.prompt_tokens,
            computed_tokens=counters.computed_prompt_tokens,
            admitted_tokens=counters.cache_queries - counters.cache_hits,
            first_tokens=counters.first_tokens,
            first_token_seconds=counters.first_token_seconds,
            token_gaps=counters.token_gaps,
            token_gap_seconds=counters.token_gap_seconds,
            finished=counters.finished,
            finished_tpot_seconds=counters.finished_tpot_seconds,
            steps=counters.steps,
            started_at=0.0,
            block_size=self.profile.block_size,
            kv_tokens=self._cache.blocks * self.profile.block_size,
            prefix_caching=self.profile.prefix_caching,
        )

    def _has_work(self) -> bool:
        return bool(self._decoding or self._prefilling or self._waiting)

    def _may_overlap(self) -> bool:
        return self.profile.asynchronous

    def _receive(self, until: float, now: float) -> None:
        arriving = self._arriving
        while arriving and arriving[0].sent_at + self.profile.arrival_seconds <= until:
            sequence = arriving.popleft()
            if sequence.state is State.ARRIVING:
                self._enqueue(sequence)

    def _run(self, now: float, overlapped: bool) -> float:
        """Choose the content of a step, and return the time that it takes."""
        return self._duration(self._schedule(now, self.profile.max_step_tokens), overlapped)

    def _duration(self, prefill_tokens: int, overlapped: bool) -> float:
        profile, late = self.profile, self._aborted_late
        decoding, context = len(self._decoding) + len(late), self._context + sum(late)
        seconds = profile.duration(prefill_tokens, decoding, context, self._attended)
        seconds *= self._random.lognormvariate(0, profile.noise) if profile.noise else 1.0
        return (seconds + (0.0 if overlapped else profile.host_seconds)) * self.slowness

    def _schedule(self, now: float, most_tokens: int) -> int:
        """Returns the step's prefill tokens."""
        phase = self._steps.value % self.profile.block_size
        preempted = self._make_room(phase, most_tokens)
        self._cache.allocate(self._growing[phase])
        budget = left = most_tokens - len(self._decoding)
        for sequence in self._prefilling:
            left -= self._prefill(sequence, left)
        if self._waiting and not preempted:
            left = self._admit(left, now)
        return budget - left

    def _read_gauges(self) -> None:
        self.counters.running = len(self._decoding) + len(self._prefilling)
        self.counters.waiting = self._waiting
        self.counters.kv_usage = 1 - self._cache.free / self._cache.blocks

    def _enqueue(self, sequence: Sequence) -> None:
        sequence.state = State.WAITING
        self._waiting += 1
        heapq.heappush(self._queue, (sequence.rank, sequence))

    def _make_room(self, phase: int, most_tokens: int) -> bool:
        """Preempt until all that runs has its blocks for this step. Says whether any was."""
        cache, before = self._cache, self._preemptions
        while True:
            needed = self._growing[phase]
            for sequence in self._prefilling:
                budget = most_tokens - len(self._decoding)
                upto = min(sequence.length, sequence.computed + budget)
                needed += cache.blocks_for(upto) - cache.blocks_for(sequence.computed)
            if needed <= cache.free:
                return self._preemptions > before
            self._preempt(max(self._running(), key=lambda s: s.rank))

    def _running(self) -> list[Sequence]:
        return [*self._decoding, *self._prefilling]

    def _preempt(self, victim: Sequence) -> None:
        if victim.state is State.DECODING:
            victim.preempted_token_at = self._last_ended_at
        self._withdraw(victim, State.WAITING)
        self._enqueue(victim)
        self._preemptions += 1

    def _admit(self, budget: int, now: float) -> int:
        cache = self._cache
        slots = self.profile.max_sequences - len(self._decoding) - len(self._prefilling)
        while self._waiting and budget > 0 and slots:
            sequence = self._queue[0][1]
            if sequence.state is State.ABORTED:
                heapq.heappop(self._queue)
                continue
            hit, in_use = cache.look_up(sequence)
            if cache.blocks_for(sequence.length) - in_use > cache.free:
                break
            heapq.heappop(self._queue)
            self._waiting -= 1
            slots -= 1
            if sequence.scheduled_at is None:
                sequence.scheduled_at, sequence.cached_tokens = now, hit
                if self.profile.prefix_caching:
                    self._queries += sequence.prompt_tokens
                    self._hits += hit
            cache.attach(sequence, hit)
            sequence.state, sequence.computed = State.PREFILLING, hit
            self._prefilling.append(sequence)
            budget -= self._prefill(sequence, budget)
        return budget

    def _prefill(self, sequence: Sequence, budget: int) -> int:
        cache, before = self._cache, sequence.computed
        sequence.computed = min(sequence.length, before + budget)
        cache.allocate(cache.blocks_for(sequence.computed) - cache.blocks_for(before))
        cache.share(sequence, sequence.computed)
        self._attended += (sequence.computed**2 - before**2) // 2
        return sequence.computed - before

    def _end_prefill(self, sequence: Sequence, step: Step) -> None:
        counters = self.counters
        step.prefilled.append(sequence)
        if sequence.first_token_at is None:
            sequence.first_token_at = step.ended_at
            counters.first_tokens += 1
            counters.first_token_seconds += step.ended_at - sequence.sent_at
            counters.prompt_tokens += sequence.prompt_tokens
            counters.computed_prompt_tokens += sequence.prompt_tokens - sequence.cached_tokens
        else:
            counters.token_gaps += 1
            counters.token_gap_seconds += step.ended_at - sequence.preempted_token_at
        if sequence.output_tokens:
            sequence.offset += 1
            counters.generated_tokens += 1
        if sequence.generated == sequence.output_tokens:
            self._withdraw(sequence, State.FINISHED)
            step.finished.append(sequence)
            return

        self._prefilling.remove(sequence)
        self._start_decoding(sequence)

    def _start_decoding(self, sequence: Sequence) -> None:
        sequence.state, sequence.steps = State.DECODING, self._steps
        sequence.offset -= self._steps.value
        self._decoding[sequence] = self._decoded = None
        self._context += sequence.length
        self._growing[self._phase(sequence)] += 1
        self._finishing.setdefault(sequence.output_tokens - sequence.offset, []).append(sequence)

    def _phase(self, sequence: Sequence) -> int:
        return (self._steps.value - (sequence.length - 1)) % self.profile.block_size

    def _stop_decoding(self, sequence: Sequence) -> None:
        del self._decoding[sequence]
        self._decoded = None
        self._context -= sequence.length
        self._growing[self._phase(sequence)] -= 1
        if due := self._finishing.get(sequence.output_tokens - sequence.offset):
            due.remove(sequence)
        sequence.offset, sequence.steps = sequence.generated, None
        sequence.computed = sequence.length - 1

    def _withdraw(self, sequence: Sequence, state: State) -> None:
        if sequence.state is State.WAITING:
            self._waiting -= 1
        elif sequence.state is State.PREFILLING:
            self._prefilling.remove(sequence)
            self._release(sequence)
        elif sequence.state is State.DECODING:
            self._stop_decoding(sequence)
            self._release(sequence)
        sequence.state = state

    def _release(self, sequence: Sequence) -> None:
        self._cache.release(sequence, sequence.computed)
