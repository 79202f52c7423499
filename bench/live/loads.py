"""The batch side of each arm. A load runs for as long as its block does."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from bench.arms import BATCH_PRIORITY, WITH_PLUGIN, Arm
from bench.live.server import CHAT, Server, ServerError
from bench.processes import free_port, running, slackwater

Body = dict[str, Any]


class Done(NamedTuple):
    """The tokens of the requests that have finished so far."""

    prompt: int = 0
    output: int = 0
    wasted: int = 0


@dataclass(frozen=True, slots=True)
class Load:
    done: Callable[[], Awaitable[Done]]
    chat_url: str | None = None


@asynccontextmanager
async def direct(server: Server, arm: Arm, bodies: Iterator[Body]) -> AsyncIterator[Load]:
    """What a script would do: so many requests at once, straight at the server."""
    total, limit = Done(), 1 if arm.kind == "errors" else arm.limit

    async def send(place: int) -> None:
        nonlocal total, limit
        while True:
            usage = None
            if place < limit:
                usage = await server.usage_of(next(bodies) | {"priority": BATCH_PRIORITY})
                if arm.kind == "errors":
                    limit = min(limit + 1, arm.limit) if usage else max(1, limit // 2)
            if usage:
                total = Done(total.prompt + usage[0], total.output + usage[1])
            else:
                await asyncio.sleep(0.1)

    async def done() -> Done:
        for sender in senders:
            if sender.done():
                sender.result()
        return total

    senders = [asyncio.create_task(send(place)) for place in range(arm.limit)]
    try:
        yield Load(done)
    finally:
        for sender in senders:
            sender.cancel()
        await asyncio.gather(*senders, return_exceptions=True)


@asynccontextmanager
async def batch(
    server: Server, arm: Arm, bodies: Iterable[Body], folder: Path, contract: Path | None
) -> AsyncIterator[Load]:
    async def done() -> Done:
        found = await service.call("GET", path)
        if found["status"] != "in_progress" or found["request_counts"]["failed"]:
            raise ServerError(f"the batch should be running without errors, but is {found}")
        usage = found["usage"] or {"input_tokens": 0, "output_tokens": 0}
        wasted = found["slackwater"]["wasted_tokens"]
        return Done(usage["input_tokens"], usage["output_tokens"], wasted)

    form = aiohttp.FormData({"purpose": "batch"})
    rows = ({"custom_id": str(n), "url": CHAT, "body": body} for n, body in enumerate(bodies))
    form.add_field("file", io.BytesIO("\n".join(map(json.dumps, rows)).encode()), filename="b")
    async with _serving(server, arm, folder, contract) as service:
        upload = await service.call("POST", "/v1/files", data=form)
        create = {"input_file_id": upload["id"], "endpoint": CHAT, "completion_window": "24h"}
        path = "/v1/batches/" + (await service.call("POST", "/v1/batches", json=create))["id"]
        while (await service.call("GET", path))["status"] == "validating":
            await asyncio.sleep(0.2)
        yield Load(done, service.gateway_url)
        await service.call("POST", f"{path}/cancel")


@asynccontextmanager
async def flex(
    server: Server, arm: Arm, bodies: Iterator[Body], folder: Path, contract: Path | None
) -> AsyncIterator[Load]:
    """The script of `direct`, with only its URL changed."""

    async def done() -> Done:
        tokens = await callers.done()
        report = await service.call("GET", "/slackwater/v1/report")
        return tokens._replace(wasted=report["total"]["wasted_tokens"])

    async with _serving(server, arm, folder, contract) as service:
        while not (await service.call("GET", "/v1/models"))["data"]:
            await asyncio.sleep(0.2)
        async with direct(replace(server, url=service.url), arm, bodies) as callers:
            yield Load(done)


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


@asynccontextmanager
async def _serving(
    server: Server, arm: Arm, folder: Path, contract: Path | None
) -> AsyncIterator[_Service]:
    """The whole of `slackwater serve`. `folder` carries what it learned from window to window."""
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
