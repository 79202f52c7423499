"""How a request can end, and the line that reports it."""

from dataclasses import dataclass, field
from typing import Any

from app.infra.jsonlines import dump_line
from slackwater._shared.requests.fields import TOKEN_LIMITS

_PACKING: tuple[str, ...] = ("embed_dtype", "endianness")
_TOKEN_COLUMNS = ("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens")


@dataclass(frozen=True, slots=True)
class Answer:
    """The backend's last word: a success, or an error whose body is `{"error": {...}}`."""

    status_code: int
    body: dict[str, Any]
    request_id: str
    size: int = 0
    """About how many bytes the body came in."""
    notes: dict[str, Any] = field(default_factory=dict)
    """For its line: what a reader of the reply has to know, and the reply does not say."""
    fault: "Unanswered | None" = None
    """Why it counts as failed all the same: see `app.ledger.validity`."""

    @classmethod
    def from_line(cls, line: dict[str, Any]) -> "Answer":
        """From what `result_line` made. Its notes include its index and its backend."""
        return cls(**line["response"], notes=line["slackwater"])


@dataclass(frozen=True, slots=True)
class Unanswered:
    """There was no reply to report, as with `request_timeout` or `batch_cancelled`."""

    code: str
    message: str


Outcome = Answer | Unanswered


def result_line(
    batch_id: str, index: int, custom_id: str, outcome: Outcome, backend: str | None
) -> bytes:
    ours: dict[str, Any] = {"index": index, "backend": backend}
    response = error = None
    if isinstance(outcome, Answer):
        ours |= outcome.notes
        response = {name: getattr(outcome, name) for name in ("status_code", "request_id", "body")}
    if fault := outcome.fault if isinstance(outcome, Answer) else outcome:
        error = {"code": fault.code, "message": fault.message}
    return dump_line(
        {
            "id": f"batch_req_{batch_id[-16:]}{index:08x}",
            "custom_id": custom_id,
            "response": response,
            "error": error,
            "slackwater": ours,
        }
    )


def basis(url: str, written: dict[str, Any], sent: dict[str, Any], weights: str) -> dict[str, Any]:
    """The notes on what an answer depends on, besides the request as it was written."""
    defaults = {n: sent[n] for n in TOKEN_LIMITS.get(url, ()) if n in sent and n not in written}
    return {"weights": weights, "defaults": defaults} if defaults else {"weights": weights}


def reply_notes(request: dict[str, Any], reply: dict[str, Any]) -> dict[str, Any]:
    """How a vector is packed, and what was asked for and is not there."""
    notes = {name: request[name] for name in _PACKING if name in request}
    if isinstance(choices := reply.get("choices"), list):
        # To /v1/completions, `logprobs: 0` is a request for logprobs.
        wants_logprobs = request.get("logprobs", False) is not False
        if isinstance(asked := request.get("n"), int) and asked > len(choices):
            notes["lacks"] = f"{asked - len(choices)} of {asked} choices"
        elif wants_logprobs and not any(dig(choice, "logprobs") for choice in choices):
            notes["lacks"] = "the logprobs"
    return notes


def tally(outcome: Outcome) -> dict[str, int]:
    """What it adds to its batch's totals, by their columns."""
    if not isinstance(outcome, Answer) or outcome.status_code >= 300:
        return {"failed": 1}
    counts = dict(zip(_TOKEN_COLUMNS, token_counts(outcome.body), strict=True))
    if outcome.fault:
        return counts | {"failed": 1, "invalid": 1}
    counts |= {"truncated": is_truncated(outcome.body), "empty": _is_empty(outcome.body)}
    return counts | {"completed": 1, "reused": "reused_from" in outcome.notes}


def is_truncated(body: dict[str, Any]) -> bool:
    choices = body.get("choices")
    if isinstance(choices, list):
        return any(dig(choice, "finish_reason") == "length" for choice in choices)
    return bool(dig(body, "incomplete_details", "reason") == "max_output_tokens")


def _is_empty(body: dict[str, Any]) -> bool:
    """It was to generate, and has neither text nor a tool call. Reasoning alone is no answer."""
    if isinstance(choices := body.get("choices"), list):
        return not any(map(_says_anything, choices))
    output = body.get("output")
    return isinstance(output, list) and all(dig(item, "type") == "reasoning" for item in output)


def _says_anything(choice: Any) -> bool:
    fields = ("content", "tool_calls", "function_call", "refusal", "audio")
    return bool(dig(choice, "text")) or any(dig(choice, "message", name) for name in fields)


def token_counts(body: dict[str, Any]) -> tuple[int, int, int, int]:
    """Input, output, cached and reasoning tokens. The Responses API has its own names."""
    usage = body.get("usage")
    read, written = (
        ("input_tokens", "output_tokens")
        if dig(usage, "input_tokens") is not None
        else ("prompt_tokens", "completion_tokens")
    )
    return (
        _count(dig(usage, read)),
        _count(dig(usage, written)),
        _count(dig(usage, f"{read}_details", "cached_tokens")),
        _count(dig(usage, f"{written}_details", "reasoning_tokens")),
    )


def describe_failure(outcome: Outcome) -> tuple[str, str]:
    """A code and a message."""
    if isinstance(outcome, Unanswered):
        return outcome.code, outcome.message
    if outcome.fault:
        return describe_failure(outcome.fault)
    message = dig(outcome.body, "error", "message") or "The backend gave no reason."
    return f"http_{outcome.status_code}", str(message)


def dig(value: Any, *keys: str) -> Any:
    """A nested field of a reply, which may have any shape."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _count(value: Any) -> int:
    return value if isinstance(value, int) and 0 <= value < 2**32 else 0
