"""OpenAI's inference routes on the job API."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from app.access.auth import peer_of
from app.access.caller import Caller
from app.flex import links
from app.flex.replies import reply_to
from app.flex.requests import CLASS_HEADER, FlexRequest
from app.flex.service import FlexService
from app.http.bodies import read_body

router = APIRouter(prefix="/v1", tags=["Flex"])

# These routes know their caller without FastAPI's help, which would cost a thread and a query.
_SECURED: dict[str, Any] = {"security": [{"HTTPBearer": []}]}
_INFERENCE = _SECURED | {
    "parameters": [
        {
            "name": CLASS_HEADER,
            "in": "header",
            "description": "A job class. If left out, the key's default.",
            "schema": {"type": "string"},
        }
    ],
    "requestBody": {
        "required": True,
        "description": "As the engine takes it.",
        "content": {"application/json": {"schema": {"type": "object"}}},
    },
}


async def _identify(request: Request) -> Caller:
    flex: FlexService = request.app.state.flex
    caller = await flex.identify(peer_of(request), request.headers)
    request.app.state.call_rates.count(caller)
    return caller


@router.post("/chat/completions", summary="Chat", openapi_extra=_INFERENCE)
@router.post("/completions", summary="Complete a text", openapi_extra=_INFERENCE)
@router.post("/embeddings", summary="Embed", openapi_extra=_INFERENCE)
@router.post("/responses", summary="Create a response", openapi_extra=_INFERENCE)
async def infer(request: Request) -> Response:
    """Wait until chat leaves room, and give the engine's own reply."""
    caller, flex = await _identify(request), request.app.state.flex
    limit_bytes = request.app.state.services.settings.max_line_bytes
    endpoint = request.scope["route"].path
    with flex.budget.reservation(caller.tenant) as reserve:
        # `Request.body` would keep a second copy for as long as the request waits.
        raw = await read_body(request.headers, request.stream(), limit_bytes, reserve)
        return _WaitingResponse(flex, await flex.submit(caller, endpoint, request.headers, raw))


@router.get("/models", openapi_extra=_SECURED)
async def list_models(
    request: Request, caller: Annotated[Caller, Depends(_identify)]
) -> dict[str, Any]:
    """The models that this key may use, as the backends last listed them."""
    backends = (await request.app.state.flex.snapshot()).backends
    cards = {name: card for row in backends for name, card in (row.models or {}).items()}
    # vLLM gives the time of its reply for `created`, so that is not stored.
    data = [card | {"created": 0} for name, card in cards.items() if caller.may_use_model(name)]
    return {"object": "list", "data": data}


class _WaitingResponse(Response):
    """Starlette's own responses need their status at once, and may miss a disconnect."""

    def __init__(self, flex: FlexService, request: FlexRequest) -> None:
        self._flex, self._request, self.background = flex, request, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._withdraw_on_disconnect(receive))
        try:
            reply = await reply_to(self._request)
            if isinstance(reply.body, bytes):
                await Response(reply.body, reply.status, reply.headers)(scope, receive, send)
            else:
                await StreamingResponse(reply.body, headers=reply.headers).stream_response(send)
        finally:
            watcher.cancel()
            self._flex.withdraw(self._request)

    async def _withdraw_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._flex.withdraw(self._request)


def with_links(app: ASGIApp, flex: FlexService) -> ASGIApp:
    """Middleware, to go outside the rest: a link has a secret of its own, and no end of body."""

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") == links.PATH:
            outgoing = flex.serve_link(Request(scope, receive).stream())
            await StreamingResponse(outgoing, headers={"Connection": "close"}).stream_response(send)
        else:
            await app(scope, receive, send)

    return route
