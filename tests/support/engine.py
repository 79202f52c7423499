"""The simulated engine on a thread of the test process, with faults that a test can switch.

with SimEngine() as engine:               # instant; SimEngine(H100) or SimEngine(CPU) take time
    engine.status = 503                   # set any fault at any time, or as a keyword
    ...
    assert engine.priorities == {10}
"""

import asyncio
import json
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import httpx2
from aiohttp import web

from bench.engine import INSTANT, Profile
from bench.engine.server import LiveEngine, create_app, serving

TOKENIZER_ROUTES = ("/tokenize", "/detokenize")
SERVER_FLAGS = ("model", "reasoning", "max_new_tokens", "presence_penalty")
UNLOGGED = "X-Test-Unlogged"
# These follow the source of SGLang 1.0.1, with priority scheduling on, and of TGI's v3 backend.
GAUGES = {
    "sglang": 'sglang:num_running_reqs{{model_name="m",priority="",tp_rank="0"}} {running}.0\n'
    'sglang:num_running_reqs{{model_name="m",priority="0",tp_rank="0"}} {running}.0\n'
    'sglang:num_queue_reqs{{model_name="m",priority="",tp_rank="0"}} {waiting}.0\n',
    "tgi": "tgi_batch_current_size {running}\ntgi_queue_size {waiting}\n",
}


@dataclass
class Seen:
    """One inference request, as it arrived."""

    path: str
    raw: bytes
    body: dict
    headers: dict
    """Names are in lower case."""
    at: float
    ended_at: float | None = None
    disconnected: bool = False

    @property
    def priority(self):
        header = self.headers.get("x-vllm-priority")
        return self.body.get("priority") if header is None else int(header)


def error(status, message, kind="BadRequestError", headers=None):
    body = {"error": {"message": message, "type": kind, "param": None, "code": status}}
    return web.json_response(body, status=status, headers=headers)


