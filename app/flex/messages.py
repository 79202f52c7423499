"""What the owner of flex requests and a dispatcher say to each other.

A ticket names one attempt at a request. The next has a new ticket, so a late message about the
last one is simply ignored.
"""

from dataclasses import dataclass
from typing import get_args

import orjson

from app.flex.requests import QueueKey


@dataclass(frozen=True, kw_only=True)
class Run:
    ticket: int
    number: int
    """Rises in the order of arrival, and stays the same for all attempts."""
    queue: QueueKey
    attempts: int
    stream: bool
    include_usage: bool
    headers: dict[str, str]
    """Those of the caller's that the engine is to get."""
    payload: bytes
    """The request's body."""


@dataclass(frozen=True, kw_only=True)
class Withdraw:
    ticket: int


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A dispatcher's state. It is sent several times a second."""

    backend: str
    models: list[str]
    """Empty while the backend takes no new work."""
    limit: int | None
    """The most requests that it may be given, while a new replica is being ramped up."""
    has_chat: bool
    running: list[int]
    """The tickets on which the engine is working."""


@dataclass(frozen=True, kw_only=True)
class Events:
    ticket: int
    offset: int
    """How many bytes of the stream come before these. It is 0 again if the answer starts over."""
    payload: bytes


@dataclass(frozen=True, kw_only=True)
class Answered(Events):
    """Its payload is the reply's body, or the rest of its stream."""

    status: int
    input_tokens: int
    output_tokens: int
    run_seconds: float


@dataclass(frozen=True, kw_only=True)
class GivenBack:
    ticket: int
    attempts: int
    delay_seconds: float
    suspect: bool
    """The engine crashed or hung while the request was open."""


Message = Run | Withdraw | Offer | Events | Answered | GivenBack

_KINDS: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    """A line of JSON, and then the payload, which is never parsed here."""
    fields = dict(vars(message))
    payload = fields.pop("payload", b"")
    return b"%b\n%b" % (orjson.dumps([type(message).__name__, fields]), payload)


def decode(raw: bytes) -> Message:
    line, _, payload = raw.partition(b"\n")
    name, fields = orjson.loads(line)
    if issubclass(kind := _KINDS[name], Run | Events):
        fields["payload"] = payload
    if kind is Run:
        fields["queue"] = QueueKey(**fields["queue"])
    return kind(**fields)
