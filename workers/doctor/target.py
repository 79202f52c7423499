"""The backend under examination."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson

from app.backends.engines import VLLM, Engine
from workers.engines.load import Reading, parse_page
from workers.governor.signals import EngineSample


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    text: str

    def field(self, name: str) -> Any:
        with suppress(ValueError, LookupError, TypeError):
            return orjson.loads(self.text)[name]
        return None


class Target:
    def __init__(self, url: str) -> None:
        key = os.environ.get("SLACKWATER_BACKEND_API_KEY", "").strip()
        self.url, self.has_key = url, bool(key)
        self.session = aiohttp.ClientSession(
            # A new connection each time lets a load balancer show its other replicas.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Authorization": f"Bearer {key}"} if key else None,
        )

    async def call(
        self, path: str, body: dict[str, Any] | None = None, timeout: float | None = 15
    ) -> Reply:
        async with self.session.request(
            "GET" if body is None else "POST",
            self.url + path,
            json=body,
            timeout=aiohttp.ClientTimeout(total=timeout),
            allow_redirects=False,
        ) as reply:
            return Reply(reply.status, await reply.text(errors="replace"))

    async def sample(self) -> EngineSample | None:
        return (await self.read(VLLM)).sample

    async def read(self, engine: Engine) -> Reading:
        reply = await self.call("/metrics")
        return parse_page(reply.text if reply.status == 200 else "", engine)
