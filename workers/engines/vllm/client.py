"""HTTP to one backend. Whatever goes wrong is raised as a `Failure`.

Cancelling a call closes its connection, which is how vLLM is told to abort a request.
"""

import asyncio
import json
import secrets
import ssl
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, Self, TypeVar

import orjson

from app.backends.engines import PRIORITY_HEADER, unmasked
from app.contract.guard import refuses_salt, without_salt
from app.infra.jsonlines import dump_line
from app.ledger.outcomes import Answer
from workers.engines.vllm.connections import Connection, NotConnected, Pool
from workers.engines.vllm.failures import Failure, Kind, check_answer, check_whole, from_reply
from workers.engines.vllm.shaping import ends_response

Body = dict[str, Any]
T = TypeVar("T")

# For routes that the API server answers by itself, without waiting for the engine.
_QUICK_SECONDS = 10.0
# Compressing each scrape would cost the API server time that chat is waiting for.
_HEADERS = (
    "User-Agent: slackwater\r\nAccept: */*\r\nAccept-Encoding: identity\r\n"
    "Content-Type: application/json\r\n"
)


def new_request_id(purpose: str = "batch") -> str:
    """Fresh for each attempt. The purpose tells our requests apart in the engine's log."""
    return f"slackwater-{purpose}-{secrets.token_hex(16)}"


