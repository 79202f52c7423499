"""Simulated engines to measure against."""

import asyncio
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from bench.engine import Profile
from bench.engine.server import LiveEngine, create_app, serving
from bench.processes import free_port, running, slackwater
from bench.throughput.inputs import MARKUP, MODEL


@contextmanager
def instant_engine(folder: Path) -> Iterator[str]:
    """In a process of its own, for loads that would fill this one. Gives its URL."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = slackwater("sim-engine", "--instant", "--model", MODEL, "--port", port)
    with running(command, folder / "engine.log", f"{url}/health"):
        yield url


@dataclass(slots=True)
class Watched:
    urls: list[str] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)
    """When each line of a batch reached any of them, by `time.monotonic()`. Probes do not count."""
    refusal: int | None = None
    """The status that a prompt with markup gets, as from a proxy."""


@contextmanager
def watched_engines(profile: Profile, count: int = 1) -> Iterator[Watched]:
    """On a thread of this process, which can so see what arrives."""
    watched, stopping = Watched(), threading.Event()
    started: Future[None] = Future()

    @web.middleware
    async def note(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.headers.get("X-Request-Id", "").startswith("slackwater-batch"):
            watched.arrivals.append(time.monotonic())
        if watched.refusal and MARKUP.encode() in await request.read():
            return web.Response(status=watched.refusal, text="Blocked")
        return await handler(request)

    async def serve() -> None:
        async with AsyncExitStack() as servers:
            try:
                for _ in range(count):
                    app = create_app(LiveEngine(profile, MODEL))
                    app.middlewares.append(note)
                    port = await servers.enter_async_context(serving(app, "127.0.0.1", 0))
                    watched.urls.append(f"http://127.0.0.1:{port}")
            except OSError as error:
                started.set_exception(error)
                return
            started.set_result(None)
            await asyncio.to_thread(stopping.wait)

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    try:
        started.result()
        yield watched
    finally:
        stopping.set()
        thread.join()
