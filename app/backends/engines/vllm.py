"""vLLM. `workers.engines.vllm` has the rest: its metrics, slices, resuming and the plugin."""

from app.backends.engines.engine import Engine

VLLM = Engine(
    name="vllm",
    title="vLLM",
    lists=lambda card: card.get("owned_by") == "vllm",
    metrics_advice="Start vLLM without --disable-log-stats, and let /metrics through any proxy.",
    takes_priority=True,
)
