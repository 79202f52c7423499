"""Messages over a pipe. They arrive in order and none is lost, until the link breaks for good."""

import asyncio
import logging
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from app.flex.messages import Message, decode, encode
from app.flex.pipes import BROKEN, Pipe

log = logging.getLogger(__name__)

# Redis cannot say that the other end has died, and no socket can say that it is frozen.
_HEARTBEAT_SECONDS = 1.0
_SILENCE_SECONDS = 5.0
# Frames are numbered, because a Redis that restarts loses those that it held.
_NUMBER = struct.Struct("!Q")
_GOODBYE = b""


class Link:
    def __init__(self, pipe: Pipe, clock: Callable[[], float] = time.monotonic) -> None:
        self._pipe, self._clock = pipe, clock
        self._unsent: list[bytes] = []
        self._wake, self._closing = asyncio.Event(), False
        self._heard_at = clock()

    def send(self, message: Message) -> None:
        """Never waits. Messages that gather while one frame is on its way share the next."""
        self._unsent.append(encode(message))
        self._wake.set()

    def close(self) -> None:
        """Have `run` send what is left, and return."""
        self._closing = True
        self._wake.set()

    async def run(self, receive: Callable[[Message], None]) -> None:
        """Return once either end has closed the link, or it has broken."""
        tasks = [asyncio.create_task(one) for one in (self._read(receive), self._write())]
        tasks.append(asyncio.create_task(self._watch()))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for error in filter(None, (task.exception() for task in done)):
                if not isinstance(error, BROKEN):
                    log.error("A link for flex requests broke", exc_info=error)
        finally:
            for task in tasks:
                task.cancel()
            with suppress(*BROKEN):
                await self._pipe.close()

    async def _read(self, receive: Callable[[Message], None]) -> None:
        for number in count():
            frame = await self._pipe.receive()
            if not frame.startswith(_NUMBER.pack(number)):
                return
            self._heard_at = self._clock()
            for message in decode(frame, _NUMBER.size):
                receive(message)

    async def _write(self) -> None:
        for number in count():
            await self._wake.wait()
            self._wake.clear()
            messages, self._unsent, last = self._unsent, [], self._closing
            await self._pipe.send(b"".join([_NUMBER.pack(number), *messages]))
            if last:
                await self._pipe.send(_GOODBYE)
                return

    async def _watch(self) -> None:
        while self._clock() - self._heard_at < _SILENCE_SECONDS:
            self._wake.set()
            await asyncio.sleep(_HEARTBEAT_SECONDS)
