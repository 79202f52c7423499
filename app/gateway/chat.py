"""Relays a reply to the caller, and tells the dispatcher how the request fares."""

import time
import uuid

import aiohttp
from aiohttp import web

from app.gateway.events import Publisher
from app.gateway.meter import Meter
from app.gateway.shaping import end_to_end
from app.gateway.signals import ChatAnswered, ChatArrived, ChatEnded


class Chat:
    """Announces one forwarded request, from its arrival to its end."""

    def __init__(self, publisher: Publisher, backend: str, prompt_tokens: int) -> None:
        self.response: web.StreamResponse | None = None
        self._publisher, self._backend, self._id = publisher, backend, uuid.uuid4().hex
        self._meter = Meter(streams=False)
        self._sent_at = time.monotonic()
        publisher.publish(backend, ChatArrived(self._id, prompt_tokens))

    def __enter__(self) -> "Chat":
        return self

    def __exit__(self, *_: object) -> None:
        ended = ChatEnded(self._id, self._meter.tokens, self._meter.tpot)
        self._publisher.publish(self._backend, ended)

    async def relay(
        self,
        request: web.Request,
        reply: aiohttp.ClientResponse,
        headers: dict[str, str],
        choices: int,
    ) -> web.StreamResponse:
        meter = self._meter = Meter(reply.content_type == "text/event-stream", choices)
        self.response = web.StreamResponse(status=reply.status, headers=end_to_end(reply.headers))
        self.response.headers.update(headers)
        await self.response.prepare(request)
        async for data in reply.content.iter_any():
            now, unanswered = time.monotonic(), meter.first_token_at is None
            await self.response.write(data)
            meter.feed(data, now)
            if unanswered and meter.first_token_at is not None:
                self._publisher.publish(self._backend, ChatAnswered(self._id, now - self._sent_at))
        return self.response
