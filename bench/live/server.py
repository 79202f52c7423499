"""Requests of known sizes to any OpenAI-compatible server."""

import os
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import aiohttp

from bench.arms import BATCH_PRIORITY
from bench.results import ChatTiming
from bench.workloads import ChatRequest
from workers.engines.words import WORDS

CHAT = "/v1/chat/completions"


class ServerError(Exception):
    pass


@dataclass(slots=True)
class Server:
    url: str
    http: aiohttp.ClientSession
    model: str = ""
    template_tokens: int = 0

    def body(self, prompt_tokens: int, output_tokens: int, *stretches: Any) -> dict[str, Any]:
        """`stretches` are `(name, end)`: the same name gives the same words. The rest is new."""
        count, words = max(1, prompt_tokens - self.template_tokens), list[str]()
        for name, end in stretches:
            length = min(end or count, count) - len(words)
            words += random.Random(repr(name)).choices(WORDS, k=max(0, length))
        words += random.choices(WORDS, k=count - len(words))
        return {
            "model": self.model,
            "messages": [{"role": "user", "content": " ".join(words)}],
            "max_tokens": output_tokens,
            "ignore_eos": True,
        }

    async def chat(self, request: ChatRequest, salt: object, url: str | None = None) -> ChatTiming:
        """`salt` keeps one arm from finding another's chats in the prefix cache."""
        stretches = [((salt, name), end) for name, end in request.content]
        body = self.body(request.prompt_tokens, request.output_tokens, *stretches)
        sent_at, times = time.monotonic(), list[float]()
        async with self.http.post((url or self.url) + CHAT, json=body | {"stream": True}) as reply:
            await _check(reply)
            async for line in reply.content:
                if line.startswith(b'data: {"error"'):
                    raise ServerError(f"a chat failed: {line.decode(errors='replace')}")
                if line.startswith(b"data: {") and not (b'"role"' in line and b':""' in line):
                    times.append(time.monotonic())
        if not times:
            raise ServerError("a chat ended without a token")
        gaps = request.output_tokens - 1
        return ChatTiming(
            request.at,
            ttft=times[0] - sent_at,
            tpot=(times[-1] - times[0]) / gaps if gaps else None,
            stall=max((after - before for before, after in pairwise(times)), default=None),
        )

    async def usage_of(self, body: dict[str, Any]) -> tuple[int, int] | None:
        """Prompt and output tokens; None if the server is overloaded."""
        async with self.http.post(self.url + CHAT, json=body) as reply:
            if reply.status in (429, 503):
                return None
            await _check(reply)
            usage = (await reply.json())["usage"]
        return usage["prompt_tokens"], usage["completion_tokens"]


@asynccontextmanager
async def connected(url: str, model: str | None = None) -> AsyncIterator[Server]:
    key = os.environ.get("SLACKWATER_BACKEND_API_KEY")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        timeout=aiohttp.ClientTimeout(connect=10, sock_read=900),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    ) as http:
        server = Server(url.rstrip("/").removesuffix("/v1"), http)
        try:
            async with http.get(f"{server.url}/v1/models") as reply:
                await _check(reply)
                server.model = model or (await reply.json())["data"][0]["id"]
            usage = await server.usage_of(server.body(8, 4) | {"priority": BATCH_PRIORITY})
            server.template_tokens = usage[0] - 8 if usage else 0
            yield server
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(f"{server.url} failed: {error or 'no answer'}") from error


async def _check(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        raise ServerError(f"{reply.url} answered {reply.status}: {(await reply.text())[:300]}")
