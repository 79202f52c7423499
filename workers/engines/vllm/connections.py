"""Keep-alive HTTP/1.1 connections to one server, on the parser that uvicorn uses.

A dispatcher is one process, and a general client's redirects, cookies, proxies and tracing took a
third of its time. Nothing here retries or follows anything.
"""

import asyncio
import ssl
import time
from collections import deque
from typing import Self

import httptools
from yarl import URL

_CONNECT_SECONDS = 10.0
# vLLM closes an idle connection after 5 s, and a request sent just then would look like a crash.
_KEEPALIVE_SECONDS = 2.0


class NotConnected(OSError):
    """Nothing was sent."""


class Connection(asyncio.Protocol):
    """Carries one exchange at a time. Leaving its block before the reply has ended hangs up."""

    def __init__(self, idle: "deque[Connection]") -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        """Names are in lower case."""
        self.idle_since = 0.0
        self._idle = idle
        self._parser = httptools.HttpResponseParser(self)
        self._pieces: list[bytes] = []
        self._ended = True
        self._reusable = False
        self._error: OSError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pieces.clear()
        if self._ended and self._reusable:
            self.idle_since = time.monotonic()
            self._idle.append(self)
        else:
            self.close()

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def close(self) -> None:
        self._transport.abort()

    def send(self, request: bytes) -> None:
        self.status, self._ended, self._reusable = 0, False, False
        if self.is_open:
            self._transport.write(request)
        else:
            self._fail("the server closed it at once")

    async def head(self) -> None:
        """Wait for `status` and `headers`."""
        while not self.status:
            await self._progress()

    async def read(self) -> bytes:
        """As much of the body as has come, or nothing once it has ended."""
        while not (self._pieces or self._ended):
            await self._progress()
        received = b"".join(self._pieces)
        self._pieces.clear()
        return received

    async def read_all(self) -> bytes:
        while not self._ended:
            await self._progress()
        return await self.read()

    async def _progress(self) -> None:
        if self._error:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _fail(self, cause: str) -> None:
        self._error, self._reusable = self._error or ConnectionError(cause), False
        self.close()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.Transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail("the reply is not valid HTTP")
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        if self.status and not (framed or error or self._error):
            self._ended = True
        self._fail(str(error or "") or "the server closed it")
        self._wake()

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

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        if self.status:
            self._ended, self._reusable = True, self._parser.should_keep_alive()


class Pool:
    def __init__(self, url: str, tls: ssl.SSLContext | bool = True) -> None:
        self._url = URL(url)
        self._tls = tls if self._url.scheme == "https" else None
        self._prefix = self._url.raw_path.rstrip("/")
        self._host = self._url.host_port_subcomponent
        self._idle: deque[Connection] = deque()

    async def send(self, path: str, headers: str, body: bytes | None) -> Connection:
        """GET, or POST if there is a body. Each of `headers` ends in CRLF."""
        method, length = (
            ("GET", "") if body is None else ("POST", f"Content-Length: {len(body)}\r\n")
        )
        head = (
            f"{method} {self._prefix}{path} HTTP/1.1\r\nHost: {self._host}\r\n{length}{headers}\r\n"
        )
        connection = self._reuse() or await self._connect()
        connection.send(head.encode() + (body or b""))
        return connection

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _reuse(self) -> Connection | None:
        idle, oldest = self._idle, time.monotonic() - _KEEPALIVE_SECONDS
        while idle and idle[0].idle_since < oldest:
            idle.popleft().close()
        while idle:
            if (connection := idle.pop()).is_open:
                return connection
        return None

    async def _connect(self) -> Connection:
        host, port = self._url.raw_host, self._url.port
        assert host and port
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(self._idle), host, port, ssl=self._tls
                )
        except OSError as error:
            cause = str(error) or "no answer in time"
            raise NotConnected(f"Cannot connect to {self._host}: {cause}") from error
        return connection
