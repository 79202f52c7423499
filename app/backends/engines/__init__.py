"""The engines that Slackwater tells apart. Each has a module, which holds all that is its own."""

from collections.abc import Mapping
from typing import Any

from app.backends.engines.engine import Engine
from app.backends.engines.llamacpp import LLAMACPP
from app.backends.engines.other import OTHER
from app.backends.engines.sglang import SGLANG
from app.backends.engines.tgi import TGI
from app.backends.engines.vllm import VLLM

__all__ = ["ENGINES", "OTHER", "VLLM", "Engine", "recognise"]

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
