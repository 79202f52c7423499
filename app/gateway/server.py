"""The gateway's routes, and the process that serves them."""

import asyncio
import logging
import signal
import threading
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace
from functools import partial

import aiohttp
import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler

from app.access.local import is_loopback
from app.flex import links
from app.flex.service import FlexService
from app.gateway.directory import Directory
from app.gateway.events import Publisher
from app.gateway.flex import serve_link
from app.gateway.proxy import TOKENIZER_ROUTES, Proxy
from app.http.errors import ApiError
from app.http.replies import REQUEST_ID, request_id_of
from app.infra.broker import Broker
from app.infra.db import Database
from app.infra.sockets import allow_many_connections
from app.settings import Settings

log = logging.getLogger(__name__)

# A list of what may pass, since vLLM also has routes that pause it or load weights and adapters.
INFERENCE_ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/pooling",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
)


class GatewayError(Exception):
    """The gateway cannot start. The message says what to do."""


def require_redis(settings: Settings) -> str:
    if settings.redis_url is None:
        raise GatewayError(
            "The gateway needs Redis, to tell the dispatcher of each chat. Set --redis-url to the "
            "one that the workers use, or install redis-server or valkey-server (with apt, brew or "
            "conda) and run `slackwater serve --gateway-port`, which starts a private one."
        )
    return settings.redis_url


def run_gateway(settings: Settings, port: int, drain_seconds: float = 1.0) -> None:
    """Serve until SIGTERM or SIGINT, then give open chats `drain_seconds` to finish."""

    async def serve() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with serving(settings, port, drain_seconds):
            log.info("The gateway for chat is at http://%s:%d/v1", settings.host, port)
            await stop.wait()

    uvloop.run(serve())


@asynccontextmanager
async def serving(settings: Settings, port: int, drain_seconds: float) -> AsyncIterator[int]:
    """Listen, and give the port."""
    publisher = Publisher(require_redis(settings))
    allow_many_connections()
    async with AsyncExitStack() as stack:
        db = stack.enter_context(closing(Database(settings.database)))
        broker = stack.enter_context(closing(Broker(settings)))
        directory = Directory(db, settings.operator_key)
        await asyncio.to_thread(directory.refresh)
        if directory.keys.is_open and not is_loopback(settings.host):
            raise GatewayError(
                f"There are no API keys, so the gateway will not listen on {settings.host}. "
                "Create one with `slackwater keys create`, or set SLACKWATER_OPERATOR_KEY."
            )
        stop = threading.Event()
        # A daemon, since a call to a database that hangs must not keep the process alive.
        threading.Thread(target=directory.follow, args=(stop,), daemon=True).start()
        stack.callback(stop.set)
        publishing = asyncio.create_task(publisher.run())
        stack.push_async_callback(asyncio.wait, [publishing])
        stack.callback(publishing.cancel)

        async def health(_: web.Request) -> web.Response:
            # Always 200: a load balancer must not take chat away because batch work is in trouble.
            states = {"database": directory.fresh, "redis": bool(publisher.connected)}
            return web.json_response(states)

        flex = FlexService(replace(settings, port=port), db, broker)
        proxy = Proxy(directory, publisher, await stack.enter_async_context(_session()), flex)
        app = web.Application(middlewares=[_errors], client_max_size=settings.max_line_bytes)
        app.add_routes(
            web.post(path, proxy.forward) for path in INFERENCE_ROUTES + TOKENIZER_ROUTES
        )
        app.add_routes([web.get("/v1/models", proxy.models), web.get("/healthz", health)])
        app.add_routes([web.post(links.PATH, partial(serve_link, flex))])
        # aiohttp waits for its timeout twice before it cancels a handler.
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=drain_seconds / 2
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.push_async_callback(flex.close)
        try:
            await web.TCPSite(runner, settings.host, port, backlog=2048).start()
        except OSError as error:
            address = f"{settings.host}:{port}"
            raise GatewayError(f"The gateway cannot listen on {address}: {error}") from error
        yield runner.addresses[0][1]


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # vLLM closes a connection that has been idle for 5 s.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=5),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as refusal:
        error = refusal
    except web.RequestPayloadError:
        error = ApiError(400, "The body does not match its Content-Encoding.", code="invalid_body")
    except web.HTTPClientError as unrouted:
        route = f"{request.method} {request.path[:200]!r}"
        message = f"The gateway forwards inference routes only, and {route} is not one."
        error = ApiError(unrouted.status, message, code="route_not_forwarded")
    except aiohttp.ClientError:
        error = ApiError(502, "The backend closed the connection.", code="backend_failed")
    headers = error.headers | {REQUEST_ID: request_id_of(request.headers)}
    return web.json_response(error.body(), status=error.status, headers=headers)
