"""FastAPI reads and parses a body whole, before it knows the caller. This bounds that."""

import re

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.http.bodies import BodyBudget, count_marks, read_body
from app.http.errors import InvalidRequest

_MAX_BYTES = 2 * 1024**2
# Each value can become an error of validation, which takes a kilobyte.
_MAX_MARKS = 20_000
# All callers share the room. Ordinary calls need none of it, so a stranger cannot shut them out.
_FREE_BYTES = 64 * 1024
_SHARED_BYTES = 32 * 1024**2
# These routes read their own bodies, within limits of their own.
_STREAMED_PATH = re.compile(
    r"/v1/(files|uploads/[^/]+/parts|(chat/)?completions|embeddings|responses)"
)


class SmallBodies:
    """Middleware that raises an `ApiError`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._budget = app, BodyBudget(_SHARED_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _STREAMED_PATH.fullmatch(scope["path"]):
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        with self._budget.reservation("all") as reserve:
            body = await read_body(
                request.headers, request.stream(), _MAX_BYTES, lambda n: reserve(n - _FREE_BYTES)
            )
            if count_marks(body) > _MAX_MARKS:
                message = f"The body has more than {_MAX_MARKS:,} opening brackets and commas."
                raise InvalidRequest(message, code="invalid_body")
            unread = [{"type": "http.request", "body": body}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, replay, send)
