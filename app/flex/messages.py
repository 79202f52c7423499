"""What the owner of flex requests and a dispatcher say to each other.

A ticket names one attempt at a request. The next has a new ticket, so a late message about the
last one is simply ignored.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import orjson


class Run(NamedTuple):
    ticket: int
    number: int
    """Rises in the order of arrival, and stays the same for all attempts."""
    tenant: str
    queue_class: str
    endpoint: str
    attempts: int
    stream: bool
    include_usage: bool
    payload: bytes
    """The request's body."""


class Withdraw(NamedTuple):
    ticket: int


class Offer(NamedTuple):
    """A dispatcher's state. It is sent several times a second."""

    backend: str
    models: list[str]
    """Empty while the backend takes no new work."""
    limit: int | None
    """The most requests that it may be given, while a new replica is being ramped up."""
    has_chat: bool
    running: list[int]
    """The tickets on which the engine is working."""


class Events(NamedTuple):
    ticket: int
    offset: int
    """How many bytes of the stream come before these. It is 0 again if the answer starts over."""
    payload: bytes


class Finished(NamedTuple):
    ticket: int
    status: int
    input_tokens: int
    output_tokens: int
    run_seconds: float
    offset: int
    payload: bytes
    """The reply's body, or the rest of its stream."""


class Returned(NamedTuple):
    ticket: int
    attempts: int
    delay_seconds: float
    suspect: bool
    """The engine crashed or hung while the request was open."""


Message = Run | Withdraw | Offer | Events | Finished | Returned

_KINDS: tuple[type[Message], ...] = (Run, Withdraw, Offer, Events, Finished, Returned)
# The kind, the length of the fields, and the length of the payload, which is never parsed here.
_HEAD = struct.Struct("!BII")


def encode(message: Message) -> bytes:
    payload = getattr(message, "payload", b"")
    fields = orjson.dumps([field for field in message if not isinstance(field, bytes)])
    return _HEAD.pack(_KINDS.index(type(message)), len(fields), len(payload)) + fields + payload


def decode(frame: bytes, start: int) -> Iterator[Message]:
    while start < len(frame):
        index, fields_size, payload_size = _HEAD.unpack_from(frame, start)
        middle = start + _HEAD.size + fields_size
        kind, fields = _KINDS[index], orjson.loads(frame[start + _HEAD.size : middle])
        start = middle + payload_size
        if "payload" in kind._fields:
            fields.append(frame[middle:start])
        yield kind(*fields)


def queue_id(tenant: str, queue_class: str, endpoint: str, model: str) -> str:
    """To a dispatcher, the requests that have these in common are one batch."""
    return f"flex {tenant} {queue_class} {endpoint} {model}"
