"""SGLang. Its flags decide whether higher or lower priorities run first, so it is sent none."""

from app.backends.engines.engine import Engine, Gauges

SGLANG = Engine(
    name="sglang",
    title="SGLang",
    lists=lambda card: card.get("owned_by") == "sglang",
    gauges=Gauges(
        running="sglang:num_running_reqs",
        waiting="sglang:num_queue_reqs",
        # They move at each prefill, and otherwise every 40 decode steps.
        lag_s=2.0,
        # With priority scheduling, the total has an empty label and each priority a series too.
        ignored_labels=r'priority="[^"]',
    ),
    metrics_advice="Start SGLang with --enable-metrics, and let /metrics through any proxy.",
    advice=(
        "SGLang's gauges move every 40 decode steps, so chat shows late. Start it with "
        "--decode-log-interval 5 to have batch work give way sooner.",
        "With --enable-priority-scheduling and no --default-priority-value, SGLang runs a request "
        "without a priority last. If your chat clients send one, they then go ahead of batch work.",
    ),
)
