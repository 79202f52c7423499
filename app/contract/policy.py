"""What the contract asks of one backend's governor."""

from dataclasses import dataclass

from app.experiment.blocks import Bounds
from slackwater_vllm.settings import MOST_TOKENS, PluginSettings


@dataclass(frozen=True, slots=True)
class Policy:
    """The interactive bound and the ceilings. Each bound that is set has to hold."""

    slowdown: float | None = 1.25
    """For TTFT and TPOT, as a ratio to chat alone."""
    ttft_seconds: float | None = None
    """At p95."""
    tpot_seconds: float | None = None
    """At p95."""
    max_sequences: int | None = None
    """The engine's `max_num_seqs`, where declared. Otherwise it is learned."""
    slice_tokens: int | None = None
    """The largest slice under the plugin. Otherwise only the bound decides."""
    long_prompt_tokens: int | None = None
    """Prompts up to this length do not count as long."""
    passing_seconds: float = 10.0
    """How long later requests may pass one that does not fit yet. Zero forbids passing."""
    batch_priority: int | None = PluginSettings().batch_priority
    """That of the most urgent job class. None where requests are sent with no priority."""
    open_requests: int | None = None
    """The operator's limit, for where the cost of a request cannot be learned."""

    allowance: float = 1.0
    """How much of the bound to spend, as a factor on what is predicted to be safe."""
    hold: tuple[int, int] = (0, 0)
    """The Unix times between which the plugin is to run no batch work."""

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.slowdown, self.ttft_seconds, self.tpot_seconds)

    @property
    def plugin_settings(self) -> PluginSettings | None:
        if self.batch_priority is None:
            return None
        return PluginSettings(
            batch_priority=self.batch_priority,
            slowdown=self.slowdown,
            ttft_seconds=self.ttft_seconds,
            tpot_seconds=self.tpot_seconds,
            slice_tokens=self.slice_tokens and min(self.slice_tokens, MOST_TOKENS),
            long_prompt_tokens=self.long_prompt_tokens
            and min(self.long_prompt_tokens, MOST_TOKENS),
            passing_seconds=self.passing_seconds,
            allowance_permille=round(1000 * self.allowance),
            hold_from=self.hold[0],
            hold_seconds=self.hold[1] - self.hold[0],
        )
