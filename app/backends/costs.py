"""What a step costs an engine. Its governor learns the terms, and saves them with the backend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import mul
from typing import Any, NamedTuple

FIRST_STEP = 1.3  # times the fixed part: a request also has to be parsed, and to reach the engine
FULL_ENGINE = 100  # sequences


class StepLoad(NamedTuple):
    """The mean content of one step."""

    prefill_tokens: float
    sequences: float
    context_tokens: float
    batched: float = 1.0
    """The share of the batching overhead that it pays: 0 for one token, and towards 1 for many."""


@dataclass(frozen=True, slots=True)
class Costs:
    """The terms of a step's time, in seconds."""

    fixed: float
    prefill: float
    decode: float
    context: float
    batching_overhead: float = 0.0
    """What a step of many tokens pays, and a step of one does not."""
    others: float = 1.0
    """The sequences that `fixed` has already paid the batching overhead for."""
    prediction_error: float = 0.0
    """By what share of a step the terms usually miss."""
    engine_slowdown: float = 1.0
    """What a step takes now, over what the same step usually takes."""

    def among(self, others: float) -> "Costs":
        """As they are to one who joins so many sequences."""
        left = self.batching_overhead / others
        fixed = self.fixed + self.batching_overhead - left
        return replace(self, fixed=fixed, batching_overhead=left, others=others)

    def decoding(self, sequences: float, context_tokens: float) -> float:
        """What generating sequences add to every step."""
        overhead = self.batching_overhead * sequences / (sequences + self.others)
        return self.decode * sequences + self.context * context_tokens + overhead

    def prompt(self, tokens: float, beside_sequences: float = 0.0) -> float:
        """What a prefill adds to a step."""
        return self.prefill * tokens + self.batching_overhead / (1 + beside_sequences / self.others)

    def first_token(self, prompt_tokens: float) -> float:
        """The wait for it on an engine that is otherwise idle."""
        return FIRST_STEP * self.fixed + self.prompt(prompt_tokens)

    def step(self, load: StepLoad) -> float:
        terms = self.fixed, self.prefill, self.decode, self.context, self.batching_overhead
        return dot(terms, (1.0, *load))


def learned_costs(learned: dict[str, Any] | None) -> Costs | None:
    """Those of a full engine, from what `Governor.learned()` returned, if it saw one at work."""
    saved = (learned or {}).get("costs")
    return Costs(*saved["terms"]).among(FULL_ENGINE) if saved else None


def dot(left: Sequence[float], right: Sequence[float]) -> float:
    return sum(map(mul, left, right), 0.0)
