"""Runs the blocking SDK for asyncio callers, so that its logic exists once.

Each call gets a thread of its own: a wait may last days, and a few of them would use up the
loop's shared executor. Cancelling the task ends the thread at its next `sleep`.
"""

import asyncio
import contextvars
import copy
import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

# Enough that loop and thread seldom wait for each other, and few enough to hold in memory.
ROWS_AHEAD = 256

_abandoned: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("abandoned")


def sleep(seconds: float) -> None:
    """Wait, unless the task that this thread works for has been cancelled."""
    if _abandoned.get(threading.Event()).wait(seconds):
        raise asyncio.CancelledError


async def in_thread(call: Callable[[], T]) -> T:
    outcome: Future[T] = Future()
    abandoned = threading.Event()

    def work() -> None:
        _abandoned.set(abandoned)
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    finally:
        abandoned.set()


async def from_thread(rows: Iterator[T]) -> AsyncIterator[T]:
    """Yield each row as soon as a thread has drawn it, reading only a little ahead."""
    loop = asyncio.get_running_loop()
    ready: asyncio.Queue[T | None] = asyncio.Queue()
    room = threading.Semaphore(ROWS_AHEAD)

    def draw() -> None:
        for row in rows:
            while not room.acquire(timeout=0.5):
                sleep(0)
            sleep(0)
            loop.call_soon_threadsafe(ready.put_nowait, row)

    drawing = asyncio.create_task(in_thread(draw))
    drawing.add_done_callback(lambda _: ready.put_nowait(None))
    try:
        while (row := await ready.get()) is not None:
            room.release()
            yield row
        await drawing
    finally:
        drawing.cancel()


def from_loop(rows: Iterable[T] | AsyncIterable[T]) -> Iterator[T]:
    """Let a thread read `rows` while their code runs on the loop, where its author expects it."""
    loop = asyncio.get_running_loop()

    async def groups() -> AsyncIterator[list[T]]:
        group = []
        async for row in rows if isinstance(rows, AsyncIterable) else _as_async(rows):
            group.append(copy.deepcopy(row))  # a generator may yield one dict again, changed
            if len(group) == ROWS_AHEAD:
                yield group
                group = []
        yield group

    async def draw(source: AsyncIterator[list[T]]) -> list[T]:
        return await anext(source, [])

    def read(source: AsyncIterator[list[T]]) -> Iterator[T]:
        while group := asyncio.run_coroutine_threadsafe(draw(source), loop).result():
            yield from group
            sleep(0)

    return read(groups())


async def _as_async(rows: Iterable[T]) -> AsyncIterator[T]:
    for row in rows:
        yield row
