"""The batch side of each arm. A load runs for as long as its block does."""

import asyncio
import io
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import aiohttp

from app.experiment.blocks import Block, Windows
from bench.arms import BATCH_PRIORITY, WITH_PLUGIN, Arm
from bench.live.server import CHAT, Server, ServerError
from bench.processes import free_port, running, slackwater

Body = dict[str, Any]


# A script's requests are closed as a control window begins, so the engine soon settles.
_WINDOW_SECONDS, _SETTLE_SECONDS, _GUARD_SECONDS = 16, 3.0, 2.0
_RENEW_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Load:
    tokens: Callable[[], Awaitable[int]]
    """Those of the requests that have finished so far."""
    experiment: Callable[[float], Awaitable[tuple[list[Windows], float]]]
    """Take control windows for so long. Return them, and the tokens a second in the others."""
    chat_url: str | None = None


class _Script:
    """What a script would do: so many requests at once, straight at the server."""

    def __init__(self, server: Server, arm: Arm, bodies: Iterator[Body]) -> None:
        self._server, self._arm, self._bodies = server, arm, bodies
        self._limit = 1 if arm.kind == "errors" else arm.limit
        self._senders: list[asyncio.Task[None]] = []
        self._tokens = 0
        self._block: Block | None = None

    def start(self) -> None:
        self._senders = [asyncio.create_task(self._send(n)) for n in range(self._arm.limit)]

    async def stop(self) -> None:
        senders, self._senders = self._senders, []
        for sender in senders:
            sender.cancel()
        for result in await asyncio.gather(*senders, return_exceptions=True):
            if isinstance(result, Exception):
                raise result

    async def tokens(self) -> int:
        return self._tokens

    async def experiment(self, seconds: float) -> tuple[list[Windows], float]:
        blocks, start = list[Block](), time.time()
        end = start + seconds
        while (
            block := Block.after(start, _WINDOW_SECONDS, 2, _SETTLE_SECONDS, _GUARD_SECONDS)
        ).end <= end:
            blocks.append(block)
            self._block, start = block, block.end
            await asyncio.sleep(block.control_from - time.time())
            await self.stop()
            await asyncio.sleep(block.control_from + block.window_seconds - time.time())
            self.start()
            await asyncio.sleep(block.end - time.time())
        tokens = sum(block.input_tokens + block.output_tokens for block in blocks)
        return [*blocks], tokens / (sum(block.batch_seconds for block in blocks) or 1)

    async def _send(self, place: int) -> None:
        while True:
            usage = None
            if place < self._limit:
                usage = await self._server.usage_of(
                    next(self._bodies) | {"priority": BATCH_PRIORITY}
                )
                if self._arm.kind == "errors":
                    self._limit = (
                        min(self._limit + 1, self._arm.limit) if usage else max(1, self._limit // 2)
                    )
            if not usage:
                await asyncio.sleep(0.1)
                continue
            self._tokens += sum(usage)
            if self._block:
                self._block.answered(time.time(), *usage)


@asynccontextmanager
async def direct(server: Server, arm: Arm, bodies: Iterator[Body]) -> AsyncIterator[Load]:
    (script := _Script(server, arm, bodies)).start()
    try:
        yield Load(script.tokens, script.experiment)
    finally:
        await script.stop()


@asynccontextmanager
async def batch(
    server: Server, arm: Arm, bodies: Iterable[Body], folder: Path, contract: Path | None
) -> AsyncIterator[Load]:
    async def tokens() -> int:
        found = await service.call("GET", path)
        if found["status"] != "in_progress" or found["request_counts"]["failed"]:
            raise ServerError(f"the batch should be running without errors, but is {found}")
        usage = found["usage"] or {"input_tokens": 0, "output_tokens": 0}
        return int(usage["input_tokens"] + usage["output_tokens"])

    form = aiohttp.FormData({"purpose": "batch"})
    rows = ({"custom_id": str(n), "url": CHAT, "body": body} for n, body in enumerate(bodies))
    form.add_field("file", io.BytesIO("\n".join(map(json.dumps, rows)).encode()), filename="b")
    async with _serving(server, arm, folder, contract) as service:
        upload = await service.call("POST", "/v1/files", data=form)
        create = {"input_file_id": upload["id"], "endpoint": CHAT, "completion_window": "24h"}
        path = "/v1/batches/" + (await service.call("POST", "/v1/batches", json=create))["id"]
        while (await service.call("GET", path))["status"] == "validating":
            await asyncio.sleep(0.2)
        yield Load(tokens, service.prove, service.gateway_url)
        await tokens()
        await service.call("POST", f"{path}/cancel")


@asynccontextmanager
async def flex(
    server: Server, arm: Arm, bodies: Iterator[Body], folder: Path, contract: Path | None
) -> AsyncIterator[Load]:
    """The script of `direct`, with only its URL changed."""
    async with _serving(server, arm, folder, contract) as service:
        while not (await service.call("GET", "/v1/models"))["data"]:
            await asyncio.sleep(0.2)
        async with direct(replace(server, url=service.url), arm, bodies) as callers:
            yield Load(callers.tokens, service.prove)


@dataclass(frozen=True, slots=True)
class _Service:
    url: str
    gateway_url: str | None
    http: aiohttp.ClientSession

    async def call(self, method: str, path: str, **how: Any) -> Any:
        async with self.http.request(method, self.url + path, **how) as reply:
            if not reply.ok:
                raise ServerError(f"Slackwater answered {reply.status}: {await reply.text()}")
            return await reply.json()

    async def prove(self, seconds: float) -> tuple[list[Windows], float]:
        route = "/slackwater/v1/proofs"
        proof = await self.call("POST", route, json={"duration": f"{round(seconds)}s"})
        while proof["running"]:
            await asyncio.sleep(min(_RENEW_SECONDS, max(0.1, seconds - proof["seconds"])))
            proof = await self.call("POST", f"{route}/{proof['id']}/renew")
        (found,) = proof["backends"]
        return [Windows(**block) for block in found["schedule"]], found["tokens_per_second"] or 0.0


@asynccontextmanager
async def _serving(
    server: Server, arm: Arm, folder: Path, contract: Path | None
) -> AsyncIterator[_Service]:
    """The whole of `slackwater serve`."""
    port, gateway_port = free_port(), free_port() if arm.kind == "gateway" else None
    url = f"http://127.0.0.1:{port}"
    command = slackwater("serve", "--backend", server.url, "--port", port, "--data-dir", folder)
    command += ["--gateway-port", str(gateway_port)] if gateway_port else []
    command += ["--contract", str(contract)] if contract else []
    with ExitStack() as processes:
        started = running(command, folder.with_suffix(".log"), f"{url}/healthz")
        await asyncio.to_thread(processes.enter_context, started)
        async with aiohttp.ClientSession() as http:
            gateway_url = f"http://127.0.0.1:{gateway_port}" if gateway_port else None
            yield (service := _Service(url, gateway_url, http))
            (backend,) = (await service.call("GET", "/slackwater/v1/backends"))["data"]
            if arm.kind in WITH_PLUGIN and backend["figures"].get("sight") != "plugin":
                raise ServerError(f"the plugin is not pacing {server.url}: see `slackwater doctor`")
