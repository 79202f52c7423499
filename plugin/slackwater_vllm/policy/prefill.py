"""The contract's prefill policy: the largest piece of a prompt, and which prompts pass others."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any
from weakref import WeakKeyDictionary

from slackwater_vllm.policy.packing import BatchCandidate
from slackwater_vllm.settings import PluginSettings

# Only so many prompts at the head of the queue are compared, which keeps a step cheap.
_LOOK_AHEAD = 16
# Unless the contract gives a length, a prompt is short beside one that has this many times as much.
_LONG_RATIO = 4


def sliced(
    candidates: Iterable[BatchCandidate], settings: PluginSettings
) -> Iterator[BatchCandidate]:
    """The candidates, of which none asks for more than the largest piece of a long prompt."""
    most = settings.slice_tokens
    for candidate in candidates:
        _, tokens, computed, decodes, least = candidate
        is_long = tokens + computed > (settings.long_prompt_tokens or 0)
        if most and not decodes and is_long and tokens > max(most, least):
            yield candidate._replace(tokens=max(most, least))
            if not settings.passing_seconds:
                return
        else:
            yield candidate


class Passing:
    def __init__(self, tokens_left: Callable[[Any], int]) -> None:
        self._tokens_left = tokens_left
        self._first_passed_at: WeakKeyDictionary[Any, float] = WeakKeyDictionary()

    def order(self, now: float, prompts: Iterator[Any], settings: PluginSettings) -> Iterable[Any]:
        """`prompts` are of one priority, and by arrival. Short ones go first, for a time."""
        head = list(islice(prompts, _LOOK_AHEAD))
        lengths = list(map(self._tokens_left, head))
        short: list[Any] = []
        long: list[Any] = []
        for prompt, tokens in zip(head, lengths, strict=True):
            is_short = tokens <= (settings.long_prompt_tokens or lengths[0] / _LONG_RATIO)
            if is_short and all(self._may_pass(now, ahead, settings) for ahead in long):
                short.append(prompt)
            else:
                long.append(prompt)
        return chain(short, long, prompts)

    def _may_pass(self, now: float, prompt: Any, settings: PluginSettings) -> bool:
        return now - self._first_passed_at.setdefault(prompt, now) < settings.passing_seconds
