"""The replies that are not answers. Whose fault one is cannot be read from it."""

from enum import Enum, auto
from http import HTTPStatus
from typing import Any

_MESSAGE_CHARACTERS = 2000
# A proxy with nothing behind it says so at once. A later 502 means that the engine died under us.
_PROXY_REFUSAL_SECONDS = 1.0
_OVERLOADED = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
# The last is Cloudflare's.
_TIMED_OUT = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.GATEWAY_TIMEOUT, 524)
# For each route that generates nothing: the list in its reply, and a field that each item has.
_POOLED = {
    "embeddings": ("data", "embedding"),
    "score": ("data", "score"),
    "classify": ("data", "probs"),
    "rerank": ("results", "relevance_score"),
}


class FailureKind(Enum):
    """How a request failed, which decides only how often it is worth trying."""

    REJECTED = auto()
    """It was refused as invalid."""
    FAULT = auto()
    """It was taken, and broke."""
    DECLINED = auto()
    """It was turned away for now, as by a full queue, a rate limit or an operator's pause."""
    INTERRUPTED = auto()
    """We stopped it ourselves."""
    UNREACHABLE = auto()
    """There was no connection."""


class Failure(Exception):
    def __init__(
        self,
        kind: FailureKind,
        message: str,
        *,
        status: int | None = None,
        error: dict[str, Any] | None = None,
        retry_after: float = 0.0,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.status = status
        """None if there was no reply to report."""
        self.retry_after = retry_after
        server_error = (status or 0) >= 500 and kind is not FailureKind.REJECTED
        self.broke = server_error or kind is FailureKind.FAULT
        """It ended as it would have, had the engine died under it."""
        self._error = error or {}

    @property
    def body(self) -> dict[str, Any]:
        """In OpenAI's types, on which clients rely. vLLM's own `code` is a number."""
        param, rejected = self._error.get("param"), self.kind is FailureKind.REJECTED
        kind = self._error.get("type") or ("invalid_request_error" if rejected else "server_error")
        return {
            "error": {
                "message": self.message,
                "type": str(kind),
                "param": None if param is None else str(param),
                "code": str(self._error.get("code") or self.status),
            }
        }

    @property
    def engines_body(self) -> dict[str, Any]:
        """The error as the engine gave it, for a caller who might as well have asked the engine."""
        return {"error": self.body["error"] | self._error}

    @property
    def may_be_the_lines(self) -> bool:
        return self.kind not in (FailureKind.INTERRUPTED, FailureKind.UNREACHABLE)

    @property
    def overloaded(self) -> bool:
        return self.status in _OVERLOADED

    @property
    def unauthorized(self) -> bool:
        return self.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def from_reply(status: int, reply: Any, *, seconds: float = 0.0, retry_after: str = "") -> Failure:
    """`reply` is the parsed body, or its text if it is not JSON. It came after `seconds`."""
    error = _error_of(reply)
    message = str(error.get("message") or f"The backend answered {status} with no reason.")
    if status in _TIMED_OUT and not isinstance(reply, dict):
        # vLLM answers in JSON, and has no such timeout.
        message = (
            f"A proxy answered {status} after {seconds:.0f} s without a byte from the engine. "
            "Raise its idle timeout above the time that the longest answer takes."
        )
    refused_by_proxy = status == HTTPStatus.BAD_GATEWAY and seconds < _PROXY_REFUSAL_SECONDS
    if status in _OVERLOADED or refused_by_proxy:
        kind = FailureKind.DECLINED
    elif status == HTTPStatus.NOT_IMPLEMENTED or (status < 500 and status not in _TIMED_OUT):
        kind = FailureKind.REJECTED
    else:
        kind = FailureKind.FAULT
    wait = float(retry_after) if retry_after.isdecimal() else 0.0
    return Failure(kind, message, status=status, error=error, retry_after=wait)


def check_answer(reply: Any) -> dict[str, Any]:
    """Pass a body or a streamed event that came with a 200, unless it is a failure after all."""
    if not isinstance(reply, dict):
        raise Failure(FailureKind.FAULT, "The backend answered 200 with something other than JSON.")
    if reply.get("error") or reply.get("object") == "error":
        code = _error_of(reply).get("code")
        failure = from_reply(code if isinstance(code, int) and 400 <= code < 600 else 500, reply)
        # An engine that is dying ends its streams so, with any code.
        failure.broke = True
        raise failure
    endings = [choice.get("finish_reason") for choice in _objects(reply.get("choices"))]
    if reply.get("object") == "response":
        endings.append(reply.get("status"))
    if "abort" in endings or "cancelled" in endings:
        raise Failure(FailureKind.DECLINED, "The engine aborted the request.")
    if "error" in endings or "failed" in endings:
        raise Failure(FailureKind.FAULT, "The engine failed while generating.", status=500)
    return reply


def check_whole(path: str, reply: dict[str, Any]) -> dict[str, Any]:
    """Pass an unstreamed reply only if it has the shape of its route's answer, and is finished."""
    if path.endswith("/completions"):
        name, kind = ("message", dict) if path.endswith("/chat/completions") else ("text", str)
        choices = _objects(reply.get("choices"))
        whole = bool(choices) and all(
            isinstance(choice.get(name), kind) and choice.get("finish_reason") for choice in choices
        )
    elif path.endswith("/responses"):
        ended = reply.get("status") in ("completed", "incomplete")
        whole = ended and isinstance(reply.get("output"), list)
    else:
        field, name = _POOLED[path.rpartition("/")[2]]
        whole = bool(items := _objects(reply.get(field))) and all(name in item for item in items)
    if not whole:
        raise Failure(
            FailureKind.FAULT, f"The backend answered 200, but not with an answer of {path}."
        )
    return reply


def _objects(items: Any) -> list[dict[str, Any]]:
    """The items of a list, with an empty object for each that is something else."""
    return [i if isinstance(i, dict) else {} for i in items] if isinstance(items, list) else []


def _error_of(reply: Any) -> dict[str, Any]:
    """Errors come nested, flat from some engines, as FastAPI's `detail`, or as a proxy's page."""
    if isinstance(reply, dict):
        if isinstance(reply.get("error"), dict):
            return dict(reply["error"])
        if "message" in reply:
            return reply
        reply = reply.get("error") or reply.get("detail") or reply
    return {"message": str(reply).strip()[:_MESSAGE_CHARACTERS]}
