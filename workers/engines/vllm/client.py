"""HTTP to one backend. Whatever goes wrong is raised as a `Failure`.

Cancelling a call closes its connection, which is how vLLM is told to abort a request.
"""

import asyncio
import json
import secrets
import ssl
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, Self

import orjson

from app.backends.engines import PRIORITY_HEADER, unmasked
from app.contract.guard import refuses_salt, without_salt
from app.infra.jsonlines import dump_line
from app.ledger.outcomes import Answer
from workers.engines.vllm.connections import ConnectionPool, HttpConnection
from workers.engines.vllm.failures import (
    Failure,
    FailureKind,
    check_answer,
    check_whole,
    from_reply,
)
from workers.engines.vllm.shaping import RESPONSES, Body, ends_answer, ends_response

# For routes that the API server answers by itself, without waiting for the engine.
_QUICK_SECONDS = 10.0
# Compressing each scrape would cost the API server time that chat is waiting for.
_HEADERS = {"User-Agent": "slackwater", "Accept": "*/*", "Accept-Encoding": "identity"}
REQUEST_ID = "X-Request-Id"


def new_request_id(purpose: str = "batch") -> str:
    """Fresh for each attempt. The purpose tells our requests apart in the engine's log."""
    return f"slackwater-{purpose}-{secrets.token_hex(16)}"


class Client:
    def __init__(
        self, url: str, api_key: str | None = None, tls: ssl.SSLContext | bool = True
    ) -> None:
        self.url = url
        self.api_key = api_key
        self.is_vllm = True
        """Another server is sent its priority in a header, and may not know `cache_salt`."""
        # These count the calls that run no inference, such as those to /tokenize.
        self.questions_asked = self.questions_ended = 0
        self.open_request_ids: set[str] = set()
        self._pool = ConnectionPool(url, tls)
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

    async def answer(
        self, path: str, body: Body, priority: int | None, headers: Mapping[str, str]
    ) -> Answer:
        """`headers` has the `REQUEST_ID`."""
        with await self._infer(path, body, priority, headers) as reply:
            raw = await reply.body.read()
        whole = check_whole(path, check_answer(_parse(raw)))
        return Answer(200, whole, headers[REQUEST_ID], size=len(raw))

    async def stream(
        self,
        path: str,
        body: Body,
        priority: int | None,
        headers: Mapping[str, str],
        on_event: Callable[[Body], None],
    ) -> None:
        """Hand over each event up to `[DONE]`. The stream always says how many tokens it took."""
        usage = {} if path == RESPONSES else {"stream_options": {"include_usage": True}}
        is_done = is_finished = False
        with await self._infer(path, body | usage | {"stream": True}, priority, headers) as reply:
            # Read on past `[DONE]`, so that the connection can be used again.
            async for line in reply.body:
                if not (line.startswith(b"data:") and line.endswith(b"\n")):
                    continue
                if line[5:].strip() == b"[DONE]":
                    is_done = is_finished
                else:
                    on_event(event := check_answer(_parse(line[5:])))
                    is_finished |= ends_answer(event)
                    is_done |= ends_response(event)
        if not is_done:
            raise Failure(FailureKind.FAULT, "The backend's stream ended before the answer did.")

    async def count_tokens(self, body: Body) -> int:
        count = (await self._ask("/tokenize", body)).get("count")
        if type(count) is not int:
            raise Failure(FailureKind.REJECTED, "The backend's /tokenize is not vLLM's.")
        return count

    async def models(self) -> dict[str, Body]:
        listed = (await self._ask("/v1/models")).get("data")
        if not isinstance(listed, list):
            raise Failure(FailureKind.UNREACHABLE, "Its /v1/models is not a list of models.")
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
            if (status := failure.status) is None:
                raise
            # llama.cpp answers 501 for good if it was started without --metrics.
            may_pass = (status >= 500 or failure.overloaded) and status != 501
            if may_pass and not absent_on_error:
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
                with await self._send(path, body, {}) as reply:
                    return await reply.body.read()
        except TimeoutError as error:
            route = path.partition("/?")[0]
            raise Failure(FailureKind.UNREACHABLE, f"{route} did not answer in time.") from error

    async def _infer(
        self, path: str, body: Body, priority: int | None, headers: Mapping[str, str]
    ) -> HttpConnection:
        if priority is not None and self.is_vllm:
            body = body | {"priority": priority}
        elif priority is not None:
            headers = {**headers, PRIORITY_HEADER: str(priority)}
        try:
            return await self._send(path, body, headers)
        except Failure as failure:
            has_foreign_salt = "cache_salt" in body and not self.is_vllm
            if not (has_foreign_salt and refuses_salt(failure.status, failure.message)):
                raise
        return await self._send(path, without_salt(body), headers)

    async def _send(
        self, path: str, body: Body | None, headers: Mapping[str, str]
    ) -> HttpConnection:
        """Return a connection that has the body of a 200."""
        headers = {**_HEADERS, "Content-Type": "application/json", **headers}
        if self.api_key and not self.api_key.isprintable():
            message = "Its API key has a line break or a control character."
            raise Failure(FailureKind.REJECTED, message, status=HTTPStatus.UNAUTHORIZED.value)
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        sent_at = time.monotonic()
        reply = await self._pool.send(path, headers, None if body is None else dump_line(body))
        if reply.status == HTTPStatus.OK:
            return reply
        with reply:
            status, said = reply.status, _parse(await reply.body.read())
            retry_after = reply.headers.get(b"retry-after", b"").decode("latin-1").strip()
        raise from_reply(status, said, seconds=time.monotonic() - sent_at, retry_after=retry_after)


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
