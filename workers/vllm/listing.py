"""Ask the backends for their models now, since what is stored can be some seconds old."""

import asyncio
from collections.abc import Sequence

from app.backends.models import Backend
from app.backends.registry import api_key, save_models
from app.backends.tls import tls_context
from app.db import Database
from workers.vllm.client import Client
from workers.vllm.failures import Failure


def refresh_models(db: Database, backends: Sequence[Backend]) -> list[str]:
    """Returns a sentence for each backend that did not say."""

    async def ask(backend: Backend) -> str | None:
        try:
            async with Client(backend.url, api_key(backend), tls_context(backend)) as client:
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
