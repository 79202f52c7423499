"""Turn what an engine shows, and how it answers us, into what the limiter goes by."""

from math import inf

from app.backends.pacing import Sight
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
# Chat at two readings so close together is taken to be the same chat.
_SAME_CHAT_S = 0.2
# A stretch for the fit has enough steps that one more or less does not matter.
_STRETCH_S, _STRETCH_STEPS = 1.0, 10


class Observer:
    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter
        self.presence, self.load = Presence(), Load(0)
        self.sample: EngineSample | None = None
        self._shows_load = True
        self._read_at: float | None = None
        self._counted_at = inf
        self._matched_at = inf
        """When the count first reached ours since we last sent: a step, or else a time."""
        self._distrusted_until = -inf
        self._missing_s = self._spare_first_tokens = 0.0
        self._stretch: tuple[float, EngineSample] | None = None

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
        before, self.sample = self.sample, sample
        elapsed_s = min(now - (self._read_at or now), _STALE_S)
        self._read_at, self._shows_load = now, load is not None
        self.load = load = load or Load(0)
        self._check_count(now, ours)
        if not (before and sample and sample.follows(before)):
            before = self._stretch = None
        ours_began = self.presence.awaits_first_token
        chats_before = self.presence.counted * (elapsed_s < _SAME_CHAT_S)
        first_tokens = sample.first_tokens - before.first_tokens if sample and before else None
        self._check_coverage(now, elapsed_s, first_tokens, ours)
        arrivals = self.presence.read(asked_at, load, ours, first_tokens)
        if not self.sees_chat(now):
            self.presence.counted = 0
            return
        self._limiter.gaps.read(now, self.presence.chats > 0, arrivals)
        self._limiter.chat_seconds.add(now, elapsed_s * self.presence.chats, arrivals)
        if before and sample:
            self._read_latency(now, before, sample, first_tokens if not ours_began else 0)
            self._read_costs(now, before, sample, chats_before)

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
        self, now: float, before: EngineSample, sample: EngineSample, first_tokens: float | None
    ) -> None:
        """`first_tokens` are those that can only have been chat's."""
        limiter = self._limiter
        if self.presence.chats and (gaps := sample.token_gaps - before.token_gaps):
            limiter.saw_tokens(now, sample.token_gap_seconds - before.token_gap_seconds, gaps)
        if first_tokens:
            seconds = sample.first_token_seconds - before.first_token_seconds
            limiter.chat_ttft.add(now, seconds, first_tokens)
            prompt_tokens = sample.prompt_tokens - before.prompt_tokens
            cached_tokens = prompt_tokens - (sample.computed_tokens - before.computed_tokens)
            limiter.chat_cached.add(now, cached_tokens, prompt_tokens)

    def _read_costs(
        self, now: float, before: EngineSample, sample: EngineSample, chats_before: int
    ) -> None:
        # The ends include our short requests that began in between, so chats are counted apart.
        lasted = before.running - (sample.finished - before.finished)
        if max(lasted, min(chats_before, self.presence.counted)) < sample.ranks:
            # No request is known to have run from one reading to the next, so it may have rested.
            self._stretch = None
        began_at, first = self._stretch or (now, sample)
        steps = (sample.steps or 0) - (first.steps or 0)
        done = now - began_at > _STRETCH_S and steps >= _STRETCH_STEPS * sample.ranks
        if done:
            prompt_tokens = sample.computed_tokens - first.computed_tokens
            output_tokens = sample.generated_tokens - first.generated_tokens
            # Ranks work side by side, so the mean rank is fitted.
            self._limiter.fit.add(
                (now - began_at) * sample.ranks, steps, prompt_tokens, output_tokens
            )
        if done or not self._stretch or sample.running < sample.ranks:
            self._stretch = (now, sample) if sample.running >= sample.ranks else None
