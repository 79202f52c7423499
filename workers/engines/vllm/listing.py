"""Ask the backends for a model that none of them is known to serve.

The stored lists can be some seconds old. And a vLLM with a LoRA resolver lists an adapter only once
a request has named it, for which a call to /tokenize is enough.
"""

import asyncio
from collections.abc import Collection, Sequence

from app.backends.models import Backend
from app.backends.repository import api_key, save_models
from app.backends.tls import tls_context
from app.infra.db import Database
from workers.engines.vllm.client import Client
from workers.engines.vllm.failures import Failure


def look_for_models(db: Database, backends: Sequence[Backend], names: Collection[str]) -> list[str]:
    """Saves what they list. Returns a sentence for each backend that did not say."""

    async def ask(backend: Backend) -> str | None:
        try:
            async with Client(backend.url, api_key(backend), tls_context(backend)) as client:
                models = await client.models()
                if any([await _loads(client, name) for name in names if name not in models]):
                    models = await client.models()
        except Failure as failure:
            cause = f"answers HTTP {failure.status}" if failure.status else "does not answer"
            return f"The backend {backend.name} may serve it, but {cause}."
        if models != backend.models:
            await asyncio.to_thread(save_models, db, backend, models)
        return None

    async def ask_all() -> list[str | None]:
        return await asyncio.gather(*map(ask, backends))

    return [cause for cause in asyncio.run(ask_all()) if cause]


async def _loads(client: Client, name: str) -> bool:
    try:
        await client.count_tokens({"model": name, "prompt": "a"})
    except Failure as failure:
        if failure.status is None:
            raise
        return False
    return True
