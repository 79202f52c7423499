"""Time each chat, and work out how much of its latency was the doing of batch work."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

# The way from the API server to the scheduler is taken from the quickest of so many chats.
_TRANSIT_CHATS = 50


class ChatLatency(NamedTuple):
    """One chat's TTFT or TPOT."""

    seconds: float
    seconds_alone: float
    """An estimate of the same with no batch work."""
    first: bool = False
    """It arrived when the engine had no other chat."""


class EndedStep(NamedTuple):
    """A step that has ended."""

    ended_at: float = -inf
    seconds: float = 0.0
    batch_seconds: float = 0.0
    """What batch work added to it. That is all of a step that has no chat."""
    least_seconds: float = 0.0
    """What it would have taken with only one chat's token in it."""
    has_chat: bool = False
    chat_prefill_tokens: float = 0


@dataclass(slots=True)
class _Chat:
    sent_at: float
    prompt_tokens: int
    first: bool
    met_batch_step: bool
    queued: bool
    """It came while another chat was waiting for its first token."""
    batch_seconds: float
    """The timer's total at its arrival, and then at its first token."""
    least_seconds: float = 0.0
    answered_at: float | None = None


class ChatTimer:
    def __init__(self) -> None:
        self.last_step = EndedStep()
        self._chats: dict[Hashable, _Chat] = {}
        self._unanswered = 0
        self._lags: deque[tuple[float, float]] = deque(maxlen=_TRANSIT_CHATS)
        """How long each took to be heard of, and the step that it may have waited for."""
        self._transit = 0.0
        self._batch_seconds = self._least_seconds = 0.0
        self._last_delay, self._answered_alone_at = 0.0, -inf

    def __len__(self) -> int:
        return len(self._chats)

    def stepped(self, step: EndedStep) -> None:
        self.last_step = step
        self._batch_seconds += step.batch_seconds
        self._least_seconds += step.least_seconds

    def arrived(self, key: Hashable, now: float, sent_at: float, prompt_tokens: int) -> None:
        # The scheduler hears of a chat only between steps, so it has waited for part of the last.
        step = self.last_step
        self._lags.append((now - sent_at, step.seconds if step.ended_at > sent_at else 0.0))
        # Even the quickest of n chats has waited for about one nth of a step.
        lag, step_seconds = min(self._lags)
        self._transit = max(0.0, lag - step_seconds / len(self._lags))
        waited = min(max(step.ended_at - sent_at - self._transit, 0.0), step.seconds)
        delay = waited and waited * step.batch_seconds / step.seconds
        self._chats[key] = _Chat(
            sent_at,
            prompt_tokens,
            first=not self._chats and not (waited and step.has_chat),
            met_batch_step=bool(waited and not step.has_chat),
            queued=bool(self._unanswered or (waited and step.chat_prefill_tokens)),
            batch_seconds=self._batch_seconds - delay,
        )
        self._unanswered += 1

    def answered(self, key: Hashable, now: float) -> ChatLatency:
        chat, step = self._chats[key], self.last_step
        ttft = now - chat.sent_at
        delay = max(0.0, self._batch_seconds - chat.batch_seconds)
        transit = self._transit
        if chat.queued:
            # The chat ahead of it began late, and so it did too.
            delay += self._last_delay
        self._last_delay = delay = min(delay, max(0.0, ttft - transit - step.seconds))
        alone = ttft - delay
        if chat.met_batch_step and step.chat_prefill_tokens > chat.prompt_tokens:
            # Our step bunched these chats up. Alone, each would have begun as soon as it could.
            share = chat.prompt_tokens / step.chat_prefill_tokens
            own = step.least_seconds + share * max(0.0, step.seconds - step.least_seconds)
            alone = min(alone, max(transit, self._answered_alone_at - chat.sent_at) + own)
        self._answered_alone_at = chat.sent_at + alone

        self._unanswered -= 1
        chat.answered_at = now
        chat.batch_seconds, chat.least_seconds = self._batch_seconds, self._least_seconds
        return ChatLatency(ttft, alone, chat.first)

    def ended(self, key: Hashable, now: float, output_tokens: int) -> ChatLatency | None:
        chat = self._chats.pop(key)
        self._unanswered -= chat.answered_at is None
        least = self._least_seconds - chat.least_seconds
        if chat.answered_at is None or output_tokens < 2 or least <= 0:
            return None
        # Other chats fill the same share of the time with batch work or without. So adding to the
        # part of a step that is always there stretches the whole of it by the same ratio.
        stretch = 1 + max(0.0, self._batch_seconds - chat.batch_seconds) / least
        tpot = (now - chat.answered_at) / (output_tokens - 1)
        return ChatLatency(tpot, tpot / stretch)
