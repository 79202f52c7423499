"""Carry frames of bytes between the owner of flex requests and a dispatcher.

Parts that share a data folder use a Unix socket, and others a pair of Redis lists, in which
the frames are encrypted. The dispatcher always calls, so that a worker needs no port. Pub/sub would
not do, since Redis drops a subscriber that is sent 32 MB at once, which is one large request.
"""

import asyncio
import logging
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from app.flex.sealing import Seal
from app.infra.private import restrict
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
    return await _call_on_redis(settings.redis_url, owner)


async def listen(settings: Settings, owner: str, accept: Callable[[Pipe], None]) -> None:
    """Hand over each pipe that a dispatcher opens, until cancelled."""
    path = _socket_of(settings, owner)
    _remove_dead_sockets(_socket_of(settings, "*"))
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    # Nobody can connect yet, so the umask gives nobody a way in.
    restrict(path)
    server = await asyncio.start_unix_server(
        lambda *ends: accept(_SocketPipe(*ends)), sock=listener
    )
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


@dataclass(frozen=True)
class _RedisPipe:
    redis: Redis
    seal: Seal
    outgoing: str
    incoming: str

    async def send(self, frame: bytes) -> None:
        await _push(self.redis, self.outgoing, self.seal.close(frame))

    async def receive(self) -> bytes:
        return self.seal.open(await _pop(self.redis, self.incoming, 0))

    async def close(self) -> None:
        await self.redis.aclose()


def _lists_of(caller_key: bytes) -> tuple[str, str]:
    """From the dispatcher, and to it."""
    return f"{caller_key.hex()}:up", f"{caller_key.hex()}:down"


async def _call_on_redis(url: str, owner: str) -> Pipe:
    seal = Seal()
    up, down = _lists_of(seal.public_key)
    async with _redis(url) as redis, asyncio.timeout(2 * _ACCEPT_SECONDS):
        await _push(redis, owner, seal.public_key)
        seal.agree(await _pop(redis, down, _ACCEPT_SECONDS))
    return _RedisPipe(_redis(url), seal, outgoing=up, incoming=down)


async def _listen_on_redis(url: str, owner: str, accept: Callable[[Pipe], None]) -> None:
    failing = False
    while True:
        try:
            async with _redis(url) as redis:
                while True:
                    async with asyncio.timeout(2 * _ACCEPT_SECONDS):
                        if caller := await _pop(redis, owner, _ACCEPT_SECONDS):
                            seal, (up, down) = Seal(), _lists_of(caller)
                            seal.agree(caller)
                            await _push(redis, down, seal.public_key)
                            accept(_RedisPipe(_redis(url), seal, outgoing=down, incoming=up))
                    failing = False
        except BROKEN as error:
            if not failing:
                log.warning("Flex requests wait for Redis, which failed: %r", error)
            failing = True
            await asyncio.sleep(_RECONNECT_SECONDS)


def _redis(url: str) -> Redis:
    # A retry could double a frame. The library's own timeout can swallow a cancellation in 3.11.
    redis: Redis = Redis.from_url(url, socket_timeout=None, retry=Retry(NoBackoff(), 0))
    return redis


async def _push(redis: Redis, name: str, value: bytes) -> None:
    pipeline = redis.pipeline(transaction=False)
    pipeline.rpush(_key(name), value)
    pipeline.expire(_key(name), _EXPIRY_SECONDS)
    await pipeline.execute()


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
