"""A body without what a copied online call, or an export from a table, left in it."""

from typing import Any

from slackwater._shared.reading.problems import Refusal, quoted

# The service reads these itself, so it must see the integer that vLLM would make of 8.0 or "8".
_INTEGER_FIELDS = frozenset(
    {"max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "n", "priority"}
)
_MAX_DIGITS = 15


def normalised(body: dict[str, Any]) -> dict[str, Any]:
    if isinstance(extra := body.get("extra_body"), dict):
        # The OpenAI SDK merges this argument into the body; vLLM would ignore it silently.
        del body["extra_body"]
        for key, value in extra.items():
            if value is not None and body.get(key) not in (None, value):
                message = f"{quoted(key)} has one value in the body and another in extra_body."
                raise Refusal("invalid_request", message, "body.extra_body")
        body |= _without_nulls(extra)
    body.pop("stream", None)
    body.pop("stream_options", None)
    for name in _INTEGER_FIELDS.intersection(body):
        body[name] = _as_integer(body[name])
    if isinstance(messages := body.get("messages"), list):
        body["messages"] = [_message_without_nulls(message) for message in messages]
    return _without_nulls(body)


def _message_without_nulls(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    if isinstance(parts := message.get("content"), list):
        message["content"] = [_without_nulls(p) if isinstance(p, dict) else p for p in parts]
    # A null content is how an assistant's tool call is written.
    return _without_nulls(message, keep="content")


def _without_nulls(fields: dict[str, Any], keep: str | None = None) -> dict[str, Any]:
    if None not in fields.values():
        return fields
    return {key: value for key, value in fields.items() if value is not None or key == keep}


def _as_integer(value: Any) -> Any:
    if isinstance(value, float | str):
        digits = str(value).removesuffix(".0")
        if len(digits) <= _MAX_DIGITS and digits.isascii() and digits.removeprefix("-").isdigit():
            return int(digits)
    return value
