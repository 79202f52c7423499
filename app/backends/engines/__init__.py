"""The engines that Slackwater tells apart. Each has a module, which holds all that is its own."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from app.backends.engines.engine import Engine
from app.backends.engines.llamacpp import LLAMACPP
from app.backends.engines.other import OTHER
from app.backends.engines.sglang import SGLANG
from app.backends.engines.tgi import TGI
from app.backends.engines.vllm import PRIORITY_HEADER, VLLM, has_vllm_metrics, is_vllm_card

__all__ = ["ENGINES", "OTHER", "PRIORITY_HEADER", "VLLM", "Engine", "recognise", "unmasked"]

ENGINES = {engine.name: engine for engine in (VLLM, SGLANG, LLAMACPP, TGI, OTHER)}


def recognise(models: Mapping[str, Any] | None, declared: str | None = None) -> Engine:
    """`models` are the entries of `/v1/models`, and `declared` is what the contract says.

    A declaration is believed, except that none can make vLLM of what is plainly another engine.
    """
    cards = (models or {}).values()
    seen = next(one for one in ENGINES.values() if one is OTHER or any(map(one.lists, cards)))
    if declared is None or (declared == VLLM.name and seen is not OTHER):
        return seen
    return ENGINES[declared]


async def unmasked(
    models: dict[str, dict[str, Any]], read_metrics: Callable[[], Awaitable[str]]
) -> dict[str, dict[str, Any]]:
    """The entries of `/v1/models`, with vLLM as their owner again if a proxy has hidden that."""
    # A proxy that names each model as its own owner looks like TGI.
    if recognise(models) in (OTHER, TGI) and (
        any(map(is_vllm_card, models.values())) or has_vllm_metrics(await read_metrics())
    ):
        return {name: card | {"owned_by": VLLM.name} for name, card in models.items()}
    return models
