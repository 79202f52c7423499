"""Turn what an engine shows, and how it answers us, into what the limiter goes by."""

from math import inf

import numpy as np

from app.backends.pacing import Sight
from app.experiment.blocks import Timed
from app.gateway.signals import ChatAnswered, ChatArrived, ChatEvent
from workers.governor.chat import Presence
from workers.governor.limiter import Limiter
from workers.governor.signals import EngineSample, Load

# Without a reading, sending stops after the first time, and goes on blindly after the second.
_STALE_S, _LOST_S = 1.0, 10.0
# Requests in transit can hide a chat. So after this long we send no more until all are counted.
# Each such pause costs short requests a few steps, so an engine that is simply idle has fewer.
_UNCOUNTED_S, _UNCOUNTED_IDLE_S = 0.25, 1.0
# A page that lacks them for this long is of one replica among several, and is ignored for a while.
_MISSING_S, _DISTRUST_S = 4.0, 300.0
# A stretch for the fit has enough steps that one more or less does not matter. Prompts are not
# spaced until there is a fit, so the first stretches are shorter.
_STRETCH_S, _FIRST_STRETCH_S, _STRETCH_STEPS = 1.0, 0.25, 10


class Observer:
    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter
        self.presence, self.load = Presence(), Load(0)
        self.sample: EngineSample | None = None
        self.timed: Timed | None = None
        """The TTFT of the latest reading's chats, if they waited for no prompt of ours."""
        self._shows_load = True
        self._read_at: float | None = None
        self._counted_at = inf
        self._matched_at = inf
        """When the count first reached ours since we last sent: a step, or else a time."""
        self._distrusted_until = self._prompted_at = -inf
        self._missing_s = self._spare_first_tokens = 0.0
        self._stretch = np.zeros(4)
        """The seconds, steps, prompt tokens and output tokens that the fit has yet to be told."""

    def sight(self, now: float) -> Sight:
        self._read_at = now - _STALE_S if self._read_at is None else self._read_at
        if not self._shows_load or now - self._read_at > _LOST_S:
            return Sight.TIMINGS
        if now < self._distrusted_until:
            return Sight.REPLICAS
        return Sight.METRICS if self.sample else Sight.LOAD

    def sees_chat(self, now: float) -> bool:
        return self.sight(now) in (Sight.METRICS, Sight.LOAD)

    def counts_steps(self, now: float) -> bool:
        return self.sees_chat(now) and self.sample is not None and self.sample.steps is not None

    def is_stale(self, now: float) -> bool:
        return self.sees_chat(now) and now - (self._read_at or 0.0) >= _STALE_S

    def may_hide_chat(self, now: float) -> bool:
        most_s = _UNCOUNTED_S if self._limiter.gaps.is_recent else _UNCOUNTED_IDLE_S
        return self.sees_chat(now) and now - self._counted_at > most_s + self.load.lag_s

    def read(
        self, now: float, asked_at: float, sample: EngineSample | None, load: Load | None, ours: int
    ) -> None:
        before, self.sample, self.timed = self.sample, sample, None
        since_s = now - (self._read_at or now)
        elapsed_s = min(since_s, _STALE_S)
        self._read_at, self._shows_load = now, load is not None
        self.load = load = load or Load(0)
        self._check_count(now, ours)
        if not (before and sample and sample.follows(before)):
            before = None
        # For at least so long before any first token in this reading, no prompt of ours has run.
        self._prompted_at = now if self.presence.awaits_first_token else self._prompted_at
        unprompted_s = now - since_s - self._prompted_at
        chats_before = self.presence.counted
        first_tokens = sample.first_tokens - before.first_tokens if sample and before else None
        self._check_coverage(now, elapsed_s, first_tokens, ours)
        arrivals = self.presence.read(asked_at, load, ours, first_tokens)
        if not self.sees_chat(now):
            self.presence.counted = 0
            return
        self._limiter.gaps.read(now, self.presence.chats > 0, arrivals)
        self._limiter.chat_seconds.add(now, elapsed_s * self.presence.chats, arrivals)
        if before and sample:
            self._read_latency(now, before, sample, unprompted_s)
            stayed = min(chats_before, self.presence.counted - arrivals)
            self._read_costs(since_s, before, sample, stayed)

    def sent(self, sequences: int) -> None:
        self.presence.sent(sequences)
        self._matched_at = inf

    def ended(self, now: float, sequences: int, were_open: int, answered: bool) -> None:
        self.presence.ended(now, sequences, were_open, answered)
        # Each answer has had a first token. A tenth is forgiven, so that errors do not add up.
        self._spare_first_tokens -= 0.9 * answered

    def saw_chat(self, now: float, event: ChatEvent) -> None:
        if isinstance(event, ChatArrived):
            self.presence.announced[event.id] = now
            self._limiter.gaps.read(now, True, 0)
        elif isinstance(event, ChatAnswered):
            self._limiter.chat_ttft.add(now, event.ttft, 1)
        else:
            self.presence.announced.pop(event.id, None)

    def _check_count(self, now: float, ours: int) -> None:
        """A chat can stand in for a request in transit, until a later step shows them both."""
        if self.load.requests >= ours:
            step = self.sample.steps if self.sample and self.sample.steps else now
            self._matched_at = min(self._matched_at, step)
            if not ours or step > self._matched_at:
                self._counted_at = now

    def _check_coverage(
        self, now: float, elapsed_s: float, first_tokens: float | None, ours: int
    ) -> None:
        """Some balancers pin our readings to one replica, and some routers count nothing."""
        if first_tokens is None:
            self._spare_first_tokens, missing = ours, ours and not self.load.requests
        else:
            self._spare_first_tokens = min(self._spare_first_tokens, ours + 1) + first_tokens
            missing = self._spare_first_tokens < 0
        if missing:
            self._missing_s += elapsed_s
        elif self.load.requests or first_tokens:
            self._missing_s = 0.0
        if self._missing_s > _MISSING_S + self.load.lag_s:
            self._distrusted_until, self._missing_s = now + _DISTRUST_S, 0.0
            self._spare_first_tokens = ours

    def _read_latency(
        self, now: float, before: EngineSample, sample: EngineSample, unprompted_s: float
    ) -> None:
        limiter = self._limiter
        if self.presence.chats and (gaps := sample.token_gaps - before.token_gaps):
            limiter.saw_tokens(now, sample.token_gap_seconds - before.token_gap_seconds, gaps)
        first_tokens = sample.first_tokens - before.first_tokens
        # Otherwise some of them may be ours.
        if first_tokens and self._prompted_at < now:
            seconds = sample.first_token_seconds - before.first_token_seconds
            limiter.chat_ttft.add(now, seconds, first_tokens)
            prompt_tokens = sample.prompt_tokens - before.prompt_tokens
            cached_tokens = prompt_tokens - (sample.computed_tokens - before.computed_tokens)
            limiter.chat_cached.add(now, cached_tokens, prompt_tokens)
            if (ttft_s := seconds / first_tokens) < unprompted_s:
                limiter.chat_ttfts.add(ttft_s)
                self.timed = Timed(now - ttft_s, "ttft", ttft_s, first_tokens)

    def _read_costs(
        self, elapsed_s: float, before: EngineSample, sample: EngineSample, chats_stayed: int
    ) -> None:
        # The ends include our short requests that began in between, so chats are counted apart.
        lasted = before.running - (sample.finished - before.finished)
        if max(lasted, chats_stayed) < sample.ranks:
            # No request is known to have run from one reading to the next, so it may have rested.
            return
        fit, stretch = self._limiter.fit, self._stretch
        # Ranks work side by side, so the mean rank is fitted.
        stretch += (
            elapsed_s * sample.ranks,
            (sample.steps or 0) - (before.steps or 0),
            sample.computed_tokens - before.computed_tokens,
            sample.generated_tokens - before.generated_tokens,
        )
        seconds, steps, prompt_tokens, output_tokens = stretch.tolist()
        # A prompt is counted at its end, so a short stretch must not end within one.
        is_first = not (fit.costs or self.presence.awaits_first_token)
        least_s = _FIRST_STRETCH_S if is_first else _STRETCH_S
        if seconds > least_s * sample.ranks and steps >= _STRETCH_STEPS * sample.ranks:
            fit.add(seconds, steps, prompt_tokens, output_tokens)
            stretch[:] = 0
