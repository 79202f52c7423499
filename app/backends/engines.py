"""The engines that Slackwater tells apart. `workers.engines.vllm` has the rest of vLLM's part."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

PRIORITY_HEADER = "X-Vllm-Priority"


@dataclass(frozen=True, slots=True)
class Gauges:
    """The series of `/metrics` that count an engine's requests."""

    running: str
    waiting: str
    lag_s: float
    """They may show the engine as it was this long ago."""
    ignored_labels: str | None = None
    """A pattern for the series that would count a request twice."""
    waiting_means_full: bool = False
    """A request waits only if every slot is taken, so a queue reveals their number."""


@dataclass(frozen=True, slots=True)
class Engine:
    name: str
    """As the contract spells it."""
    title: str
    lists: Callable[[Mapping[str, Any]], bool]
    """Whether an entry of `/v1/models` is this engine's."""
    metrics_advice: str
    """What to do if its metrics are missing."""
    advice: tuple[str, ...] = ()
    gauges: Gauges | None = None
    """None for an engine that is asked for vLLM's metrics."""
    takes_priority: bool = False
    """It is known to read `priority` in a body, and to run lower numbers first."""
    may_be_vllm: bool = False
    """It gets its priority in a header, which vLLM obeys and no other engine reads."""
    without_cache: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """For an engine with no `cache_salt`: the fields that keep a request from using its cache."""
    aborts_only_streams: bool = False
    """It goes on with an unstreamed request whose connection has closed."""


VLLM = Engine(
    name="vllm",
    title="vLLM",
    lists=lambda card: card.get("owned_by") == "vllm",
    metrics_advice="Start vLLM without --disable-log-stats, and let /metrics through any proxy.",
    takes_priority=True,
    may_be_vllm=True,
)
# Its flags decide whether higher or lower priorities run first, so it is sent none.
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
# Any other server, or a proxy that hides which engine it has.
OTHER = Engine(
    name="other",
    title="An OpenAI-compatible server",
    lists=lambda _: True,
    metrics_advice="State how many requests it may have, as `open_requests` in the contract's "
    "`backends`. If it is a proxy, name the engines behind it instead.",
    advice=(
        "Its requests get their priority in a header, which vLLM ignores for embeddings and "
        "scores. If this is vLLM, declare `engine: vllm` in the contract.",
    ),
    may_be_vllm=True,
)
ENGINES = {engine.name: engine for engine in (VLLM, SGLANG, LLAMACPP, TGI, OTHER)}


def recognise(models: Mapping[str, Any] | None, declared: str | None = None) -> Engine:
    """`models` are the entries of `/v1/models`, and `declared` is what the contract says.

    A declaration is believed, except that none can make vLLM of what is plainly another engine.
    """
    cards = (models or {}).values()
    seen = next((engine for engine in ENGINES.values() if any(map(engine.lists, cards))), OTHER)
    if declared is None or (declared == VLLM.name and seen is not OTHER):
        return seen
    return ENGINES[declared]


async def unmasked(
    models: dict[str, dict[str, Any]], read_metrics: Callable[[], Awaitable[str]]
) -> dict[str, dict[str, Any]]:
    """The entries of `/v1/models`, with vLLM as their owner again if a proxy has hidden that."""
    # A proxy that names each model as its own owner looks like TGI.
    if recognise(models) not in (OTHER, TGI):
        return models
    # These two signs get past a proxy that hides `owned_by`.
    if any(
        "max_model_len" in card and "modelperm-" in str(card.get("permission"))
        for card in models.values()
    ) or re.search(r"^vllm:", await read_metrics(), re.MULTILINE):
        return {name: card | {"owned_by": VLLM.name} for name, card in models.items()}
    return models
