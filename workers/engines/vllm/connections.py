"""Keep-alive HTTP/1.1 connections to one server, on the parser that uvicorn uses.

A dispatcher is one process, and a general client's redirects, cookies, proxies and tracing took a
third of its time. Nothing here retries or follows anything.
"""

import asyncio
import ssl
import sys
import time
from collections import deque
from typing import Self

import httptools
from yarl import URL

from workers.engines.vllm.failures import Failure, FailureKind

_CONNECT_SECONDS = 10.0
# vLLM closes an idle connection after 5 s, and a request sent just then would look like a crash.
_KEEPALIVE_SECONDS = 2.0


class HttpConnection(asyncio.Protocol):
    """Carries one exchange at a time, whose `body` is read inside a `with` block.

    Leaving the block before the reply has ended hangs up. If the connection breaks, the body ends
    there and leaving the block raises the `Failure`, so that what did arrive is read first.
    """

    def __init__(self, idle: "deque[HttpConnection]") -> None:
        self.status, self.idle_since = 0, 0.0
        self.headers: dict[bytes, bytes] = {}
        """Names are in lower case."""
        self._idle, self._parser = idle, httptools.HttpResponseParser(self)
        self._ended = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        if self._reusable:
            self.idle_since = time.monotonic()
            self._idle.append(self)
        else:
            self.transport.abort()
        if self._broke and not raised:
            raise Failure(
                FailureKind.FAULT, f"The connection to the backend broke ({self._broke})."
            )

    async def send(self, request: bytes) -> None:
        """Return once there are `status` and `headers`, or the connection has broken."""
        self.status, self._ended, self._reusable, self._broke = 0, False, False, ""
        # A line of a stream may be of any length.
        self.body, self._has_head = asyncio.StreamReader(limit=sys.maxsize), asyncio.Event()
        if self.transport.is_closing():
            return self._end(broke="the server closed it at once")
        self.transport.write(request)
        try:
            await self._has_head.wait()
        except asyncio.CancelledError:
            self.transport.abort()
            raise

    def _end(self, broke: str = "") -> None:
        if not self._ended:
            self._ended, self._broke = True, broke
            self._has_head.set()
            self.body.feed_eof()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport: asyncio.Transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._end(broke="the reply is not valid HTTP")
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        is_whole = self.status and not (framed or error)
        self._end(broke="" if is_whole else str(error or "") or "the server closed it")

    # Called by the parser.

    def on_message_begin(self) -> None:
        if self._ended:
            raise ValueError("a reply to no request")
        self.headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        # After an interim reply, such as 103, the real one follows.
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
            self._has_head.set()

    def on_body(self, piece: bytes) -> None:
        self.body.feed_data(piece)

    def on_message_complete(self) -> None:
        if self.status:
            self._reusable = self._parser.should_keep_alive()
            self._end()


class ConnectionPool:
    def __init__(self, url: str, tls: ssl.SSLContext | bool = True) -> None:
        self._url, self._tls = url, tls
        self._idle: deque[HttpConnection] = deque()

    async def send(self, path: str, headers: dict[str, str], body: bytes | None) -> HttpConnection:
        """GET, or POST if there is a body."""
        url = URL(self._url)
        method, length = ("GET", {}) if body is None else ("POST", {"Content-Length": len(body)})
        fields = "".join(f"{name}: {value}\r\n" for name, value in (headers | length).items())
        target = url.raw_path.rstrip("/") + path
        head = f"{method} {target} HTTP/1.1\r\nHost: {url.host_port_subcomponent}\r\n{fields}\r\n"
        connection = self._reuse() or await self._connect(url)
        await connection.send(head.encode() + (body or b""))
        return connection

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()

    def _reuse(self) -> HttpConnection | None:
        idle, oldest = self._idle, time.monotonic() - _KEEPALIVE_SECONDS
        while idle and idle[0].idle_since < oldest:
            idle.popleft().transport.abort()
        while idle:
            if not (connection := idle.pop()).transport.is_closing():
                return connection
        return None

    async def _connect(self, url: URL) -> HttpConnection:
        host, port, tls = url.raw_host, url.port, self._tls if url.scheme == "https" else None
        assert host and port
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: HttpConnection(self._idle), host, port, ssl=tls
                )
        except OSError as error:
            address, cause = url.host_port_subcomponent, str(error) or "no answer in time"
            raise Failure(
                FailureKind.UNREACHABLE, f"Cannot connect to {address}: {cause}"
            ) from error
        return connection
