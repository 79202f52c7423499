"""vLLM. `workers.engines.vllm` has the rest: its requests, its metrics and the plugin."""

import re
from collections.abc import Mapping
from typing import Any

from app.backends.engines.engine import Engine

VLLM = Engine(
    name="vllm",
    title="vLLM",
    lists=lambda card: card.get("owned_by") == "vllm",
    metrics_advice="Start vLLM without --disable-log-stats, and let /metrics through any proxy.",
    takes_priority=True,
    may_be_vllm=True,
)
PRIORITY_HEADER = "X-Vllm-Priority"


# These two signs get past a proxy that hides `owned_by`.
def is_vllm_card(card: Mapping[str, Any]) -> bool:
    return "max_model_len" in card and "modelperm-" in str(card.get("permission"))


def has_vllm_metrics(page: str) -> bool:
    return re.search(r"^vllm:", page, re.MULTILINE) is not None
