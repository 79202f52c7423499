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
from workers.experiment import Switchback
from workers.governor.signals import EngineSample
from workers.governor.work import Close, Ending, Work
from workers.pacing import Pacing

if TYPE_CHECKING:
    from bench.virtual.world import World


# What HTTP and Redis would cost, in seconds. An abort travels as long as a request does.
REPLY_DELAY = 0.002
SCRAPE_DELAY = 0.003  # each way
GATEWAY_DELAY = 0.001
TICK = 0.05
# Control windows are drawn by the time, so each seed starts at another.
_UNIX_TIME = 1_000_003.0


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
        learned: dict[str, Any] | None = None,
        control_windows: bool = True,
    ) -> None:
        policy, self.unix_offset = policy or Policy(), _UNIX_TIME * (1 + seed)
        self.governor = (
            Switchback(policy, learned, unix_offset=self.unix_offset, signs_settings=True)
            if control_windows
            else Pacing(policy, learned)
        )
        self.gateway, self.metrics = gateway, metrics
        self.scrapes_fail = False
        self._lines = enumerate(batch.lines(seed))
        self._waiting: list[Line] = []
        self._by_work: dict[Work, Line] = {}

    def start(self, world: World) -> None:
        super().start(world)
        self._ask()
        self._tick()

    def stepped(self, step: Step) -> None:
        if step.finished:
            self.world.clock.after(REPLY_DELAY, self._hear, step)

    def chat(self, event: ChatEvent) -> None:
        if self.gateway:
            self.world.clock.after(GATEWAY_DELAY, self._told, event)

    def _told(self, event: ChatEvent) -> None:
        self.governor.saw_chat(self.world.clock.now, event)
        self._decide()

    def _tick(self) -> None:
        self._decide()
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
            engine.pacer.configure(settings, self.unix_offset)
            self.world.submit(Sequence(1, 1, settings.batch_priority))

    def _hear(self, step: Step) -> None:
        for sequence in step.finished:
            if (line := sequence.owner) and line.sequence is sequence:
                tokens = line.work.prompt_tokens, line.output_tokens
                self.governor.ended(self.world.clock.now, line.work, Ending.DONE, *tokens)
                self.world.harvest(*tokens)
                del self._by_work[line.work]
        self._decide()

    def _decide(self) -> None:
        world, waiting = self.world, self._waiting
        for _ in range(self.governor.claim_size - len(waiting)):
            position, (prompt_tokens, output_tokens) = next(self._lines)
            waiting.append(line := Line(position, Work(prompt_tokens), output_tokens))
            self._by_work[line.work] = line
        for action in self.governor.decide(world.clock.now, (line.work for line in waiting)):
            line = self._by_work[action.work]
            if isinstance(action, Close):
                self._close(line)
            else:
                waiting.remove(line)
                lengths, content = (
                    (line.work.prompt_tokens, line.output_tokens),
                    (line.position, None),
                )
                line.sequence = Sequence(*lengths, BATCH_PRIORITY, (content,), owner=line)
                world.submit(line.sequence)

    def _close(self, line: Line) -> None:
        engine, sequence, line.sequence = self.world.engine, line.sequence, None
        assert sequence
        self.world.clock.after(engine.profile.arrival_seconds, self._abort, sequence)
        insort(self._waiting, line, key=lambda other: other.position)

    def _abort(self, sequence: Sequence) -> None:
        self.world.engine.abort(sequence)
        self.wasted_tokens += sequence.generated
