"""What a run measured, and how two runs with the same chats compare."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from app.experiment.slowdown import Slowdown

METRICS = ("ttft", "tpot", "stall")
PERCENTILES = (50, 95, 99)
RESAMPLES = 300
BLOCK = 5  # chats that are resampled together, since neighbours slow each other


@dataclass(frozen=True, slots=True)
class ChatTiming:
    at: float
    ttft: float
    tpot: float | None
    """None for an answer of one token."""
    stall: float | None
    """The longest gap between two tokens."""


@dataclass(slots=True)
class Run:
    seconds: float = 0.0
    chats: list[ChatTiming] = field(default_factory=list)
    """In the order of arrival, so that two runs pair up."""
    batch_tokens: float = 0
    """Prompt and output of the batch requests that finished, each once."""
    output_tokens: float = 0
    wasted_tokens: int = 0
    """Output that was thrown away. Only the simulator knows it."""
    chat_prompt_tokens: int = 0
    chat_cached_tokens: int = 0
    """Those of them that hit the prefix cache. Only the simulator knows either."""
    finished: list[tuple[float, int]] = field(default_factory=list)
    """When each batch request finished, and its tokens."""
    slowdown: Slowdown | None = None
    """By control windows. A simulation needs none, since it can play the same chats alone."""

    @property
    def batch_rate(self) -> float:
        return self.batch_tokens / self.seconds

    def latency(self, metric: str, rank: int) -> float | None:
        return percentile([getattr(chat, metric) for chat in self.chats], rank)

    def between(self, start: float, end: float) -> "Run":
        finished = [(at, tokens) for at, tokens in self.finished if start <= at < end]
        chats = [chat for chat in self.chats if start <= chat.at < end]
        return Run(end - start, chats, sum(tokens for _, tokens in finished), finished=finished)


def percentile(values: list[float | None], rank: float) -> float | None:
    ordered = sorted(value for value in values if value is not None)
    if not ordered:
        return None
    place = (len(ordered) - 1) * rank / 100
    below = int(place)
    above = min(below + 1, len(ordered) - 1)
    return ordered[below] + (ordered[above] - ordered[below]) * (place - below)


def slowdown(run: Run, alone: Run, metric: str, rank: int) -> float | None:
    if run.slowdown:
        found = run.slowdown.figures().get(f"{metric}_p{rank}")
        return found.ratio if found else None
    with_batch, without = run.latency(metric, rank), alone.latency(metric, rank)
    return with_batch / without if with_batch is not None and without else None


def worst_slowdown(run: Run, alone: Run) -> float | None:
    """Of the four figures that the bound is about."""
    ratios = [slowdown(run, alone, m, rank) for m in ("ttft", "tpot") for rank in (50, 95)]
    return max((ratio for ratio in ratios if ratio is not None), default=None)


def summarise(run: Run, alone: Run, full_rate: float) -> dict[str, Any]:
    latency = _measured(run.slowdown) if run.slowdown else _paired(run, alone)
    produced = run.output_tokens + run.wasted_tokens
    return {
        "chats": len(run.chats),
        "seconds": run.seconds,
        "batch_tokens_per_second": run.batch_rate,
        "harvest": run.batch_rate / full_rate if full_rate else None,
        "waste": run.wasted_tokens / produced if produced else None,
        "chat_cache_hits": run.chat_cached_tokens / max(1, run.chat_prompt_tokens) or None,
        "worst_slowdown": worst_slowdown(run, alone),
        "latency": latency,
    }


def _measured(found: Slowdown) -> dict[str, Any]:
    return {
        name: {
            "seconds": one.ratio * one.control_seconds,
            "slowdown": one.ratio,
            "slowdown_interval": [one.low, one.high],
        }
        for name, one in found.figures().items()
    }


def _paired(run: Run, alone: Run) -> dict[str, Any]:
    """Each figure with its 95% interval, from a bootstrap that keeps the two runs' chats paired."""
    rng = random.Random(0)
    starts = range(0, len(run.chats), BLOCK)
    draws = [rng.choices(starts, k=len(starts)) for _ in range(RESAMPLES if run.chats else 0)]
    latency: dict[str, Any] = {}
    for metric in METRICS:
        ours, theirs = (_resampled(side, metric, draws) for side in (run, alone))
        for rank in PERCENTILES:
            if (seconds := run.latency(metric, rank)) is None:
                continue
            pairs = [(a, b) for a, b in zip(ours(rank), theirs(rank), strict=True) if a and b]
            latency[f"{metric}_p{rank}"] = {
                "seconds": seconds,
                "slowdown": slowdown(run, alone, metric, rank),
                "slowdown_interval": _interval([a / b for a, b in pairs]),
            }
    return latency


def _resampled(
    run: Run, metric: str, draws: list[list[int]]
) -> Callable[[int], list[float | None]]:
    values = [getattr(chat, metric) for chat in run.chats]
    found: dict[int, list[float | None]] = {rank: [] for rank in PERCENTILES}
    for draw in draws:
        sample = [v for start in draw for v in values[start : start + BLOCK] if v is not None]
        sample.sort()
        for rank in PERCENTILES:
            found[rank].append(percentile(sample, rank))
    return found.__getitem__


def _interval(values: list[float | None]) -> list[float | None]:
    return [percentile(values, 2.5), percentile(values, 97.5)]
