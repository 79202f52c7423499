"""Fill a stretch of time with batch work."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from slackwater_vllm.policy.costs import CostModel, StepLoad

# Batch work is let in only while this share of the KV cache stays free, for running requests to
# grow into. Otherwise most steps of a full engine would preempt something.
KV_RESERVE = 0.04


class BatchCandidate(NamedTuple):
    """A batch request that could be in the step, or several that decode."""

    request: Any
    tokens: int
    """What it has left to compute before its next output."""
    context_tokens: int
    decodes: bool
    least_tokens: int = 1
    """The fewest of those tokens that the engine can compute by themselves."""


class Packing(NamedTuple):
    chosen: list[BatchCandidate]
    """Each has the tokens that it gets, which for the last may be fewer than it asked for."""
    tokens: int
    seconds: float
    """What they are expected to add to the step."""


def pack(
    candidates: Iterable[BatchCandidate],
    seconds: float,
    costs: CostModel,
    chat: StepLoad,
    most_tokens: int,
    least_prefill_seconds: float = 0.0,
) -> Packing:
    """Take candidates in order while they fit. The first is taken even if it does not."""
    chosen: list[BatchCandidate] = []
    left = seconds - costs.batching / max(1.0, chat.tokens)
    room, mixing = most_tokens, costs.mixing
    for candidate in candidates:
        _, tokens, context, decodes, least = candidate
        if decodes:
            each = costs.decode + costs.context * context / tokens
            tokens = min(tokens, max(least, min(room, int(left / each)) // least * least))
            cost = each * tokens
        else:
            each = costs.prefill + costs.attention * (context + min(tokens, room) / 2)
            affordable = int((max(left, least_prefill_seconds) - mixing) / each)
            tokens = min(tokens, max(least, min(room, affordable)))
            cost, mixing, least_prefill_seconds = mixing + each * tokens, 0.0, 0.0
        if chosen and (cost > left or tokens > room):
            break
        left, room = left - cost, room - tokens
        if tokens < candidate.tokens:
            chosen.append(candidate._replace(tokens=tokens))
            break
        chosen.append(candidate)
    return Packing(chosen, most_tokens - room, seconds - left if chosen else 0.0)
