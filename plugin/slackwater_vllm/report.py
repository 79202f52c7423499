"""What the plugin tells the outside, and under which names that appears on vLLM's `/metrics`."""

from dataclasses import dataclass, field
from enum import IntEnum

VERSION = "0.1.0"
METRIC_PREFIX = "slackwater_plugin_"
REPORT_PREFIX = "slackwater-report:"
"""Marks a report on its way from the scheduler to the API server."""
INFO = "info"
"""The series that is 1 for the labels `version`, `release` and `reason` that hold now."""
BUCKET_SECONDS = tuple(float(f"{2 ** (n / 4) / 1000:.3g}") for n in range(61))
"""From 1 ms to 33 s. Each is 19% above the last, so a percentile is known to a few per cent."""


class Mode(IntEnum):
    """What limits batch work at present."""

    NO_CHAT = 0
    BETWEEN_CHATS = 1
    BESIDE_CHAT = 2
    CHAT_OVER_BOUND = 3
    CONTROL_WINDOW = 4


@dataclass
class PluginReport:
    gauges: dict[str, float]
    """By their names in `GAUGES`."""
    latencies: dict[str, list[float]] = field(default_factory=dict)
    """For `ttft` and `tpot`, the seconds of each new chat."""
    reason: str = ""
    """Why the plugin is off, or only admits. It reads on from "because"."""


GAUGES = {
    "active": "1 while it paces, 0 once it has become the stock scheduler, -1 before any step.",
    "admission_only": "1 if it only decides when a batch request starts.",
    "batch_priority": "The lowest priority number that counts as batch work.",
    "slowdown": "The bound on chat's latency as a ratio, or 0 for none.",
    "ttft_seconds": "The bound on chat's time to first token, or 0 for none.",
    "tpot_seconds": "The bound on chat's time per output token, or 0 for none.",
    "slice_tokens": "The largest piece of a long batch prompt in a step, or 0 for no limit.",
    "long_prompt_tokens": "The length up to which a prompt is short, or 0 if none is set.",
    "passing_seconds": "How long short prompts may pass a long one.",
    "allowance_permille": "How much of the bound it spends, in thousandths of its own prediction.",
    "hold_from": "The Unix time at which the latest control window begins.",
    "hold_seconds": "How long that window lasts.",
    "step_seconds": "What it has learned that an empty step takes.",
    "prompt_token_seconds": "What each prompt token adds to a step.",
    "output_token_seconds": "What each output token adds to a step.",
    "max_queued_requests": "vLLM's --max-num-queued-reqs, or 0 for none.",
    "max_queued_tokens": "vLLM's --max-num-queued-tokens, or 0 for none.",
    "mode": "0 no chat, 1 between chats, 2 beside chat, 3 chat over its bound, 4 control window.",
    "chat_requests": "Chat requests in the engine.",
    "batch_requests": "Batch requests in the engine, held back or not.",
    "batch_queued_tokens": "The prompt tokens of batch requests that have no output yet.",
    "batch_running": "Batch requests that were not left out of the last step.",
    "batch_served": "The most batch requests that a recent step has held.",
    "schedules": "How often the scheduler has run. It stands still if the engine hangs.",
}
