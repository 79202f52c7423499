"""Carry frames of bytes between the owner of flex requests and a dispatcher.

Parts that share a data folder use a Unix socket, and others a pair of Redis lists. The dispatcher
always calls, so that a worker needs no port. Pub/sub would not do, since Redis drops a subscriber
that is sent 32 MB at once, which is one large request.
"""

import asyncio
import logging
import secrets
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from app.infra.sockets import private_socket
from app.settings import Settings

log = logging.getLogger(__name__)

BROKEN = (OSError, EOFError, RedisError)
"""What a pipe raises."""

_LENGTH = struct.Struct("!I")
# Whatever is written to a part that has died leaves Redis after this long.
_EXPIRY_SECONDS = 15
_ACCEPT_SECONDS = 5
_RECONNECT_SECONDS = 0.5


class Pipe(Protocol):
    async def send(self, frame: bytes) -> None: ...

    async def receive(self) -> bytes: ...

    async def close(self) -> None: ...


async def connect(settings: Settings, owner: str) -> Pipe:
    try:
        return _SocketPipe(*await asyncio.open_unix_connection(_socket_of(settings, owner)))
    except OSError:
        if settings.redis_url is None:
            raise
    name = secrets.token_hex(8)
    return _RedisPipe(
        settings.redis_url, f"{name}:up", f"{name}:down", hello={owner: name.encode()}
    )


async def listen(settings: Settings, owner: str, accept: Callable[[Pipe], None]) -> None:
    """Hand over each pipe that a dispatcher opens, until cancelled."""
    path = _socket_of(settings, owner)
    _remove_dead_sockets(_socket_of(settings, "*"))
    server = await asyncio.start_unix_server(lambda *ends: accept(_SocketPipe(*ends)), path)
    try:
        if settings.redis_url:
            await _listen_on_redis(settings.redis_url, owner, accept)
        await asyncio.Event().wait()
    finally:
        server.close()
        path.unlink(missing_ok=True)


class _SocketPipe:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def send(self, frame: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(_LENGTH.pack(len(frame)) + frame)
        await self._writer.drain()

    async def receive(self) -> bytes:
        (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
        return await self._reader.readexactly(length)

    async def close(self) -> None:
        self._writer.close()


class _RedisPipe:
    def __init__(self, url: str, outgoing: str, incoming: str, hello: dict[str, bytes]) -> None:
        self._redis, self._hello = _redis(url), hello
        self._outgoing, self._incoming = outgoing, incoming

    async def send(self, frame: bytes) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for name, value in (*self._hello.items(), (self._outgoing, frame)):
            pipeline.rpush(_key(name), value)
            pipeline.expire(_key(name), _EXPIRY_SECONDS)
        self._hello = {}
        await pipeline.execute()

    async def receive(self) -> bytes:
        return await _pop(self._redis, self._incoming, 0)

    async def close(self) -> None:
        await self._redis.aclose()


async def _listen_on_redis(url: str, owner: str, accept: Callable[[Pipe], None]) -> None:
    failing = False
    while True:
        try:
            async with _redis(url) as redis:
                while True:
                    async with asyncio.timeout(2 * _ACCEPT_SECONDS):
                        name = (await _pop(redis, owner, _ACCEPT_SECONDS)).decode()
                    failing = False
                    if name:
                        accept(_RedisPipe(url, f"{name}:down", f"{name}:up", hello={}))
        except BROKEN as error:
            if not failing:
                log.warning("Flex requests wait for Redis, which failed: %r", error)
            failing = True
            await asyncio.sleep(_RECONNECT_SECONDS)


def _redis(url: str) -> Redis:
    # A retry could double a frame. The library's own timeout can swallow a cancellation in 3.11.
    redis: Redis = Redis.from_url(url, socket_timeout=None, retry=Retry(NoBackoff(), 0))
    return redis


async def _pop(redis: Redis, name: str, seconds: int) -> bytes:
    found = await redis.execute_command("BLPOP", _key(name), seconds)  # type: ignore[no-untyped-call]
    return bytes(found[1]) if found else b""


def _key(name: str) -> str:
    return f"slackwater:flex:{name}"


def _socket_of(settings: Settings, owner: str) -> Path:
    return private_socket(settings.data_dir, f"flex-{owner}")


def _remove_dead_sockets(pattern: Path) -> None:
    """A killed process leaves its socket behind. A very new one may be about to listen."""
    for path in pattern.parent.glob(pattern.name):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                if time.time() - path.stat().st_mtime > _EXPIRY_SECONDS:
                    path.unlink()
