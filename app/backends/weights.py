"""Which weights stand behind a model's name, as far as a backend shows them."""

import asyncio
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp

from app.backends.models import Backend
from app.backends.repository import api_key
from app.backends.tls import tls_context

Cards = Mapping[str, Mapping[str, Any]]
"""The entries of `/v1/models`, by id."""

_TIMEOUT = aiohttp.ClientTimeout(total=5)
# These change with a restart, a flag or a proxy, while the weights stay the same.
_NOT_OF_WEIGHTS = {"created", "permission", "owned_by", "object", "max_model_len"}


def weights_id(cards: Cards, model: str, declared: Sequence[str] = ()) -> str:
    """It changes with the model's `root`, with that of an adapter's base, or with `declared`."""
    card = cards.get(model, {})
    shown = [
        {key: value for key, value in part.items() if key not in _NOT_OF_WEIGHTS}
        for part in (card, cards.get(str(card.get("parent")), {}))
    ]
    return hashlib.sha256(json.dumps([*shown, *declared], sort_keys=True).encode()).hexdigest()[:16]


def cards_now(backends: Sequence[Backend]) -> dict[str, Cards]:
    """By the name of each backend that answers. Its stored list may be from before a rollout."""

    async def ask(session: aiohttp.ClientSession, backend: Backend) -> Cards | None:
        headers = {"Authorization": f"Bearer {key}"} if (key := api_key(backend)) else {}
        url, tls = f"{backend.url}/v1/models", tls_context(backend)
        try:
            async with session.get(url, headers=headers, ssl=tls, allow_redirects=False) as reply:
                return {card["id"]: card for card in json.loads(await reply.read())["data"]}
        except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError):
            return None

    async def ask_all() -> list[Cards | None]:
        async with aiohttp.ClientSession(timeout=_TIMEOUT) as session:
            return await asyncio.gather(*(ask(session, backend) for backend in backends))

    answers = zip(backends, asyncio.run(ask_all()), strict=True)
    return {backend.name: cards for backend, cards in answers if cards is not None}
