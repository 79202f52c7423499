"""Hugging Face's Text Generation Inference."""

from app.backends.engines.engine import Engine, Gauges

TGI = Engine(
    name="tgi",
    title="Text Generation Inference",
    # It names no owner of its own, and repeats the model's id there.
    lists=lambda card: "id" in card and card.get("owned_by") == card["id"],
    gauges=Gauges(running="tgi_batch_current_size", waiting="tgi_queue_size", lag_s=0.5),
    metrics_advice="Its gauges appear with its first request. Let /metrics through any proxy.",
    advice=(
        "A new chat can wait for up to --max-waiting-tokens steps beside a running batch. "
        "Lower that, and --waiting-served-ratio, to have it join sooner.",
    ),
)