@dataclass
class SimEngine:
    profile: Profile = INSTANT
    model: str = "test-model"
    """A new name takes effect at once; the old one then gets a 404."""
    port: int = 0
    max_model_len: int = 8192
    reasoning: bool = False
    """As with a reasoning parser."""
    max_new_tokens: int | None = None
    presence_penalty: float = 0.0
    """The server's default."""

    slowness: float = 1.0
    """Multiplies every step."""
    metrics: bool = True
    tokenize: bool = True
    absent_status: int = 404
    """What those two answer when they are off."""
    poses_as: str | None = None
    """`sglang` or `tgi`, whose owner and gauges it then shows, or any other owner."""
    card: dict = field(default_factory=dict)
    """Changes to its entry in /v1/models, such as another `root`. None removes a key."""
    replicas: int = 1
    """Successive /metrics pages seem to come from so many servers."""
    api_key: str | None = None
    hang: bool = False
    """Inference requests wait, unseen by the metrics, until this is False again."""
    stalls: Callable[[Seen], bool] | None = None
    """The same, for the requests of which it is true."""
    alias: str | None = None
    """A second model that it lists and serves."""
    on_first_use: str | None = None
    """A model that becomes its `alias` once a request names it, as with a LoRA resolver."""
    dead: bool = False
    """Its engine has died, and its API server has yet to exit: /health and inference fail."""
    status: int | None = None
    """Every inference request gets this error."""
    cut_streams: int = 0
    """So many of the next streams lose their connection after `cut_after` events."""
    abort_streams: int = 0
    """So many of the next streams end with `finish_reason: "abort"` after `cut_after` events."""
    cut_after: int = 3
    intercept: Callable[[Seen], web.Response | None] | None = None
    """May answer an inference request in the engine's place, say with `error(500, "boom")`."""

    requests: list[Seen] = field(default_factory=list)
    live: LiveEngine | None = None
    _open: dict[int, Seen] = field(default_factory=dict)
    _scrapes = 0

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if self.live and name in ("live", "slowness", *SERVER_FLAGS):
            self.live.core.slowness = self.slowness
            for flag in SERVER_FLAGS:
                setattr(self.live, flag, getattr(self, flag))

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def priorities(self):
        return {seen.priority for seen in self.requests}

    @property
    def open(self):
        return list(self._open.values())

    @property
    def cards(self):
        reply = httpx2.get(f"{self.url}/v1/models", trust_env=False)
        return {card["id"]: card for card in reply.json()["data"]}

    def answer(self, path, body):
        """The undisturbed reply to a request. It passes every fault, and is not logged."""
        headers = {"Content-Type": "application/json", UNLOGGED: "1"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)

    def start(self):
        """After `stop`, this is a restart: the same port, with empty counters and cache."""
        ready = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(ready)), daemon=True)
        self._thread.start()
        self.port = ready.result(timeout=60)
        return self

    def stop(self):
        """Open requests lose their connections, as in a crash."""
        with suppress(RuntimeError):  # it has stopped already
            self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def crash(self):
        """`stop`, for an `intercept` to return: no reply is sent."""
        self._stopping.set()
        raise asyncio.CancelledError

    __enter__ = start

    def __exit__(self, *_):
        self.stop()

    async def _serve(self, ready):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        self.live = LiveEngine(self.profile, self.model, self.max_model_len)
        app = create_app(self.live)
        app.middlewares.insert(0, self._misbehave)
        app.on_response_prepare.append(self._break_stream)
        try:
            async with serving(app, "127.0.0.1", self.port) as port:
                ready.set_result(port)
                await self._stopping.wait()
        except OSError as failure:
            ready.set_exception(failure)

    @web.middleware
    async def _misbehave(self, request, handler):
        path = request.path
        if UNLOGGED in request.headers:
            return await handler(request)
        if (path == "/metrics" and not self.metrics) or (
            path in TOKENIZER_ROUTES and not self.tokenize
        ):
            return web.json_response({"detail": "Not Found"}, status=self.absent_status)
        if self.poses_as and path in ("/metrics", "/v1/models"):
            return self._pose(path)
        if path == "/metrics" and self.replicas > 1:
            self._scrapes += 1
            self.live.started_at = 1e9 + self._scrapes % self.replicas
        key = request.headers.get("Authorization")
        if self.api_key and path.startswith(("/v1", "/v2")) and key != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if self.dead and path == "/health":
            return web.Response(status=503)
        raw, body = await request.read(), {}
        if self.on_first_use and f'"{self.on_first_use}"'.encode() in raw:
            self.alias = self.on_first_use
        if self.alias and path == "/v1/models":
            [card] = json.loads((await handler(request)).body)["data"]
            return web.json_response({"data": [card, card | {"id": self.alias, "root": "other"}]})
        if self.card and path == "/v1/models":
            [card] = json.loads((await handler(request)).body)["data"]
            card = {k: v for k, v in (card | self.card).items() if self.card.get(k, 0) is not None}
            return web.json_response({"data": [card]})
        if self.alias:
            request._read_bytes = raw.replace(
                *(f'"{m}"'.encode() for m in (self.alias, self.model))
            )
        if request.method != "POST" or path in TOKENIZER_ROUTES:
            return await handler(request)

        with suppress(ValueError, TypeError, RecursionError):
            body = dict(json.loads(raw))
        headers = {name.lower(): value for name, value in request.headers.items()}
        seen = Seen(path, raw, body, headers, time.monotonic())
        self.requests.append(seen)
        self._open[id(seen)] = seen
        try:
            while self.hang or (self.stalls and self.stalls(seen)):
                await asyncio.sleep(0.02)
            fault = self._fault(seen)
            return await handler(request) if fault is None else fault
        except asyncio.CancelledError:
            seen.disconnected = True
            raise
        finally:
            seen.disconnected |= request.transport is None or request.transport.is_closing()
            seen.ended_at = time.monotonic()
            del self._open[id(seen)]

    def _pose(self, path):
        if path == "/v1/models":
            owner = self.model if self.poses_as == "tgi" else self.poses_as
            return web.json_response({"data": [{"id": self.model, "owned_by": owner}]})
        sample = self.live.core.sample()
        page = GAUGES.get(self.poses_as, "")
        return web.Response(text=page.format(running=sample.running, waiting=sample.waiting))

    def _fault(self, seen):
        if self.dead:
            return error(500, "EngineCore encountered an issue.", "InternalServerError")
        if self.status:
            return error(self.status, "The engine is failing on request.", "ServerError")
        return self.intercept(seen) if self.intercept else None

    async def _break_stream(self, request, response):
        if response.content_type != "text/event-stream" or UNLOGGED in request.headers:
            return
        if not (self.cut_streams or self.abort_streams):
            return
        cut = self.cut_streams > 0
        self.cut_streams -= cut
        self.abort_streams -= not cut
        write, write_eof, left = response.write, response.write_eof, self.cut_after

        async def write_some(data):
            nonlocal left
            for event in data.split(b"\n\n")[:-1]:
                if left == 0 and cut:
                    request.transport.close()
                    raise ConnectionResetError
                if left <= 0 and b'"finish_reason":null' in event:
                    last = event.replace(b'"finish_reason":null', b'"finish_reason":"abort"')
                    await write(last + b"\n\ndata: [DONE]\n\n")
                    raise ConnectionResetError
                left -= 1
                await write(event + b"\n\n")

        async def write_last(data=b""):
            await write_some(data)
            await write_eof()

        response.write, response.write_eof = write_some, write_last


@contextmanager
def chatting(url, model="test-model", tokens=24, users=1):
    """Users who ask again as soon as they are answered, for as long as the block runs."""
    leave, messages = threading.Event(), [{"role": "user", "content": "Hello"}]
    body = {"model": model, "messages": messages, "max_tokens": tokens, "ignore_eos": True}

    def chat():
        with httpx2.Client(timeout=120, trust_env=False, headers={UNLOGGED: "1"}) as http:
            while not leave.is_set():
                http.post(f"{url}/v1/chat/completions", json=body).raise_for_status()

    with ThreadPoolExecutor(users) as pool:
        chats = [pool.submit(chat) for _ in range(users)]
        try:
            yield
        finally:
            leave.set()
    for user in chats:
        user.result()
