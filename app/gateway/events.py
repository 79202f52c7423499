"""Chat events on their way from gateways to a backend's dispatcher, by Redis pub/sub.

Pub/sub can lose messages, and a gateway can die with chats open. A chat that never ended would
hold batch work back for ever, so each gateway calls the roll of its open chats every second, and
the subscriber ends those that go unnamed. It yields each chat's arrival first and its end once.

A message is a JSON array: the gateway's id, a kind, and the event's fields in their order.
"""

import asyncio
import logging
import math
import time
import uuid
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress

import orjson
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from app.gateway.signals import ChatAnswered, ChatArrived, ChatEnded, ChatEvent

log = logging.getLogger(__name__)

_ROLL_CALL_SECONDS = 1.0
_SILENCE_SECONDS = 5.0
_RECONNECT_SECONDS = 0.5
_TIMEOUT_SECONDS = 2.0
_UNSENT_LIMIT = 10_000
_UNREAD_LIMIT = 32


def channel(backend: str) -> str:
    return f"slackwater:chat:{backend}"


class Publisher:
    """`publish` never waits and never fails. `run` does the sending."""

    def __init__(self, redis_url: str) -> None:
        self.connected: bool | None = None
        """None until the first attempt."""
        self._url = redis_url
        self._id = uuid.uuid4().hex[:12]
        self._open: dict[str, set[str]] = {}
        self._unsent: deque[tuple[str | bytes, ...]] = deque(maxlen=_UNSENT_LIMIT)
        self._wake = asyncio.Event()

    def publish(self, backend: str, event: ChatEvent) -> None:
        chats = self._open.setdefault(backend, set())
        match event:
            case ChatArrived():
                chats.add(event.id)
                self._send(backend, "arrived", event.id, event.prompt_tokens)
            case ChatAnswered():
                self._send(backend, "answered", event.id, event.ttft)
            case ChatEnded():
                chats.discard(event.id)
                self._send(backend, "ended", event.id, event.tokens, event.tpot)

    async def run(self) -> None:
        # A bare connection: a client's pool and timeouts cost as much as proxying the chat does.
        pool = ConnectionPool.from_url(self._url, socket_timeout=None, retry=Retry(NoBackoff(), 0))
        connection = pool.connection_class(**pool.connection_kwargs)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._call_rolls())
            while True:
                try:
                    await self._send_all(connection)
                except (RedisError, OSError) as error:
                    if self.connected is not False:
                        log.warning("Chat is forwarded but not announced: Redis failed: %r", error)
                    self.connected = False
                finally:
                    await connection.disconnect(nowait=True)
                await asyncio.sleep(_RECONNECT_SECONDS)
                self._unsent.clear()

    def _send(self, backend: str, kind: str, *fields: object) -> None:
        self._unsent.append(("PUBLISH", channel(backend), orjson.dumps([self._id, kind, *fields])))
        self._wake.set()

    async def _send_all(self, connection: AbstractConnection) -> None:
        unread, read_at = 0, -math.inf
        while True:
            await self._wake.wait()
            self._wake.clear()
            commands = list(self._unsent) or [("PING",)]
            self._unsent.clear()
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                await connection.send_packed_command(connection.pack_commands(commands))
                unread += len(commands)
                # The replies only show that Redis is there, so no chat needs to pay for its own.
                if unread >= _UNREAD_LIMIT or time.monotonic() - read_at >= _ROLL_CALL_SECONDS:
                    for _ in range(unread):
                        await connection.read_response()
                    if self.connected is False:
                        log.info("Redis is back, and chat is announced again")
                    unread, read_at, self.connected = 0, time.monotonic(), True

    async def _call_rolls(self) -> None:
        while True:
            for backend, chats in self._open.items():
                self._send(backend, "open", *chats)
            self._wake.set()
            await asyncio.sleep(_ROLL_CALL_SECONDS)


class OpenChats:
    """Turns messages, some of them lost, into well-formed events."""

    def __init__(self) -> None:
        self._chats: dict[str, set[str]] = {}
        self._heard_at: dict[str, float] = {}

    def hear(self, message: bytes, now: float) -> list[ChatEvent]:
        try:
            parsed = orjson.loads(message)
        except ValueError:
            return []
        match parsed:
            case [str(gateway), "arrived", str(chat), int(prompt_tokens)]:
                self._of(gateway, now).add(chat)
                return [ChatArrived(chat, prompt_tokens)]
            case [str(gateway), "answered", str(chat), float(ttft)]:
                if chat in self._of(gateway, now):
                    return [ChatAnswered(chat, ttft)]
            case [str(gateway), "ended", str(chat), int(tokens), float() | None as tpot]:
                if chat in self._of(gateway, now):
                    self._chats[gateway].remove(chat)
                    return [ChatEnded(chat, tokens, tpot)]
            case [str(gateway), "open", *named]:
                gone = self._of(gateway, now).difference(map(str, named))
                self._chats[gateway] -= gone
                return _ended(gone)
        return []

    def end_silent(self, now: float) -> list[ChatEvent]:
        silent = [name for name, at in self._heard_at.items() if now - at > _SILENCE_SECONDS]
        for gateway in silent:
            del self._heard_at[gateway]
        return _ended([chat for gateway in silent for chat in self._chats.pop(gateway)])

    def _of(self, gateway: str, now: float) -> set[str]:
        self._heard_at[gateway] = now
        return self._chats.setdefault(gateway, set())


def _ended(chats: Iterable[str]) -> list[ChatEvent]:
    return [ChatEnded(chat, 0, None) for chat in chats]


async def subscribe(redis_url: str, backend: str) -> AsyncGenerator[ChatEvent, None]:
    """The chats that begin from now on. It outlasts any failure of Redis, until cancelled."""
    chats = OpenChats()
    while True:
        client = Redis.from_url(
            redis_url,
            # The library would time it with `wait_for`, which in 3.11 can swallow a cancellation.
            socket_timeout=None,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
        with suppress(RedisError, OSError):
            async with client as redis, redis.pubsub() as feed:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    await feed.subscribe(channel(backend))
                quiet_since = time.monotonic()
                while time.monotonic() - quiet_since < _SILENCE_SECONDS:
                    message = await feed.get_message(timeout=_ROLL_CALL_SECONDS)
                    now = time.monotonic()
                    if message is None:
                        # The reply shows that a quiet connection is not a dead one.
                        async with asyncio.timeout(_TIMEOUT_SECONDS):
                            await feed.ping()
                    else:
                        quiet_since = now
                        if message["type"] == "message":
                            for event in chats.hear(message["data"], now):
                                yield event
                    for event in chats.end_silent(now):
                        yield event
        for event in chats.end_silent(time.monotonic()):
            yield event
        await asyncio.sleep(_RECONNECT_SECONDS)
