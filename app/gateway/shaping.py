"""What a request looks like on its way to a backend. Whatever needs no change keeps its bytes."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from multidict import CIMultiDict

from app.access.caller import LOCAL_CALLER, Caller
from app.backends.engines import PRIORITY_HEADER
from app.http.bodies import check_value_count
from app.http.errors import InvalidRequest

_MESSAGES = "/v1/messages"

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
# The body has been read and unpacked, so what described its transfer no longer holds.
_SET_ANEW = frozenset({"host", "content-length", "content-encoding", "expect", "x-vllm-priority"})
_CREDENTIALS = ("Authorization", "X-Api-Key")
_LEAST_URGENT = 2**31 - 1

_PROMPT_FIELDS = frozenset(
    {"messages", "prompt", "input", "instructions", "system", "tools", "query", "queries"}
    | {"documents", "items", "texts", "text_1", "text_2", "data_1", "data_2"}
)
_MEDIA_FIELDS = frozenset({"image_url", "audio_url", "video_url", "input_audio", "source"})
_MEDIA_TOKENS = 1000
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True, slots=True)
class Incoming:
    request: web.Request
    caller: Caller
    raw: bytes
    body: dict[str, Any]

    @classmethod
    def parse(cls, request: web.Request, caller: Caller, raw: bytes) -> "Incoming":
        check_value_count(raw)
        # vLLM's own parser, so that the two cannot disagree about what a body asks for.
        try:
            body = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"The body is not JSON: {error}", code="invalid_body") from None
        if not isinstance(body, dict):
            raise InvalidRequest("The body must be a JSON object.", code="invalid_body")
        return cls(request, caller, raw, body)

    def priority(self, most_urgent: int) -> int:
        """A caller may ask for less urgency than its class has, by field or header, never more."""
        asked = [most_urgent]
        for value in (self.body.get("priority"), self.request.headers.get(PRIORITY_HEADER)):
            if value is not None:
                with suppress(TypeError, ValueError, OverflowError):
                    asked.append(int(value))
        return min(max(asked), _LEAST_URGENT)

    def encode(self, body: dict[str, Any], priority: int | None) -> bytes:
        """`body` is this request's as the contract left it: the same object, unless changed."""
        stated = body.get("priority", 0)
        if priority is None or self.request.path == _MESSAGES:
            if "priority" in body:
                body = {name: value for name, value in body.items() if name != "priority"}
        elif type(stated) is not int or stated != priority:
            body = {**body, "priority": priority}
        if body is self.body:
            return self.raw
        try:
            return json.dumps(body, separators=(",", ":")).encode()
        except RecursionError:
            raise InvalidRequest("The body is nested too deeply.", code="invalid_body") from None

    @property
    def choices(self) -> int:
        n = self.body.get("n")
        return n if isinstance(n, int) and n > 1 else 1

    def estimate_tokens(self) -> int:
        characters = 0
        pending = [self.body[name] for name in _PROMPT_FIELDS.intersection(self.body)]
        while pending:
            node = pending.pop()
            if isinstance(node, str):
                characters += len(node)
            elif isinstance(node, list):
                pending += node
            elif not isinstance(node, dict):
                characters += _CHARACTERS_PER_TOKEN
            elif _MEDIA_FIELDS.isdisjoint(node):
                pending += node.values()
            else:
                characters += _MEDIA_TOKENS * _CHARACTERS_PER_TOKEN
        return characters // _CHARACTERS_PER_TOKEN + 1


def end_to_end(headers: Mapping[str, str], but: frozenset[str] = frozenset()) -> CIMultiDict[str]:
    named = {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    dropped = _HOP_BY_HOP | named | but
    return CIMultiDict([pair for pair in headers.items() if pair[0].lower() not in dropped])


def backend_headers(
    headers: Mapping[str, str], key: str | None, caller: Caller, priority: int | None
) -> CIMultiDict[str]:
    sent = end_to_end(headers, but=_SET_ANEW)
    # A key of ours means nothing to a backend. Without keys, the caller's may be the backend's.
    if caller is not LOCAL_CALLER:
        for name in _CREDENTIALS:
            sent.popall(name, None)
    if key:
        sent["Authorization"] = f"Bearer {key}"
    if priority is not None:
        sent[PRIORITY_HEADER] = str(priority)
    return sent
