"""Turn what becomes of a flex request into an HTTP reply, for any server to send."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

from app.flex.requests import FlexRequest, admission_headers

# Proxies close a connection that has been silent for 30 or 60 seconds.
KEEP_ALIVE_SECONDS = 5.0
_KEEP_ALIVE = b": waiting\n\n"
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


@dataclass(frozen=True, slots=True)
class FlexReply:
    status: int
    headers: dict[str, str]
    body: bytes | AsyncIterator[bytes]


async def reply_to(request: FlexRequest) -> FlexReply:
    """A stream's status is held back until the first keep-alive, so a quick error has its own."""
    await _changed(request, KEEP_ALIVE_SECONDS if request.stream else None)
    headers = admission_headers(request.queue.queue_class, request.admission)
    if request.events or not (result := request.result):
        return FlexReply(HTTPStatus.OK, headers | _STREAM_HEADERS, _stream(request))
    if result.retry_after_seconds:
        headers["Retry-After"] = str(result.retry_after_seconds)
    return FlexReply(result.status, headers | {"Content-Type": "application/json"}, result.body)


async def _stream(request: FlexRequest) -> AsyncIterator[bytes]:
    while request.events or not request.result:
        events, request.events = request.events, []
        yield b"".join(events) or _KEEP_ALIVE
        await _changed(request, KEEP_ALIVE_SECONDS)
    if request.result.status != HTTPStatus.OK:
        # OpenAI's clients raise on this event. No `[DONE]` follows, as the answer is not whole.
        yield b"data: " + request.result.body.strip() + b"\n\n"


async def _changed(request: FlexRequest, seconds: float | None) -> None:
    if not (request.events or request.result):
        request.changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await request.changed.wait()
