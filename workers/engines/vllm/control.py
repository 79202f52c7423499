"""The smallest good request for each route. One that is sent to compare with is a control."""

from contextlib import suppress

from workers.engines.vllm.client import Body, Client, new_request_id
from workers.engines.vllm.failures import Failure, Kind
from workers.engines.vllm.shaping import CHAT, COMPLETIONS, RESPONSES

# Whatever a model is for, it is served on one of these.
BASIC_REQUESTS: dict[str, Body] = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    "/v1/embeddings": {"input": "a"},
    "/classify": {"input": "a"},
    "/v1/score": {"text_1": "a", "text_2": "a"},
}
_REQUESTS: dict[str, Body] = BASIC_REQUESTS | {
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
    RESPONSES: {"input": "a", "max_output_tokens": 1, "store": False},
    "/v1/rerank": {"query": "a", "documents": ["a"]},
}
# About what a chat template makes of one letter.
PROMPT_TOKENS = 32


async def send_control(client: Client, path: str, model: str, priority: int | None) -> None:
    """Raises a `Failure` if it is the backend that keeps lines for `path` from succeeding."""

    async def send(to: str) -> None:
        await client.post(to, _REQUESTS[to] | {"model": model}, priority, new_request_id("control"))

    try:
        await send(path)
    except Failure as failure:
        # vLLM asks for its key on some routes only, so a wrong key would pass on another.
        if failure.kind is Kind.REJECTED and not failure.unauthorized:
            # If the model works on another route, the lines ask for something that it cannot do.
            for other in BASIC_REQUESTS:
                if other != path:
                    with suppress(Failure):
                        return await send(other)
        raise
