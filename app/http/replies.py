"""What every reply has in common: a request id, and OpenAI's shape for whatever goes wrong."""

import json
import logging
import re
import secrets
import time
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from obstore.exceptions import BaseError as StorageError
from sqlalchemy.exc import IntegrityError, InterfaceError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.http.errors import ApiError, InvalidRequest
from app.infra import logs

log = logging.getLogger(__name__)

REQUEST_ID = "X-Request-Id"
HEADER_VALUE = re.compile(r"[ -~]{1,200}")
"""A caller's header that is fit to be logged and passed on."""


def request_id_of(headers: Mapping[str, str]) -> str:
    given = headers.get(REQUEST_ID, "")
    return given if HEADER_VALUE.fullmatch(given) else f"req_{secrets.token_hex(12)}"


def shape_replies(app: FastAPI) -> None:
    for kind in (RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _raise_as_refusal)
    app.add_middleware(_Envelope)


async def _raise_as_refusal(request: Request, error: Exception) -> Response:
    """FastAPI would answer its own errors in a shape of its own."""
    if isinstance(error, HTTPException):
        route = f"{request.method} {request.url.path[:200]}"
        raise ApiError(error.status_code, f"{error.detail}: {route}", headers=error.headers)
    assert isinstance(error, RequestValidationError)
    fault = error.errors()[0]
    if fault["type"] == "json_invalid":
        raise InvalidRequest(f"The body is not valid JSON: {fault['ctx']['error']}.")
    if param := ".".join(str(part) for part in fault["loc"][1:])[:200]:
        raise InvalidRequest(f"{param}: {fault['msg']}.", param=param)
    raise InvalidRequest("The body must be a JSON object, sent as application/json.")


def _as_api_error(error: Exception, route: str, request_id: str) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ClientDisconnect):
        return InvalidRequest("The connection closed before the body was complete.")
    log.exception("%s failed", route)
    if isinstance(error, IntegrityError):
        # Two requests raced for one name or key. OpenAI's clients repeat a 409, and learn who won.
        return ApiError(409, "Another request got in first. Try again.", code="conflict")
    where = f"The service's log has the cause, under {request_id}."
    if isinstance(error, OperationalError | InterfaceError | PoolTimeout | StorageError | OSError):
        message = f"The database or the file store is unavailable or full. {where}"
        return ApiError(503, message, code="unavailable", headers={"Retry-After": "2"})
    return ApiError(500, f"The service failed. {where}")


class _Envelope:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_id, arrived_at = request_id_of(Headers(scope=scope)), time.monotonic()
        status = None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)[REQUEST_ID] = request_id
            await send(message)

        # Without the query, which may hold a user's words.
        route = f"{scope['method']} {scope['path'][:200]}"
        with logs.context(request_id=request_id):
            try:
                await self._app(scope, receive, send_with_id)
            except Exception as error:
                if status:
                    raise
                refusal = _as_api_error(error, route, request_id)
                # As ASCII, since a message may quote text that is not valid Unicode.
                body = json.dumps(refusal.body())
                reply = Response(body, refusal.status, refusal.headers, "application/json")
                await reply(scope, receive, send_with_id)
            # Clients poll, and their reads would drown everything else.
            if status and (scope["method"] not in ("GET", "HEAD") or status >= 400):
                with logs.context(status=status):
                    took = 1000 * (time.monotonic() - arrived_at)
                    log.info("%s: %d in %.0f ms", route, status, took)
