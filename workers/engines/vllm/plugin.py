"""Give the plugin its settings, in one tiny request on whichever route the model serves."""

import asyncio
import secrets
import time
from contextlib import suppress

from slackwater_vllm.settings import Settings, operator_key
from workers.engines.vllm.client import Body, Client, new_request_id
from workers.engines.vllm.control import BASIC_REQUESTS
from workers.engines.vllm.failures import Failure, Kind

# The plugin reads them as the request arrives, and may then hold it back like any batch work.
_ANSWER_SECONDS = 1.0
# A router chooses the replica, so several go at once.
_COPIES_FOR_EACH_REPLICA = 4


async def send_settings(
    client: Client, model: str, settings: Settings, ranks: int, replicas: int = 1
) -> None:
    """Only `/metrics` says whether they were taken, so no failure is raised.

    With no key to sign them, the request only causes a step, after which the plugin reports.
    """
    fields: Body = {"model": model, "priority": settings.batch_priority}
    if key := operator_key():
        fields["cache_salt"] = settings.to_salt(key, time.time())
    copies = 1 if replicas == 1 else _COPIES_FOR_EACH_REPLICA * replicas
    await asyncio.gather(*(_send(client, fields, n % ranks) for n in range(ranks * copies)))


async def _send(client: Client, fields: Body, rank: int) -> None:
    for path, basic in BASIC_REQUESTS.items():
        # A router that goes by prefixes would send equal prompts to one replica.
        prompt = {name: secrets.token_hex(2) if v == "a" else v for name, v in basic.items()}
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
