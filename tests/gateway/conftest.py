import asyncio
import socket
import subprocess
import tempfile
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from pathlib import Path

import aiohttp
import pytest
import yaml
from redis.asyncio import Redis

from app.access.caller import LOCAL_CALLER
from app.backends.repository import save_models
from app.contract.live import live_version
from app.contract.schemas import ApplyRequest
from app.contract.versions import apply
from app.fleet.registry import register
from app.gateway.events import channel, subscribe
from app.gateway.server import serving
from app.keys.schemas import KeyRequest
from app.keys.service import create_key
from bench.engine import H100
from tests.support.engine import SimEngine
from tests.support.stack import wait_until
from workers.runtime.embedded import find_redis


class PrivateRedis:
    def __init__(self, folder):
        self.socket = Path(folder) / "redis.sock"
        self.url = f"unix://{self.socket}"
        self.process = None

    def start(self):
        program = find_redis()
        assert program, "needs redis-server or valkey-server"
        flags = ["--port", "0", "--unixsocket", self.socket, "--save", ""]
        self.process = subprocess.Popen([program, *flags], stdout=subprocess.DEVNULL)
        wait_until(self._listens)

    def _listens(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.socket.unlink(missing_ok=True)


class Rig:
    """A gateway on the test's own loop, before the backend `main`."""

    def __init__(self, services, engine, redis, stack):
        self.services, self.engine, self.redis, self.stack = services, engine, redis, stack
        self.settings = replace(services.settings, redis_url=redis.url)
        self.events = []
        self._register("main", engine)

    def _register(self, name, engine):
        """With its model, as a worker would have listed it."""
        backend = register(self.services.db, f"{name}={engine.url}")
        save_models(self.services.db, backend, {engine.model: {"owned_by": "vllm"}})

    async def start(self, **settings):
        port = await self.stack.enter_async_context(
            serving(replace(self.settings, **settings), 0, 0.1)
        )
        self.url = f"http://127.0.0.1:{port}"
        self.http = await self.stack.enter_async_context(aiohttp.ClientSession(self.url))

    async def listen(self):
        """Start Redis, and collect what a dispatcher would hear."""

        async def collect():
            async with aclosing(subscribe(self.redis.url, "main")) as events:
                async for event in events:
                    self.events.append(event)

        self.redis.start()
        collecting = asyncio.create_task(collect())
        self.stack.push_async_callback(asyncio.wait, [collecting])
        self.stack.callback(collecting.cancel)
        await self.connected()

    async def connected(self):
        async with asyncio.timeout(30), Redis.from_url(self.redis.url) as redis:
            while not ((await redis.pubsub_numsub(channel("main")))[0][1]):
                await asyncio.sleep(0.02)
        await self.health_becomes(redis=True)

    async def health_becomes(self, **wanted):
        async with asyncio.timeout(30):
            while not wanted.items() <= (await (await self.http.get("/healthz")).json()).items():
                await asyncio.sleep(0.02)

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                await asyncio.sleep(0.01)

    def add_backend(self, name, **setup):
        engine = self.stack.enter_context(SimEngine(**setup))
        self._register(name, engine)
        return engine

    def contract(self, interactive=None, agent=None, **rest):
        classes = {
            "interactive": {"traffic": "gateway", "priority": 0, **(interactive or {})},
            "agent": {"traffic": "gateway", "priority": 5, **(agent or {})},
            "batch": {"priority": 10},
        }
        with self.services.db.read() as session:
            base = live_version(session).version
        text = yaml.safe_dump({"classes": classes, **rest})
        apply(self.services.db, LOCAL_CALLER, ApplyRequest(text=text, base_version=base))

    def key(self, name, **details):
        made = create_key(self.services, LOCAL_CALLER, KeyRequest(name=name, **details))
        return {"Authorization": f"Bearer {made.secret}"}

    async def chat(self, headers=None, **body):
        """The reply, with its body still unread."""
        messages = [{"role": "user", "content": "Name a river."}]
        body = {"model": "test-model", "messages": messages, "max_tokens": 3, **body}
        return await self.http.post("/v1/chat/completions", json=body, headers=headers)

    async def endless_chat(self, headers=None):
        reply = await self.chat(headers, stream=True, max_tokens=8000, ignore_eos=True)
        await reply.content.readany()
        return reply


@pytest.fixture
def redis():
    """Not running until started. A socket's path has to be shorter than `tmp_path` is."""
    with tempfile.TemporaryDirectory() as folder:
        server = PrivateRedis(folder)
        yield server
        server.stop()


@pytest.fixture
async def rig(services, redis, monkeypatch):
    monkeypatch.delenv("SLACKWATER_BACKEND_API_KEY", raising=False)
    async with AsyncExitStack() as stack:
        yield Rig(services, stack.enter_context(SimEngine(H100)), redis, stack)