class Client:
    def __init__(
        self, url: str, api_key: str | None = None, tls: ssl.SSLContext | bool = True
    ) -> None:
        self.url = url
        self.api_key = api_key
        self.refuses_priority = False
        self.is_vllm = True
        """Another server is sent its priority in a header, and may not know `cache_salt`."""
        # These count the calls that run no inference, such as those to /tokenize.
        self.questions_asked = self.questions_ended = 0
        self._pool = Pool(url, tls)
        self._replicas: dict[str, Client] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for client in (self, *self._replicas.values()):
            client._pool.close()

    def replicas(self, urls: list[str]) -> list["Client"]:
        """Clients for what is behind this router. They have no API key, which is the router's."""
        for url in self._replicas.keys() - set(urls):
            self._replicas.pop(url)._pool.close()
        self._replicas = {url: self._replicas.get(url) or Client(url) for url in urls}
        return list(self._replicas.values())

    async def post(self, path: str, body: Body, priority: int | None, request_id: str) -> Body:
        return (await self.answer(path, body, priority, request_id)).body

    async def post_to_rank(self, path: str, body: Body, rank: int, request_id: str) -> None:
        """Send to one data-parallel rank, and ignore the answer."""
        header = f"X-data-parallel-rank: {rank}\r\n"
        await self._exchange(path, body, request_id, Connection.read_all, header)

    async def answer(self, path: str, body: Body, priority: int | None, request_id: str) -> Answer:
        raw = await self._infer(path, body, priority, request_id, Connection.read_all)
        return Answer(200, check_whole(path, check_answer(_parse(raw))), request_id, size=len(raw))

    async def stream(
        self,
        path: str,
        body: Body,
        priority: int | None,
        request_id: str,
        on_event: Callable[[Body], None],
    ) -> None:
        """Hand over each event up to `[DONE]`."""

        async def read_events(reply: Connection) -> None:
            done, rest = False, b""
            # Read on past `[DONE]`, so that the connection can be used again.
            while received := await reply.read():
                *lines, rest = (rest + received).split(b"\n")
                for line in lines:
                    if not line.startswith(b"data:"):
                        continue
                    if line[5:].strip() == b"[DONE]":
                        done = True
                    else:
                        on_event(event := check_answer(_parse(line[5:])))
                        done |= ends_response(event)
            if not done:
                raise Failure(Kind.FAULT, "The backend's stream ended before the answer did.")

        await self._infer(path, {**body, "stream": True}, priority, request_id, read_events)

    async def count_tokens(self, body: Body) -> int:
        count = (await self._ask("/tokenize", body)).get("count")
        if type(count) is not int:
            raise Failure(Kind.REJECTED, "The backend's /tokenize is not vLLM's.")
        return count

    async def models(self) -> dict[str, Body]:
        listed = (await self._ask("/v1/models")).get("data")
        if not isinstance(listed, list):
            raise Failure(Kind.UNREACHABLE, "Its /v1/models is not a list of models.")
        cards = {c["id"]: c for c in listed if isinstance(c, dict) and _is_name(c.get("id"))}
        cards = await unmasked(cards, self._metrics_if_any)
        # These two change with every reply.
        return {
            name: {k: v for k, v in card.items() if k not in ("created", "permission")}
            for name, card in cards.items()
        }

    async def _metrics_if_any(self) -> str:
        try:
            return await self.page("/metrics")
        except Failure:
            return ""

    async def check_health(self) -> None:
        """A server whose engine has died still lists its models."""
        try:
            await self._quickly("/health")
        except Failure as failure:
            if failure.status is None or failure.status >= 500:
                raise

    async def page(self, path: str, *, absent_on_error: bool = False) -> str:
        """Empty if the server has no such page for us."""
        try:
            return (await self._quickly(path)).decode(errors="replace")
        except Failure as failure:
            status = failure.status
            if status is None or (not absent_on_error and (status >= 500 or failure.overloaded)):
                raise
            return ""

    async def _ask(self, path: str, body: Body | None = None) -> Body:
        self.questions_asked += 1
        try:
            return check_answer(_parse(await self._quickly(path, body)))
        finally:
            self.questions_ended += 1

    async def _quickly(self, path: str, body: Body | None = None) -> bytes:
        try:
            async with asyncio.timeout(_QUICK_SECONDS):
                return await self._exchange(path, body, None, Connection.read_all)
        except TimeoutError as error:
            route = path.partition("/?")[0]
            raise Failure(Kind.UNREACHABLE, f"{route} did not answer in time.") from error

    async def _infer(
        self,
        path: str,
        body: Body,
        priority: int | None,
        request_id: str,
        read: Callable[[Connection], Awaitable[T]],
    ) -> T:
        if not self.is_vllm:
            header = "" if priority is None else f"{PRIORITY_HEADER}: {priority}\r\n"
            try:
                return await self._exchange(path, body, request_id, read, header)
            except Failure as failure:
                if not ("cache_salt" in body and refuses_salt(failure.status, failure.message)):
                    raise
            return await self._exchange(path, without_salt(body), request_id, read, header)
        if priority is not None and not self.refuses_priority:
            try:
                return await self._exchange(path, {**body, "priority": priority}, request_id, read)
            except Failure as failure:
                if not failure.refuses_priority:
                    raise
                self.refuses_priority = True
        return await self._exchange(path, body, request_id, read)

    async def _exchange(
        self,
        path: str,
        body: Body | None,
        request_id: str | None,
        read: Callable[[Connection], Awaitable[T]],
        more_headers: str = "",
    ) -> T:
        """`read` takes the body of a 200."""
        headers, sent = self._headers(request_id) + more_headers, time.monotonic()
        try:
            sending = self._pool.send(path, headers, None if body is None else dump_line(body))
            with await sending as reply:
                await reply.head()
                if reply.status == HTTPStatus.OK:
                    return await read(reply)
                raise from_reply(
                    reply.status,
                    _parse(await reply.read_all()),
                    seconds=time.monotonic() - sent,
                    retry_after=reply.headers.get(b"retry-after", b"").decode("latin-1").strip(),
                )
        except NotConnected as error:
            raise Failure(Kind.UNREACHABLE, str(error)) from error
        except OSError as error:
            raise Failure(Kind.FAULT, f"The connection to the backend broke ({error}).") from error

    def _headers(self, request_id: str | None) -> str:
        headers = f"{_HEADERS}X-Request-Id: {request_id}\r\n" if request_id else _HEADERS
        if not self.api_key:
            return headers
        if not self.api_key.isprintable():
            message = "Its API key has a line break or a control character."
            raise Failure(Kind.REJECTED, message, status=HTTPStatus.UNAUTHORIZED.value)
        return f"{headers}Authorization: Bearer {self.api_key}\r\n"


def _is_name(value: Any) -> bool:
    """No database takes a lone surrogate, and PostgreSQL takes no NUL."""
    return isinstance(value, str) and not any(c == "\0" or "\ud800" <= c <= "\udfff" for c in value)


def _parse(raw: bytes) -> Any:
    """JSON if it is, or else text."""
    try:
        return orjson.loads(raw)
    except orjson.JSONDecodeError:
        pass
    try:
        # Lone surrogates and -Infinity, which Python servers write and orjson refuses.
        return json.loads(raw)
    except (ValueError, RecursionError):
        return raw.decode(errors="replace")
