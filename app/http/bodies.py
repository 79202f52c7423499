"""Limits on requests' bodies, which hold before the memory is spent."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager

from app.http.errors import ApiError

# Parsed, each value takes up to this much.
_VALUE_BYTES = 80
# Every other request waits while a body is parsed. Counting the marks in text too is quick, and no
# model's context holds as many.
_MAX_MARKS = 2_000_000
# A client that has vanished must not keep its room for ever.
SILENCE_SECONDS = 60.0

Reserve = Callable[[int], None]
"""Takes a body's size so far, and raises an `ApiError` if there is no room for it."""


class BodyBudget:
    """The bytes that each account's bodies may hold in this process at once."""

    def __init__(self, limit_bytes: int, held_elsewhere: Callable[[str], int] = lambda _: 0):
        self._limit_bytes, self._held_elsewhere = limit_bytes, held_elsewhere
        self._reserved: Counter[str] = Counter()

    @contextmanager
    def reservation(self, account: str) -> Iterator[Reserve]:
        """Room for one body, until the block ends. A body that is alone always fits."""
        own = 0

        def reserve(size: int) -> None:
            nonlocal own
            if size <= own:
                return
            others = self._reserved[account] - own + self._held_elsewhere(account)
            if others and others + size > self._limit_bytes:
                message = (
                    f"Requests like this one may hold {self._limit_bytes >> 20} MB of one process, "
                    "with those that are still arriving. Send fewer at once."
                )
                raise ApiError(429, message, code="too_many_waiting", headers={"Retry-After": "2"})
            self._reserved[account] += size - own
            own = size

        try:
            yield reserve
        finally:
            self._reserved[account] -= own


def announced_bytes(headers: Mapping[str, str]) -> int:
    """0 for a body that comes in chunks."""
    announced = headers.get("Content-Length", "")
    return int(announced) if announced.isdecimal() else 0


async def unless_silent(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    iterator = aiter(chunks)
    while True:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                chunk = await anext(iterator, None)
        except TimeoutError:
            message = f"No more of the body came for {SILENCE_SECONDS:g} s."
            raise ApiError(408, message, code="request_timeout") from None
        if chunk is None:
            return
        yield chunk


async def read_body(
    headers: Mapping[str, str], chunks: AsyncIterable[bytes], limit_bytes: int, reserve: Reserve
) -> bytes:
    """A body that announces its size is refused before any of it is read."""

    def make_room(size: int) -> None:
        if size > limit_bytes:
            message = f"The body is larger than {limit_bytes:,} bytes."
            raise ApiError(413, message, code="request_too_large")
        reserve(size)

    make_room(announced_bytes(headers))
    body = bytearray()
    try:
        async for chunk in unless_silent(chunks):
            make_room(len(body) + len(chunk))
            body += chunk
        return bytes(body)
    finally:
        # An error's traceback would keep it until the next garbage collection.
        body.clear()


def count_marks(raw: bytes) -> int:
    """No fewer than the values in a JSON body, but for one."""
    return sum(map(raw.count, b"[{,"))


def parsed_bytes(raw: bytes) -> int:
    """About what a JSON body and its parsed form take together."""
    return 2 * len(raw) + _VALUE_BYTES * count_marks(raw)


def check_value_count(raw: bytes) -> None:
    if len(raw) > _MAX_MARKS and count_marks(raw) > _MAX_MARKS:
        message = f"The body has more than {_MAX_MARKS:,} opening brackets and commas."
        raise ApiError(413, message, code="too_many_values")
