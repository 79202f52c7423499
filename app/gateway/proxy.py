"""One request's way through the gateway: admit, announce, forward, and relay the reply."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web

from app.access.caller import LOCAL_CALLER, Caller
from app.access.peers import Peer
from app.backends.engines import VLLM
from app.contract.document import Contract
from app.contract.guard import check_prompt, guard_body, limit_output, refuses_salt, without_salt
from app.flex.service import TENANT_BYTES, FlexService
from app.gateway import access
from app.gateway.admission import Admission, Ticket
from app.gateway.chat import Chat
from app.gateway.directory import Directory, Upstream
from app.gateway.events import Publisher
from app.gateway.flex import serve_flex
from app.gateway.shaping import Incoming, backend_headers, end_to_end
from app.http.bodies import Budget, parsed_bytes, read_body
from app.http.errors import ApiError

log = logging.getLogger(__name__)

# A backend that could not be reached is tried last for this long.
_SHUN_SECONDS = 5.0
# For one tenant's open and queued chats, which may hold images and are kept parsed too.
_FORWARDED_BYTES = 512 * 1024**2


class _Unreachable(Exception):
    """Nothing was sent, so another backend may be tried."""


class Proxy:
    def __init__(
        self,
        directory: Directory,
        publisher: Publisher,
        session: aiohttp.ClientSession,
        flex: FlexService,
    ) -> None:
        self._flex = flex
        self._directory, self._publisher, self._session = directory, publisher, session
        self._admission = Admission()
        # Only a whole body shows its tier. These two are apart from the room for flex requests,
        # so that a tenant whose flex queue is full can still chat.
        self._arriving, self._forwarded = Budget(TENANT_BYTES), Budget(_FORWARDED_BYTES)
        self._shunned_until: dict[str, float] = {}

    async def infer(self, request: web.Request) -> web.StreamResponse:
        caller, incoming = await self._receive(request)
        if incoming.body.get("service_tier") == "flex":
            raw = incoming.raw
            del incoming  # Its parsed body must not be kept for as long as the request waits.
            return await serve_flex(self._flex, request, caller, raw)
        return await self._holding(self._chat, request, caller, incoming)

    async def _chat(
        self, request: web.Request, caller: Caller, incoming: Incoming
    ) -> web.StreamResponse:
        contract = self._directory.contract.cached
        class_name = access.admit(caller, contract, incoming.body.get("model"))
        untried = self._backends_for(incoming)
        while untried:
            ticket = await self._admission.enter(contract, class_name, self._preferred(untried))
            try:
                return await self._serve(request, incoming, caller, contract, ticket)
            except _Unreachable:
                untried.remove(ticket.backend)
            except ApiError as error:
                error.headers |= ticket.headers
                raise
            finally:
                self._admission.leave(ticket)
        raise _unreachable()

    async def tokenize(self, request: web.Request) -> web.StreamResponse:
        """These routes never reach the scheduler, so they are neither admitted nor announced."""
        return await self._holding(self._tokenize, request, *await self._receive(request))

    async def _tokenize(
        self, request: web.Request, caller: Caller, incoming: Incoming
    ) -> web.StreamResponse:
        contract = self._directory.contract.cached
        access.admit(caller, contract, incoming.body.get("model"))
        for backend in self._preferred(self._backends_for(incoming)):
            if not _is_transparent(caller, backend):
                guard_body(contract.requests, caller.tenant, incoming.body)
            with suppress(_Unreachable):
                async with await self._send(request, incoming.raw, caller, backend, None) as reply:
                    return await _whole(reply, {})
        raise _unreachable()

    async def models(self, request: web.Request) -> web.Response:
        caller = self._identify(request)

        async def listed(backend: Upstream) -> list[dict[str, Any]] | None:
            headers = backend_headers(request.headers, backend.key, caller is LOCAL_CALLER, None)
            headers["Accept-Encoding"] = "identity"
            url = f"{backend.url}/v1/models"
            with suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
                async with (
                    asyncio.timeout(5),
                    self._session.get(
                        url, headers=headers, allow_redirects=False, ssl=backend.tls
                    ) as reply,
                ):
                    cards = (await reply.json(content_type=None))["data"]
                    return [card for card in cards if caller.may_use_model(card["id"])]
            return None

        lists = await asyncio.gather(*map(listed, self._directory.backends.values()))
        if all(cards is None for cards in lists):
            raise ApiError(502, "No backend gave its list of models.", code="backend_failed")
        by_id = {card["id"]: card for cards in lists for card in cards or ()}
        return web.json_response({"object": "list", "data": list(by_id.values())})

    def _identify(self, request: web.Request) -> Caller:
        return self._directory.keys.caller_of(Peer.of(request.get_extra_info), request.headers)

    async def _receive(self, request: web.Request) -> tuple[Caller, Incoming]:
        caller = self._identify(request)
        with self._arriving.reservation(caller.tenant) as reserve:
            chunks = request.content.iter_any()
            raw = await read_body(request.headers, chunks, request.client_max_size, reserve)
        return caller, Incoming.parse(request.path, request.headers, raw)

    async def _holding(
        self,
        forward: Callable[[web.Request, Caller, Incoming], Awaitable[web.StreamResponse]],
        request: web.Request,
        caller: Caller,
        incoming: Incoming,
    ) -> web.StreamResponse:
        with self._forwarded.reservation(caller.tenant) as reserve:
            reserve(parsed_bytes(incoming.raw))
            return await forward(request, caller, incoming)

    def _backends_for(self, incoming: Incoming) -> list[Upstream]:
        if backends := self._directory.serving(incoming.body.get("model")):
            return backends
        raise ApiError(503, "No backend is registered.", code="no_backend")

    def _preferred(self, backends: list[Upstream]) -> list[Upstream]:
        now = time.monotonic()
        reachable = [b for b in backends if self._shunned_until.get(b.name, 0) <= now]
        return [b for b in reachable if not b.leaving] or reachable or backends

    async def _serve(
        self,
        request: web.Request,
        incoming: Incoming,
        caller: Caller,
        contract: Contract,
        ticket: Ticket,
    ) -> web.StreamResponse:
        backend, limits = ticket.backend, ticket.queue_class.limits
        prompt_tokens = incoming.estimate_tokens()
        check_prompt(limits, prompt_tokens)
        body = limit_output(limits, incoming.path, incoming.body)
        if not _is_transparent(caller, backend):
            owner = self._directory.contract.cache_owner(caller.tenant)
            body = guard_body(contract.requests, owner, body)
        engine = contract.engine(backend.name, backend.models)
        priority = incoming.priority(ticket.queue_class.priority) if engine.may_be_vllm else None

        async def send(body: dict[str, Any]) -> aiohttp.ClientResponse:
            data = incoming.encode(body, priority if engine.takes_priority else None)
            return await self._send(request, data, caller, backend, priority)

        with Chat(self._publisher, backend.name, prompt_tokens) as chat:
            try:
                async with asyncio.timeout(limits.timeout_seconds):
                    reply = await send(body)
                    if engine is not VLLM and reply.status in (400, 422):
                        async with reply:
                            if not refuses_salt(reply.status, str(await reply.read())):
                                return await _whole(reply, ticket.headers)
                        reply = await send(without_salt(body))
                    async with reply:
                        return await chat.relay(request, reply, ticket.headers, incoming.choices)
            except (TimeoutError, aiohttp.ClientError, ConnectionError) as error:
                if chat.response is None:
                    raise _failure(error, limits.timeout_seconds) from None
                # The status has gone out. Only a broken connection can say that the rest is lost.
                if request.transport:
                    request.transport.close()
                return chat.response

    async def _send(
        self,
        request: web.Request,
        data: bytes,
        caller: Caller,
        backend: Upstream,
        priority: int | None,
    ) -> aiohttp.ClientResponse:
        headers = backend_headers(request.headers, backend.key, caller is LOCAL_CALLER, priority)
        url = backend.url + request.rel_url.raw_path_qs
        try:
            return await self._session.post(
                url, data=data, headers=headers, allow_redirects=False, ssl=backend.tls
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            now = time.monotonic()
            if self._shunned_until.get(backend.name, 0) <= now:
                log.warning("The gateway cannot reach %s: %s", backend.name, error)
                self._shunned_until[backend.name] = now + _SHUN_SECONDS
            raise _Unreachable from error


def _is_transparent(caller: Caller, backend: Upstream) -> bool:
    """The request goes under the caller's own authority, and could have gone straight there."""
    return caller is LOCAL_CALLER and backend.key is None


async def _whole(reply: aiohttp.ClientResponse, headers: dict[str, str]) -> web.Response:
    relayed = end_to_end(reply.headers)
    relayed.update(headers)
    return web.Response(status=reply.status, headers=relayed, body=await reply.read())


def _unreachable() -> ApiError:
    return ApiError(502, "No backend for this model can be reached.", code="backend_unreachable")


def _failure(error: Exception, timeout: float | None) -> ApiError:
    if isinstance(error, TimeoutError):
        return ApiError(504, f"No answer within this class's {timeout} s.", code="request_timeout")
    return ApiError(502, "The backend closed the connection.", code="backend_failed")
