"""One run: an engine, its users, and whatever sends the batch."""

from collections.abc import Iterable

from app.gateway.signals import ChatAnswered, ChatArrived, ChatEnded
from bench.engine import Profile, Sequence, Step, engine_for
from bench.results import ChatTiming, Run
from bench.virtual.clock import Clock
from bench.virtual.senders import Fixed, Sender
from bench.workloads import BatchShape, ChatRequest


class World:
    def __init__(
        self, profile: Profile, chats: Iterable[ChatRequest], sender: Sender, seconds: float
    ) -> None:
        self.clock = Clock()
        self.engine = engine_for(profile)
        self.result = Run(seconds)
        self._sender = sender
        self._timings: list[ChatTiming | None] = []
        self._open: dict[Sequence, int] = {}
        self._stalls: dict[Sequence, float] = {}
        self._stepping = False
        self._last_step_at = 0.0
        for index, chat in enumerate(chats):
            self._timings.append(None)
            self.clock.at(chat.at, self._arrive, index, chat)

    def run(self) -> Run:
        clock, result = self.clock, self.result
        self._sender.start(self)
        clock.run(lambda: clock.now > result.seconds and not self._open)
        result.chats = [timing for timing in self._timings if timing]
        result.wasted_tokens = self._sender.wasted_tokens
        return result

    def submit(self, sequence: Sequence) -> None:
        self.engine.submit(sequence, self.clock.now)
        self._wake()

    def harvest(self, prompt_tokens: int, output_tokens: int) -> None:
        if self.clock.now <= self.result.seconds:
            self.result.batch_tokens += prompt_tokens + output_tokens
            self.result.output_tokens += output_tokens
            self.result.finished.append((self.clock.now, prompt_tokens + output_tokens))

    def _arrive(self, index: int, chat: ChatRequest) -> None:
        content = chat.content or ((("chat", index), None),)
        sequence = Sequence(chat.prompt_tokens, chat.output_tokens, 0, content)
        self._open[sequence] = index
        self.submit(sequence)
        self._sender.chat(ChatArrived(str(index), chat.prompt_tokens))

    def _wake(self) -> None:
        if not self._stepping and (start := self.engine.next_start(self.clock.now)) is not None:
            self._stepping = True
            self.clock.at(start, self._begin)

    def _begin(self) -> None:
        if self.engine.next_start(self.clock.now) == self.clock.now:
            self.clock.at(self.engine.begin(self.clock.now), self._finish)
        else:  # what woke the engine was aborted on its way
            self._stepping = False
            self._wake()

    def _finish(self) -> None:
        step = self.engine.finish()
        self._time_chats(step)
        self._stepping = False
        self._wake()
        self._sender.stepped(step)

    def _time_chats(self, step: Step) -> None:
        now, stalls = step.ended_at, self._stalls
        gap, self._last_step_at = now - self._last_step_at, now
        for sequence, stall in stalls.items():
            if gap > stall:
                stalls[sequence] = gap
        for sequence in step.prefilled:
            if sequence in stalls:
                stalls[sequence] = max(stalls[sequence], now - sequence.preempted_token_at)
            elif sequence in self._open:
                stalls[sequence] = 0.0
                self._sender.chat(ChatAnswered(str(self._open[sequence]), now - sequence.sent_at))
        for sequence in step.finished:
            if (index := self._open.pop(sequence, None)) is None:
                continue
            self.result.chat_prompt_tokens += sequence.prompt_tokens
            self.result.chat_cached_tokens += sequence.cached_tokens
            first, gaps = sequence.first_token_at or now, sequence.output_tokens - 1
            tpot = (now - first) / gaps if gaps > 0 else None
            longest = stalls.pop(sequence) or None
            sent_at = sequence.sent_at
            self._timings[index] = ChatTiming(sent_at, first - sent_at, tpot, longest)
            self._sender.chat(ChatEnded(str(index), sequence.output_tokens, tpot))


def simulate(profile: Profile, chats: Iterable[ChatRequest], sender: Sender, seconds: float) -> Run:
    return World(profile, chats, sender, seconds).run()


def batch_alone(profile: Profile, batch: BatchShape, seconds: float, seed: int = 0) -> Run:
    """With the engine to itself, at the concurrency that suits it best."""
    limits = {max(1, profile.max_sequences * eighths // 8) for eighths in (2, 3, 16)}
    runs = (simulate(profile, [], Fixed(batch, limit, seed), seconds) for limit in limits)
    return max(runs, key=lambda run: run.batch_rate)


def full_rate(profile: Profile, batch: BatchShape, seconds: float, seed: int = 0) -> float:
    return batch_alone(profile, batch, seconds, seed).batch_rate
