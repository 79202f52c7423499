"""What the engine did between two readings of `/metrics`."""

from dataclasses import dataclass

from app.backends.costs import StepLoad
from workers.governor.signals import EngineSample


@dataclass(frozen=True, slots=True)
class Window:
    before: EngineSample
    after: EngineSample

    @property
    def restarted(self) -> bool:
        """The two readings are not of one run of one engine."""
        before, after = self.before, self.after
        return (
            after.started_at != before.started_at
            or after.generated_tokens < before.generated_tokens
            or after.first_tokens < before.first_tokens
        )

    @property
    def generated(self) -> float:
        return self.after.generated_tokens - self.before.generated_tokens

    @property
    def first_tokens(self) -> float:
        return self.after.first_tokens - self.before.first_tokens

    @property
    def gaps(self) -> float:
        return self.after.token_gaps - self.before.token_gaps

    @property
    def steps(self) -> float:
        """Summed over the ranks."""
        if self.after.steps is not None and self.before.steps is not None:
            return self.after.steps - self.before.steps
        if not self.gaps:
            return min(self.first_tokens, 1.0)
        running = max(self.before.running, self.after.running, 1)
        return max(1.0, self.gaps * self.after.ranks / running)

    @property
    def admitted(self) -> float:
        """Uncached prompt tokens of the requests that were let in. Zero without a prefix cache."""
        before, after = self.before, self.after
        return (after.cache_queries - after.cache_hits) - (before.cache_queries - before.cache_hits)

    @property
    def prefilled(self) -> float:
        """Uncached prompt tokens of the requests that reached their first token."""
        before, after = self.before, self.after
        if after.computed_prompt_tokens is not None and before.computed_prompt_tokens is not None:
            return after.computed_prompt_tokens - before.computed_prompt_tokens
        hits = after.cache_hits - before.cache_hits
        return max(0.0, after.prompt_tokens - before.prompt_tokens - hits)

    @property
    def reused(self) -> float:
        """Their cached ones."""
        return self.after.prompt_tokens - self.before.prompt_tokens - self.prefilled

    @property
    def splits_a_prefill(self) -> bool:
        """Some prompt was computed partly inside and partly outside, so `prefilled` is off."""
        return self.after.prefix_caching and self.admitted != self.prefilled

    @property
    def mean_gap(self) -> float | None:
        """The time of a step, if somebody was generating all the way through."""
        if not self.gaps or not self.before.running or self.gaps < self.steps:
            return None
        return (self.after.token_gap_seconds - self.before.token_gap_seconds) / self.gaps

    @property
    def mean_ttft(self) -> float:
        seconds = self.after.first_token_seconds - self.before.first_token_seconds
        return seconds / self.first_tokens

    @property
    def load(self) -> StepLoad:
        steps, kv_tokens = self.steps, self.after.kv_tokens or 0
        context = kv_tokens * (self.before.kv_usage + self.after.kv_usage) / 2 if self.gaps else 0.0
        sequences, with_prefill = self.gaps / steps, min(1.0, self.first_tokens / steps)
        batched = 1 - (1 - with_prefill) / max(1.0, sequences)
        return StepLoad(self.prefilled / steps, sequences, context, batched)
