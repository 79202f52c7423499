"""The batch side of each arm. A load runs for as long as its block does."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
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
async def service(
    server: Server, arm: Arm, bodies: Iterable[Body], folder: Path, contract: Path | None
) -> AsyncIterator[Load]:
    """The whole of `slackwater serve`. `folder` carries what it learned from window to window."""
    port, gateway_port = free_port(), free_port() if arm.kind == "gateway" else None
    url = f"http://127.0.0.1:{port}"
    command = slackwater("serve", "--backend", server.url, "--port", port, "--data-dir", folder)
    command += ["--gateway-port", str(gateway_port)] if gateway_port else []
    command += ["--contract", str(contract)] if contract else []

    async def call(method: str, path: str, **how: Any) -> Any:
        async with http.request(method, url + path, **how) as reply:
            if not reply.ok:
                raise ServerError(f"Slackwater answered {reply.status}: {await reply.text()}")
            return await reply.json()

    async def done() -> Done:
        batch = await call("GET", path)
        if batch["status"] != "in_progress" or batch["request_counts"]["failed"]:
            raise ServerError(f"the batch should be running without errors, but is {batch}")
        usage = batch["usage"] or {"input_tokens": 0, "output_tokens": 0}
        wasted = batch["slackwater"]["wasted_tokens"]
        return Done(usage["input_tokens"], usage["output_tokens"], wasted)

    form = aiohttp.FormData({"purpose": "batch"})
    rows = ({"custom_id": str(n), "url": CHAT, "body": body} for n, body in enumerate(bodies))
    form.add_field("file", io.BytesIO("\n".join(map(json.dumps, rows)).encode()), filename="b")
    with ExitStack() as processes:
        started = running(command, folder.with_suffix(".log"), f"{url}/healthz")
        await asyncio.to_thread(processes.enter_context, started)
        async with aiohttp.ClientSession() as http:
            upload = await call("POST", "/v1/files", data=form)
            create = {"input_file_id": upload["id"], "endpoint": CHAT, "completion_window": "24h"}
            path = "/v1/batches/" + (await call("POST", "/v1/batches", json=create))["id"]
            while (await call("GET", path))["status"] == "validating":
                await asyncio.sleep(0.2)
            yield Load(done, f"http://127.0.0.1:{gateway_port}" if gateway_port else None)
            (backend,) = (await call("GET", "/slackwater/v1/backends"))["data"]
            if arm.kind in WITH_PLUGIN and backend["figures"].get("sight") != "plugin":
                raise ServerError(f"the plugin is not pacing {server.url}: see `slackwater doctor`")
            await call("POST", f"{path}/cancel")
