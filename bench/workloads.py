"""Seeded chat and batch workloads. Chat is open loop: it arrives whether or not it is answered."""

import random
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import count


@dataclass(frozen=True, slots=True)
class ChatRequest:
    at: float
    prompt_tokens: int
    output_tokens: int
    content: tuple[tuple[Hashable, int | None], ...] = ()
    """Named stretches of text, as `(name, end)`, for chats that share prefixes."""


@dataclass(frozen=True, slots=True)
class BatchShape:
    """The lines of an endless batch."""

    lengths: Callable[[random.Random], tuple[int, int]]
    output_scale: float = 1.0

    def lines(self, seed: int) -> Iterator[tuple[int, int]]:
        """Prompt and output tokens."""
        rng = random.Random(f"batch {seed}")
        while True:
            prompt, output = self.lengths(rng)
            yield prompt, max(1, round(output * self.output_scale))


def lognormal(rng: random.Random, mu: float, sigma: float, most: int) -> int:
    return max(1, min(most, round(rng.lognormvariate(mu, sigma))))


SMALL_BATCH = BatchShape(lambda rng: (256, rng.randint(48, 144)))
LARGE_BATCH = BatchShape(
    lambda rng: (lognormal(rng, 6.7, 0.8, 8000), lognormal(rng, 5.3, 0.7, 8000))
)
BATCHES = {"small": SMALL_BATCH, "large": LARGE_BATCH}


def _arrivals(
    rng: random.Random, seconds: float, peak: float, share: Callable[[float], float] | None = None
) -> Iterator[float]:
    """A Poisson process, thinned to `share(t)` of its peak rate."""
    at = 0.0
    while (at := at + rng.expovariate(peak)) < seconds:
        if share is None or rng.random() < share(at):
            yield at


def _conversation(rng: random.Random, at: float) -> ChatRequest:
    return ChatRequest(at, lognormal(rng, 6.7, 0.8, 8000), lognormal(rng, 5.0, 0.7, 1000))


def light(rng: random.Random, seconds: float, rate: float | None) -> list[ChatRequest]:
    """Short chats, few enough for a small model on a CPU."""
    return [ChatRequest(at, 96, 32) for at in _arrivals(rng, seconds, rate or 0.4)]


def steady(rng: random.Random, seconds: float, rate: float | None) -> list[ChatRequest]:
    """Conversations that never leave a GPU idle."""
    return [_conversation(rng, at) for at in _arrivals(rng, seconds, rate or 5.0)]


def bursty(rng: random.Random, seconds: float, rate: float | None) -> list[ChatRequest]:
    """Long prompts with short answers, in bursts."""
    chats, start = [], rng.expovariate(1 / 10)
    while start < seconds:
        length = rng.uniform(2, 10)
        chats += [
            ChatRequest(start + at, lognormal(rng, 7.3, 0.8, 7500), lognormal(rng, 2.7, 0.9, 500))
            for at in _arrivals(rng, min(length, seconds - start), rate or 10.0)
        ]
        start += length + rng.expovariate(1 / 20)
    return chats


def ramp(rng: random.Random, seconds: float, rate: float | None) -> list[ChatRequest]:
    """From no chat to as much as an H100 can serve, and back, in `RAMP_PHASES`."""
    phases = RAMP_PHASES

    def share(at: float) -> float:
        return phases[int(at / seconds * len(phases))]

    return [_conversation(rng, at) for at in _arrivals(rng, seconds, rate or 24.0, share)]


RAMP_PHASES = (0.0, 0.1, 0.35, 0.7, 1.0, 0.7, 0.35, 0.1, 0.0)


def multi_turn(rng: random.Random, seconds: float, rate: float | None) -> list[ChatRequest]:
    """Conversations about a long document, whose turns count on the prefix cache."""
    chats = []
    for name, at in zip(count(), _arrivals(rng, seconds, (rate or 2.0) / 6), strict=False):
        length = lognormal(rng, 8.5, 0.5, 16000)
        for _ in range(6):
            length += lognormal(rng, 4.0, 0.7, 500)
            output = lognormal(rng, 5.0, 0.7, 1000)
            chats.append(ChatRequest(at, length, output, ((("turns", name), None),)))
            length += output
            at += 5 + rng.expovariate(1 / 20)
    return sorted((chat for chat in chats if chat.at < seconds), key=lambda chat: chat.at)


def no_chat(rng: random.Random, seconds: float, rate: float | None) -> list[ChatRequest]:
    return []


CHATS = {
    "light": light,
    "steady": steady,
    "bursty": bursty,
    "ramp": ramp,
    "multi-turn": multi_turn,
    "none": no_chat,
}


def chat_workload(
    name: str, seconds: float, seed: int = 0, rate: float | None = None
) -> list[ChatRequest]:
    return CHATS[name](random.Random(f"chat {seed}"), seconds, rate)
