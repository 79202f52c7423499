"""Tiny requests of our own: controls to compare a failed line with, and the plugin's settings."""

import asyncio
import secrets
import time
from contextlib import suppress

from slackwater_vllm.settings import PluginSettings, operator_key
from workers.engines.vllm.client import REQUEST_ID, Client, new_request_id
from workers.engines.vllm.failures import Failure, FailureKind
from workers.engines.vllm.shaping import CHAT, COMPLETIONS, RESPONSES, Body

# Whatever a model is for, it is served on one of these.
_BASIC_REQUESTS: dict[str, Body] = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    "/v1/embeddings": {"input": "a"},
    "/classify": {"input": "a"},
    "/v1/score": {"text_1": "a", "text_2": "a"},
}
_REQUESTS: dict[str, Body] = _BASIC_REQUESTS | {
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
    RESPONSES: {"input": "a", "max_output_tokens": 1, "store": False},
    "/v1/rerank": {"query": "a", "documents": ["a"]},
}
# About what a chat template makes of one letter.
PROMPT_TOKENS = 32
# The plugin reads its settings as they arrive, and may then hold the request like any batch work.
_SETTINGS_SECONDS = 1.0
# A router chooses the replica, so several copies of them go at once.
_COPIES_FOR_EACH_REPLICA = 4


async def send_control(client: Client, path: str, model: str, priority: int | None) -> None:
    """Raises a `Failure` if it is the backend that keeps lines for `path` from succeeding."""

    async def send(to: str) -> None:
        headers = {REQUEST_ID: new_request_id("control")}
        await client.answer(to, _REQUESTS[to] | {"model": model}, priority, headers)

    try:
        await send(path)
    except Failure as failure:
        # vLLM asks for its key on some routes only, so a wrong key would pass on another.
        if failure.kind is FailureKind.REJECTED and not failure.unauthorized:
            # If the model works on another route, the lines ask for something that it cannot do.
            for other in _BASIC_REQUESTS:
                if other != path:
                    with suppress(Failure):
                        return await send(other)
        raise


async def send_settings(
    client: Client, model: str, settings: PluginSettings, ranks: int, replicas: int = 1
) -> None:
    """Only `/metrics` says whether they were taken, so no failure is raised.

    With no key to sign them, the request only causes a step, after which the plugin reports.
    """
    fields: Body = {"model": model, "priority": settings.batch_priority}
    if key := operator_key():
        fields["cache_salt"] = settings.to_salt(key, time.time())

    async def send(rank: int) -> None:
        for path, basic in _BASIC_REQUESTS.items():
            # A router that goes by prefixes would send equal prompts to one replica.
            prompt = {name: secrets.token_hex(2) if v == "a" else v for name, v in basic.items()}
            headers = {REQUEST_ID: new_request_id("settings"), "X-data-parallel-rank": str(rank)}
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SETTINGS_SECONDS):
                        await client.answer(path, fields | prompt, None, headers)
                return
            except Failure as failure:
                if failure.kind is not FailureKind.REJECTED:
                    return

    copies = 1 if replicas == 1 else _COPIES_FOR_EACH_REPLICA * replicas
    await asyncio.gather(*(send(n % ranks) for n in range(ranks * copies)))
