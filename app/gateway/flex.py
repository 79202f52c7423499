"""A request with `service_tier: "flex"` waits for slack, as it would at the job API."""

from collections.abc import AsyncIterator, Mapping
from contextlib import suppress

from aiohttp import web
from sqlalchemy.exc import SQLAlchemyError

from app.access.caller import Caller
from app.flex.replies import reply_to
from app.flex.service import FlexService
from app.http.errors import ApiError, InvalidRequest
from app.http.replies import REQUEST_ID, request_id_of
from app.inputs.reading import canonical_endpoint


async def serve_flex(
    flex: FlexService, request: web.Request, caller: Caller, raw: bytes
) -> web.StreamResponse:
    if (endpoint := canonical_endpoint(request.path)) is None:
        # Running it as chat would cost chat just what the caller meant to spare it.
        raise InvalidRequest(f"{request.path} has no flex tier.", param="service_tier")
    try:
        with flex.budget.reservation(caller.tenant) as reserve:
            reserve(len(raw))
            waiting = await flex.submit(caller, endpoint, request.headers, raw)
    except SQLAlchemyError as error:
        message = "Flex requests need the database, which is unavailable."
        raise ApiError(503, message, code="unavailable", headers={"Retry-After": "2"}) from error
    try:
        reply = await reply_to(waiting)
        reply.headers[REQUEST_ID] = request_id_of(request.headers)
        if isinstance(reply.body, bytes):
            return web.Response(status=reply.status, headers=reply.headers, body=reply.body)
        return await _stream(request, reply.headers, reply.body)
    finally:
        flex.withdraw(waiting)


async def serve_link(flex: FlexService, request: web.Request) -> web.StreamResponse:
    return await _stream(request, {}, flex.serve_link(aiter(request.content.iter_any())))


async def _stream(
    request: web.Request, headers: Mapping[str, str], body: AsyncIterator[bytes]
) -> web.StreamResponse:
    response = web.StreamResponse(headers=headers)
    with suppress(ConnectionError):
        await response.prepare(request)
        async for chunk in body:
            await response.write(chunk)
    return response
