"""Give the plugin its settings, in one tiny request on whichever route the model serves."""

import asyncio
from contextlib import suppress

from slackwater_vllm.settings import Settings
from workers.engines.vllm.client import Body, Client, new_request_id
from workers.engines.vllm.control import BASIC_REQUESTS
from workers.engines.vllm.failures import Failure, Kind

# The plugin reads them as the request arrives, and may then hold it back like any batch work.
_ANSWER_SECONDS = 1.0


async def send_settings(client: Client, model: str, settings: Settings, ranks: int) -> None:
    """Only `/metrics` says whether they were taken, so no failure is raised."""
    fields = {"model": model, "priority": settings.batch_priority, "cache_salt": settings.to_salt()}
    await asyncio.gather(*(_send(client, fields, rank) for rank in range(ranks)))


async def _send(client: Client, fields: Body, rank: int) -> None:
    for path, prompt in BASIC_REQUESTS.items():
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await client.post_to_rank(
                        path, fields | prompt, rank, new_request_id("settings")
                    )
            return
        except Failure as failure:
            if failure.kind is not Kind.REJECTED:
                return
