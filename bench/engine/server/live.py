"""Runs the scheduler against the event loop's clock."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from bench.engine.plugin import PluginEngine, engine_for
from bench.engine.profiles import Profile
from bench.engine.sequence import Content, Sequence, State
from slackwater_vllm.settings import SettingsVerifier, operator_key

# Timers fire late. Up to this much is made up for in the next step, so that rates stay true.
_CATCH_UP_SECONDS = 0.005


class Running:
    """The sequences of one HTTP request."""

    def __init__(self, streams: bool) -> None:
        self.sequences: list[Sequence] = []
        self.streams = streams
        self.moved = asyncio.Event()

    @property
    def finished(self) -> bool:
        return all(sequence.state is State.FINISHED for sequence in self.sequences)

    async def progress(self) -> None:
        await self.moved.wait()
        self.moved.clear()

    async def completion(self) -> None:
        while not self.finished:
            await self.progress()


class LiveEngine:
    def __init__(self, profile: Profile, model: str, max_model_len: int = 8192) -> None:
        self.core = engine_for(profile, time.monotonic())
        self.model = model
        self.max_model_len = max_model_len
        # Server flags that change an answer, and that no request reveals.
        self.max_new_tokens: int | None = None
        self.presence_penalty = 0.0
        self.reasoning = False
        """Like a server with a reasoning parser: a chat's first tokens are not in its content."""
        self.started_at = time.time()
        self.finish_reasons: Counter[str] = Counter()
        self.finished_totals: dict[str, float] = dict.fromkeys(_FINISHED_FIGURES, 0.0)
        self._submitted = asyncio.Event()
        self._verifier = SettingsVerifier(operator_key())

    @contextmanager
    def running(
        self,
        prompts_and_outputs: list[tuple[list[int], list[int]]],
        priority: int,
        salt: str | None,
        streams: bool = False,
    ) -> Iterator[Running]:
        """Submit the sequences. Leaving early, as a disconnect does, aborts them."""
        running = Running(streams)
        if isinstance(self.core, PluginEngine) and (
            settings := self._verifier.read(salt, time.time())
        ):
            self.core.pacer.configure(settings, self._verifier.signed_at - time.monotonic())
        try:
            for prompt, output in prompts_and_outputs:
                content = self._content(prompt + output, salt)
                sequence = Sequence(len(prompt), len(output), priority, content, running)
                self.core.submit(sequence, time.monotonic())
                running.sequences.append(sequence)
            self._submitted.set()
            yield running
        finally:
            for sequence in running.sequences:
                self.core.abort(sequence)

    async def run(self) -> None:
        ended_at = 0.0
        while True:
            now = time.monotonic()
            start = self.core.next_start(max(ended_at, now - _CATCH_UP_SECONDS))
            if start is None:
                self._submitted.clear()
                await self._submitted.wait()
            elif start > now:
                await asyncio.sleep(start - now)
            else:
                ended_at = self.core.begin(start)
                if ended_at > start:
                    await asyncio.sleep(ended_at - now)
                self._deliver()

    def _deliver(self) -> None:
        step = self.core.finish()
        for sequence in (*step.decoded, *step.prefilled):
            if sequence.owner.streams:
                sequence.owner.moved.set()
        for sequence in step.finished:
            sequence.owner.moved.set()
            for name, figure in zip(
                _FINISHED_FIGURES, _figures(sequence, step.ended_at), strict=True
            ):
                self.finished_totals[name] += figure

    def _content(self, tokens: list[int], salt: str | None) -> Content:
        size, name, blocks = self.core.profile.block_size, hash(salt), []
        for end in range(size, len(tokens) + 1, size):
            name = hash((name, *tokens[end - size : end]))
            blocks.append((name, end))
        return tuple(blocks)


_FINISHED_FIGURES = (
    "request_prompt_tokens",
    "request_generation_tokens",
    "request_queue_time_seconds",
    "request_time_per_output_token_seconds",
    "e2e_request_latency_seconds",
)


def _figures(sequence: Sequence, now: float) -> tuple[float, ...]:
    assert sequence.scheduled_at is not None and sequence.first_token_at is not None
    return (
        sequence.prompt_tokens,
        sequence.output_tokens,
        sequence.scheduled_at - sequence.sent_at,
        (now - sequence.first_token_at) / max(1, sequence.output_tokens - 1),
        now - sequence.sent_at,
    )
