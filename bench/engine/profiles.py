"""What an engine holds and what a step costs it. Vary one with `dataclasses.replace`."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Profile:
    """Times are seconds."""

    step_seconds: float
    prefill_token_seconds: float
    decode_sequence_seconds: float
    context_token_seconds: float
    """For each token that the decoding sequences attend to."""
    arrival_seconds: float
    """From sending a request until the scheduler has it."""
    max_sequences: int
    max_step_tokens: int
    kv_tokens: int
    block_size: int
    prefix_caching: bool = True
    priority_scheduling: bool = True
    batching_overhead_seconds: float = 0.0
    """What a step of many tokens pays, and a step of one does not."""
    attention_seconds: float = 0.0
    """For each pair of a prompt token and an earlier token that it attends to."""
    mixed_step_seconds: float = 0.0
    """What any prefill adds to a step, which can then not replay one whole CUDA graph."""
    prefill_padding: int = 1
    """A step pays for its prefill in multiples of this many tokens."""
    asynchronous: bool = False
    """A step is scheduled while the one before it runs, so an arrival waits for both."""
    host_seconds: float = 0.0
    """The time to prepare a step. It shows only when no other step runs meanwhile."""
    noise: float = 0.0
    """The standard deviation of a step's time, as a share of it."""
    plugin: bool = False
    """The policy of `slackwater_vllm` paces batch work."""
    sleep_seconds: float = 0.001
    """vLLM sleeps for so long whenever the plugin has given it nothing to schedule."""
    plugin_step_seconds: float = 0.0
    plugin_sequence_seconds: float = 0.0
    """The plugin's own time, for a step and for each sequence in it. No overlap hides it."""

    def duration(
        self, prefill_tokens: int, decoding: int, context_tokens: int, attended: int = 0
    ) -> float:
        padded = -(-prefill_tokens // self.prefill_padding) * self.prefill_padding
        return (
            self.step_seconds
            + self.prefill_token_seconds * padded
            + self.attention_seconds * attended
            + self.mixed_step_seconds * (prefill_tokens > 0)
            + self.decode_sequence_seconds * decoding
            + self.context_token_seconds * context_tokens
            + self.batching_overhead_seconds * (1 - 1 / max(1, prefill_tokens + decoding))
        )


# These follow `scripts/test-plugin overhead`.
_PLUGIN_STEP_SECONDS, _PLUGIN_SEQUENCE_SECONDS = 150e-6, 0.8e-6

# Llama-3.1-8B. The decode terms are fitted to published measurements of up to 91 sequences. The
# prefill term is an estimate: results that depend on it should be repeated at 15 and 30 us. The
# terms from `attention_seconds` on are assumptions, there so that no pacer's formula is exact.
H100 = Profile(
    step_seconds=6794e-6,
    prefill_token_seconds=19.8e-6,
    decode_sequence_seconds=22.6e-6,
    context_token_seconds=0.0429e-6,
    arrival_seconds=0.010,
    max_sequences=1024,
    max_step_tokens=8192,
    kv_tokens=467_280,
    block_size=16,
    attention_seconds=1e-9,
    mixed_step_seconds=0.0003,
    prefill_padding=8,
    asynchronous=True,
    host_seconds=0.001,
    noise=0.04,
    plugin_step_seconds=_PLUGIN_STEP_SECONDS,
    plugin_sequence_seconds=_PLUGIN_SEQUENCE_SECONDS,
)

# Fitted to the steps of a real vLLM: 12 layers of SmolLM2-135M, in float32, on one core.
CPU = Profile(
    step_seconds=0.027,
    prefill_token_seconds=0.00135,
    decode_sequence_seconds=0.0034,
    context_token_seconds=0.0,
    arrival_seconds=0.010,
    max_sequences=32,
    max_step_tokens=512,
    kv_tokens=93_184,
    block_size=32,
    mixed_step_seconds=0.003,
    noise=0.06,
    plugin_step_seconds=_PLUGIN_STEP_SECONDS,
    plugin_sequence_seconds=_PLUGIN_SEQUENCE_SECONDS,
)

INSTANT = replace(
    H100,
    step_seconds=0.0,
    prefill_token_seconds=0.0,
    decode_sequence_seconds=0.0,
    context_token_seconds=0.0,
    arrival_seconds=0.0,
    attention_seconds=0.0,
    mixed_step_seconds=0.0,
    asynchronous=False,
    host_seconds=0.0,
    plugin_step_seconds=0.0,
    plugin_sequence_seconds=0.0,
)

PROFILES = {"h100": H100, "cpu": CPU}
