"""One request's way through the gateway: admit, announce, forward, and relay the reply."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web

from app.access.caller import LOCAL_CALLER, Caller
from app.access.peers import Peer
from app.backends.engines import VLLM
from app.contract.document import Contract
from app.contract.guard import check_prompt, guard_body, limit_output, refuses_salt, without_salt
from app.contract.permissions import class_at_gateway
from app.flex.service import TENANT_BYTES, FlexService
from app.gateway.admission import Gates, Ticket
from app.gateway.chat import Chat
from app.gateway.directory import Directory, Upstream
from app.gateway.events import Publisher
from app.gateway.flex import serve_flex
from app.gateway.shaping import Incoming, backend_headers, end_to_end
from app.http.bodies import BodyBudget, parsed_bytes, read_body
from app.http.errors import ApiError

log = logging.getLogger(__name__)

TOKENIZER_ROUTES = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")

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
        self._gates = Gates()
        # Only a whole body shows its tier. These two are apart from the room for flex requests,
        # so that a tenant whose flex queue is full can still chat.
        self._arriving, self._forwarded = BodyBudget(TENANT_BYTES), BodyBudget(_FORWARDED_BYTES)
        self._shunned_until: dict[str, float] = {}

    async def forward(self, request: web.Request) -> web.StreamResponse:
        caller, tokenizes = self._identify(request), request.path in TOKENIZER_ROUTES
        with self._arriving.reservation(caller.tenant) as reserve:
            chunks = request.content.iter_any()
            raw = await read_body(request.headers, chunks, request.client_max_size, reserve)
        incoming = Incoming.parse(request, caller, raw)
        if incoming.body.get("service_tier") == "flex" and not tokenizes:
            del incoming  # Its parsed body must not be kept for as long as the request waits.
            return await serve_flex(self._flex, request, caller, raw)

        contract, model = self._directory.contract.cached, incoming.body.get("model")
        class_name = _permitted_class(caller, contract, model)
        if not (untried := self._directory.serving(model)):
            raise ApiError(503, "No backend is registered.", code="no_backend")
        with self._forwarded.reservation(caller.tenant) as reserve:
            reserve(parsed_bytes(raw))
            while untried:
                choices = self._preferred(untried)
                backend = choices[0]
                try:
                    if tokenizes:
                        return await self._tokenize(incoming, contract, backend)
                    async with self._gates.enter(contract, class_name, choices) as ticket:
                        backend = ticket.backend
                        return await self._chat(incoming, contract, ticket)
                except _Unreachable:
                    untried.remove(backend)
        raise ApiError(502, "No backend for this model can be reached.", code="backend_unreachable")

    async def models(self, request: web.Request) -> web.Response:
        caller = self._identify(request)

        async def listed(backend: Upstream) -> list[dict[str, Any]] | None:
            headers = backend_headers(request.headers, backend.key, caller, priority=None)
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

        lists = await asyncio.gather(*map(listed, self._directory.backends))
        if all(cards is None for cards in lists):
            raise ApiError(502, "No backend gave its list of models.", code="backend_failed")
        by_id = {card["id"]: card for cards in lists for card in cards or ()}
        return web.json_response({"object": "list", "data": list(by_id.values())})

    def _identify(self, request: web.Request) -> Caller:
        return self._directory.keys.caller_of(Peer.of(request.get_extra_info), request.headers)

    def _preferred(self, backends: list[Upstream]) -> list[Upstream]:
        now = time.monotonic()
        reachable = [b for b in backends if self._shunned_until.get(b.name, 0) <= now]
        return [b for b in reachable if not b.leaving] or reachable or backends

    async def _tokenize(
        self, incoming: Incoming, contract: Contract, backend: Upstream
    ) -> web.Response:
        """These routes never reach the scheduler, so they are neither admitted nor announced."""
        if not _is_transparent(incoming.caller, backend):
            guard_body(contract.requests, incoming.caller.tenant, incoming.body)
        async with await self._send(incoming, incoming.raw, backend, priority=None) as reply:
            return await _whole(reply, {})

    async def _chat(
        self, incoming: Incoming, contract: Contract, ticket: Ticket
    ) -> web.StreamResponse:
        request, backend, limits = incoming.request, ticket.backend, ticket.queue_class.limits
        prompt_tokens = incoming.estimate_tokens()
        check_prompt(limits, prompt_tokens)
        body = limit_output(limits, request.path, incoming.body)
        if not _is_transparent(incoming.caller, backend):
            owner = self._directory.contract.cache_owner(incoming.caller.tenant)
            body = guard_body(contract.requests, owner, body)
        engine = contract.engine(backend.name, backend.models)
        priority = incoming.priority(ticket.queue_class.priority) if engine.may_be_vllm else None

        async def send(body: dict[str, Any]) -> aiohttp.ClientResponse:
            data = incoming.encode(body, priority if engine.takes_priority else None)
            return await self._send(incoming, data, backend, priority)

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
        self, incoming: Incoming, data: bytes, backend: Upstream, priority: int | None
    ) -> aiohttp.ClientResponse:
        headers = backend_headers(incoming.request.headers, backend.key, incoming.caller, priority)
        url = backend.url + incoming.request.rel_url.raw_path_qs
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


def _permitted_class(caller: Caller, contract: Contract, model: object) -> str:
    name = class_at_gateway(contract, caller)
    if name is None:
        known = ", ".join(contract.classes_for("gateway")) or "none"
        message = f"This key has no class at the gateway. The contract has: {known}."
        raise ApiError(403, message, code="queue_class_not_allowed")
    if caller.models is not None and model not in caller.models:
        message = f"This key must name one of its models: {', '.join(caller.models)}."
        raise ApiError(403, message, code="model_not_allowed", param="model")
    return name


def _is_transparent(caller: Caller, backend: Upstream) -> bool:
    """The request goes under the caller's own authority, and could have gone straight there."""
    return caller is LOCAL_CALLER and backend.key is None


async def _whole(reply: aiohttp.ClientResponse, headers: dict[str, str]) -> web.Response:
    relayed = end_to_end(reply.headers)
    relayed.update(headers)
    return web.Response(status=reply.status, headers=relayed, body=await reply.read())


def _failure(error: Exception, timeout: float | None) -> ApiError:
    if isinstance(error, TimeoutError):
        return ApiError(504, f"No answer within this class's {timeout} s.", code="request_timeout")
    return ApiError(502, "The backend closed the connection.", code="backend_failed")
