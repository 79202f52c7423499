"""Ways to send a batch: the arms of a benchmark."""

from __future__ import annotations

from bisect import insort
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from app.contract.policy import Policy
from app.gateway.signals import ChatEvent
from bench.arms import BATCH_PRIORITY
from bench.engine import PluginEngine, Sequence, Step
from bench.workloads import BatchShape
from workers.governor import Pacing
from workers.governor.signals import EngineSample
from workers.governor.work import Ending, Pause, Slice, Work

if TYPE_CHECKING:
    from bench.virtual.world import World


# What HTTP and Redis would cost, in seconds. An abort travels as long as a request does.
REPLY_DELAY = 0.002
SCRAPE_DELAY = 0.003  # each way
GATEWAY_DELAY = 0.001
TICK = 0.05


class Sender:
    wasted_tokens = 0
    world: World

    def start(self, world: World) -> None:
        self.world = world

    def stepped(self, step: Step) -> None:
        """The engine has finished a step."""

    def chat(self, event: ChatEvent) -> None:
        """A gateway would know this now."""


class NoBatch(Sender):
    """Chat alone."""


class Fixed(Sender):
    """So many requests at once, at batch priority."""

    def __init__(self, batch: BatchShape, limit: int, seed: int = 0) -> None:
        self._lines = batch.lines(seed)
        self._limit = limit
        self._open = 0

    def start(self, world: World) -> None:
        super().start(world)
        self._fill()

    def stepped(self, step: Step) -> None:
        for sequence in step.finished:
            if sequence.owner is self:
                self.world.harvest(sequence.prompt_tokens, sequence.output_tokens)
                self._open -= 1
                self._answered()
        self._fill()

    def _answered(self) -> None:
        pass

    def _fill(self) -> None:
        while self._open < self._limit:
            self._open += 1
            content = ((object(), None),)
            self.world.submit(Sequence(*next(self._lines), BATCH_PRIORITY, content, owner=self))


class ErrorBackoff(Fixed):
    """One more after each answer, and fewer only after an error. vLLM queues, and gives none."""

    def __init__(self, batch: BatchShape, most: int, seed: int = 0) -> None:
        super().__init__(batch, 1, seed)
        self._most = most

    def _answered(self) -> None:
        self._limit = min(self._limit + 1, self._most)


@dataclass(eq=False, slots=True)
class Line:
    position: int
    work: Work
    output_tokens: int
    """The governor never sees this."""
    sequence: Sequence | None = None
    slicing: bool = False


class Governed(Sender):
    """Does what the governor says, as the dispatcher does, and tells it only what HTTP would."""

    def __init__(
        self,
        batch: BatchShape,
        policy: Policy | None = None,
        seed: int = 0,
        *,
        gateway: bool = False,
        metrics: bool = True,
        streams: bool = True,
        learned: dict[str, Any] | None = None,
    ) -> None:
        self.governor = Pacing(policy or Policy(), learned)
        self.gateway, self.metrics = gateway, metrics
        self.scrapes_fail = False
        self._resumable, self._streams = batch.resumable and streams, streams
        self._lines = enumerate(batch.lines(seed))
        self._waiting: list[Line] = []
        self._by_work: dict[Work, Line] = {}

    def start(self, world: World) -> None:
        super().start(world)
        if world.engine.profile.plugin:
            self._streams = self._resumable = False
        self._ask()
        self._tick()

    def stepped(self, step: Step) -> None:
        self.world.clock.after(REPLY_DELAY, self._hear, step)

    def chat(self, event: ChatEvent) -> None:
        if self.gateway:
            self.world.clock.after(GATEWAY_DELAY, self._told, event)

    def _told(self, event: ChatEvent) -> None:
        self.governor.saw_chat(self.world.clock.now, event)
        self._decide()

    def _tick(self) -> None:
        self._decide()
        self.wasted_tokens = self.governor.status().wasted_tokens
        self.world.clock.after(TICK, self._tick)

    def _ask(self) -> None:
        self.world.clock.after(SCRAPE_DELAY, self._render, self.world.clock.now)

    def _render(self, asked_at: float) -> None:
        sample = self.world.engine.sample() if self.metrics else None
        self.world.clock.after(SCRAPE_DELAY, self._read, sample, asked_at)

    def _read(self, sample: EngineSample | None, asked_at: float) -> None:
        if not self.scrapes_fail:
            self.governor.saw_metrics(self.world.clock.now, sample, asked_at)
            self._tell_plugin()
            self._decide()
        self.world.clock.after(self.governor.poll_interval, self._ask)

    def _tell_plugin(self) -> None:
        engine, settings = self.world.engine, self.governor.settings_to_send
        if settings and isinstance(engine, PluginEngine):
            engine.pacer.configure(settings)
            self.world.submit(Sequence(1, 1, settings.batch_priority))

    def _hear(self, step: Step) -> None:
        now, saw_tokens = self.world.clock.now, self.governor.saw_tokens
        if self._streams:
            for sequence in (*step.decoded, *step.prefilled):
                line = sequence.owner
                if line and line.sequence is sequence and not line.slicing:
                    saw_tokens(now, line.work, 1)
        for sequence in step.finished:
            line = sequence.owner
            if not line or line.sequence is not sequence:
                continue
            if line.slicing:
                self.governor.ended(now, line.work, Ending.DONE)
                self._put_back(line)
            else:
                self.governor.ended(now, line.work, Ending.DONE, line.output_tokens)
                self.world.harvest(line.work.prompt_tokens, line.output_tokens)
                del self._by_work[line.work]
        if step.prefilled or step.finished:
            self._decide()

    def _decide(self) -> None:
        world, waiting = self.world, self._waiting
        for _ in range(self.governor.claim_size - len(waiting)):
            waiting.append(self._next_line())
        for action in self.governor.decide(world.clock.now, (line.work for line in waiting)):
            work = action.work
            line = self._by_work[work]
            if isinstance(action, Pause):
                world.clock.after(
                    world.engine.profile.arrival_seconds, world.engine.abort, line.sequence
                )
                self._put_back(line)
                continue
            waiting.remove(line)
            line.slicing = isinstance(action, Slice)
            lengths = (
                (action.upto, 1)
                if isinstance(action, Slice)
                else (work.prompt_tokens + work.generated, line.output_tokens - work.generated)
            )
            line.sequence = Sequence(*lengths, BATCH_PRIORITY, ((line.position, None),), owner=line)
            world.submit(line.sequence)

    def _next_line(self) -> Line:
        position, (prompt_tokens, output_tokens) = next(self._lines)
        work = Work(prompt_tokens, streams=self._streams, resumable=self._resumable, sliceable=True)
        line = self._by_work[work] = Line(position, work, output_tokens)
        return line

    def _put_back(self, line: Line) -> None:
        line.sequence = None
        insort(self._waiting, line, key=lambda other: other.position)
