"""A request with `service_tier: "flex"` waits for slack, as it would at the job API."""

from contextlib import suppress

from aiohttp import web
from sqlalchemy.exc import SQLAlchemyError

from app.access.caller import Caller
from app.flex.intake import CLASS_HEADER
from app.flex.replies import reply_to
from app.flex.service import FlexService
from app.http.errors import ApiError, InvalidRequest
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
            waiting = await flex.submit(caller, endpoint, request.headers.get(CLASS_HEADER), raw)
    except SQLAlchemyError as error:
        message = "Flex requests need the database, which is unavailable."
        raise ApiError(503, message, code="unavailable", headers={"Retry-After": "2"}) from error
    try:
        status, headers, body = await reply_to(waiting)
        if isinstance(body, bytes):
            return web.Response(status=status, headers=headers, body=body)
        response = web.StreamResponse(status=status, headers=headers)
        with suppress(ConnectionError):
            await response.prepare(request)
            async for chunk in body:
                await response.write(chunk)
        return response
    finally:
        flex.withdraw(waiting)
