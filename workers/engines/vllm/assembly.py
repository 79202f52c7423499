"""Turn a stream back into the reply that the request would have had unstreamed.

The reply is filled into a pattern, a real unstreamed reply of the same server, so that it has
exactly the fields of that version of vLLM.
"""

from typing import Any

from app.ledger.outcomes import dig
from workers.engines.vllm.client import Body, is_ids
from workers.engines.vllm.failures import Failure, Kind
from workers.engines.vllm.shaping import CHAT

_IDENTITY = ("id", "created", "model")
_ID_FIELDS = {"token_ids", "prompt_token_ids"}
_REPLY_FIELDS = _ID_FIELDS | {
    *_IDENTITY,
    "object",
    "choices",
    "usage",
    "system_fingerprint",
    "metrics",
}
_CHOICE_FIELDS = _ID_FIELDS | {"index", "message", "delta", "text", "finish_reason", "stop_reason"}
_MESSAGE_FIELDS = {"role", "content"}


class NotPlain(Exception):
    """The stream holds more than text, so it cannot be trusted to add up to the usual reply."""


class Leg:
    """What one connection has streamed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.prompt_ids: list[int] = []
        self.ids: list[int] = []
        self.texts: list[str] = []
        self.ends: list[int] = []
        """For each of `texts`, how many ids had come by then."""
        self.identity: Body = {}
        self.role: str | None = None
        self.ending: Body | None = None
        self.summary: Body | None = None

    def add(self, event: Body) -> int:
        """Take one event, and return the number of tokens in it."""
        if not self.identity:
            self.identity = {name: event.get(name) for name in _IDENTITY}
        choices = event.get("choices")
        if not choices:
            self.summary = event
            return 0
        if not is_plain(self.path, event):
            raise NotPlain
        choice = choices[0]
        if prompt_ids := event.get("prompt_token_ids") or choice.get("prompt_token_ids"):
            self.prompt_ids = prompt_ids
        self.role = self.role or dig(choice, "delta", "role")
        ids, text = choice.get("token_ids") or [], text_of(self.path, choice)
        if not is_ids(ids):
            raise NotPlain
        self.ids += ids
        self.texts.append(text)
        self.ends.append(len(self.ids))
        if choice.get("finish_reason"):
            self.ending = choice
        return len(ids)

    def finished(self) -> tuple[Body, Body]:
        """The last choice and the summary of a stream that has ended."""
        if self.ending is None:
            raise Failure(Kind.FAULT, "The backend's stream ended before the answer did.")
        if self.summary is None or dig(self.summary, "usage", "completion_tokens") != len(self.ids):
            raise NotPlain
        return self.ending, self.summary


def is_plain(path: str, reply: Body) -> bool:
    """Whether a reply or a chunk is one choice of text, with nothing that a parser has added."""
    choices = reply.get("choices")
    if not (isinstance(choices, list) and len(choices) == 1 and isinstance(choices[0], dict)):
        return False
    choice = choices[0]
    said = choice.get("message", choice.get("delta")) if path == CHAT else {}
    return (
        isinstance(said, dict)
        and isinstance(text_of(path, choice), str)
        and _has_only(said, _MESSAGE_FIELDS)
        and _has_only(choice, _CHOICE_FIELDS)
        and _has_only(reply, _REPLY_FIELDS)
        # There with any reasoning parser, also when this answer has no reasoning.
        and ("usage" not in reply or dig(reply, "usage", "completion_tokens_details") is None)
    )


def text_of(path: str, choice: Body) -> Any:
    if path != CHAT:
        return choice.get("text") or ""
    return dig(choice.get("message", choice.get("delta")), "content") or ""


def assemble(path: str, pattern: Body, leg: Leg, role: str | None) -> Body:
    """The reply to a request that ran in one piece."""
    ending, summary = leg.finished()
    choice = _blank(pattern["choices"][0]) | {"index": 0, "finish_reason": ending["finish_reason"]}
    if "stop_reason" in choice:
        choice["stop_reason"] = ending.get("stop_reason")
    if path == CHAT:
        message = pattern["choices"][0]["message"]
        choice["message"] = message | {
            "role": role or message["role"],
            "content": "".join(leg.texts),
        }
    else:
        choice["text"] = "".join(leg.texts)
    usage = _blank(pattern.get("usage") or {}) | summary["usage"]
    if details := usage.get("prompt_tokens_details"):
        # A stream leaves out the fields that are null.
        names = dig(pattern, "usage", "prompt_tokens_details") or ()
        usage["prompt_tokens_details"] = dict.fromkeys(names) | details
    reply = _blank(pattern) | leg.identity | {"choices": [choice], "usage": usage}
    reply["object"] = pattern.get("object")
    for name in ("system_fingerprint", "metrics"):
        if name in reply:
            reply[name] = summary.get(name)
    return reply


def prepend(path: str, reply: Body, identity: Body, text: str, tokens: int) -> Body:
    """Make the reply to a continuation, whose prompt ended in `tokens` of output, the whole."""
    choice, usage = reply["choices"][0], reply["usage"]
    said, name = (choice["message"], "content") if path == CHAT else (choice, "text")
    said[name] = text + said[name]
    usage["prompt_tokens"] -= tokens
    usage["completion_tokens"] += tokens
    details = usage.get("prompt_tokens_details") or {}
    for name in ("cached_tokens", "created_cache_tokens"):
        if details.get(name):
            details[name] = min(details[name], usage["prompt_tokens"])
    if "metrics" in reply:
        # They would describe the last piece alone.
        reply["metrics"] = None
    return reply | identity


def _has_only(fields: Body, known: set[str]) -> bool:
    return not any(map(fields.get, fields.keys() - known))


def _blank(pattern: Body) -> Body:
    return {name: None if value else value for name, value in pattern.items()}
