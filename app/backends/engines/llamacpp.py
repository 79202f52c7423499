"""llama.cpp's `llama-server`."""

from app.backends.engines.engine import Engine, Gauges

LLAMACPP = Engine(
    name="llamacpp",
    title="llama.cpp",
    lists=lambda card: card.get("owned_by") == "llamacpp",
    gauges=Gauges(
        running="llamacpp:requests_processing",
        waiting="llamacpp:requests_deferred",
        lag_s=0.0,
        waiting_means_full=True,
    ),
    # It looks at the connection only after a second in which it has had nothing to tell anyone,
    # and each reading of /metrics counts as something.
    aborts_only_streams=True,
    without_cache={"cache_prompt": False},
    metrics_advice="Start llama-server with --metrics, and let /metrics through any proxy.",
    advice=(
        "Give llama-server --parallel 2 or more, so that a slot can stay free for chat.",
        "A chat waits for the step under way, which can hold --batch-size prompt tokens of batch "
        "work. On a CPU, lower it to 32 or 64.",
    ),
)
