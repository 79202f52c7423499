"""What a JSON value must hold to be a request, and the one form that it is given."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from app.inputs.reading.bodies import normalised
from app.inputs.reading.endpoints import ENDPOINTS, IMPLIED_BY, PROMPT_FIELDS, canonical_endpoint
from slackwater._shared.reading.problems import InputProblem, Refusal, quoted
from slackwater._shared.reading.values import kind_of, parse
from slackwater._shared.requests.fields import SKIP_FIELD

_SHAPE = '{"custom_id": ..., "url": ..., "body": {...}}'
_MODELS_LISTED = 20
_LONGEST_MODEL_NAME = 1024
_LONGEST_CUSTOM_ID = 65_536
_LARGEST_EXACT_FLOAT = 2**53
# These spell their prompts in too many ways for a whole file to be refused over it.
_LENIENT_ROUTES = ("/v1/score", "/v1/rerank", "/v1/classify")


@dataclass(slots=True)
class RequestLine:
    line: int
    custom_id: str
    endpoint: str
    """One of ENDPOINTS, and the same for the whole file."""
    model: str | None
    """As a backend knows it. None only if the line has none and the served models are unknown."""
    body: dict[str, Any]
    body_json: bytes
    """`body` as compact UTF-8 on one line."""
    asked_model: str = ""
    """As the line wrote it, if it did."""


@dataclass
class ServedModels:
    names: Collection[str]
    aliases: Mapping[str, str] = field(default_factory=dict)
    """From a name in a file to a served one. A served name always means itself."""
    allowed: Collection[str] | None = None
    """Those that the caller's key may use, and the only ones that a message lists. None is all."""
    roots: Mapping[str, str] = field(default_factory=dict)
    """Equal for those names that are known to mean one model."""
    doubts: Sequence[str] = ()
    """For each backend whose models are unknown, a sentence that says why."""

    def resolve(self, name: str | None) -> str:
        """The name that a backend knows it by. Raises a `Refusal` if there is none."""
        if name is None:
            usable = self._usable()
            if len({self.roots.get(served, served) for served in usable}) == 1:
                return usable[0]
            message = f"The request names no model, and there is no single one. {self._listing()}"
            raise Refusal("invalid_request", message, "body.model")
        target = name if name in self.names else self.aliases.get(name, name)
        if target in self.names and (self.allowed is None or target in self.allowed):
            return target
        subject = quoted(name) if target == name else f"{quoted(name)} (alias of {quoted(target)})"
        if target in self.names:
            message = f"This key may not use the model {subject}. {self._listing()}"
            raise Refusal("model_not_allowed", message, "body.model")
        message = f"No backend serves the model {subject}. {self._listing()}"
        raise Refusal("model_not_found", " ".join([message, *self.doubts[:3]]), "body.model")

    def _usable(self) -> list[str]:
        return sorted(name for name in self.names if self.allowed is None or name in self.allowed)

    def _listing(self) -> str:
        names = self._usable()
        more = f" and {len(names) - _MODELS_LISTED} more" if len(names) > _MODELS_LISTED else ""
        return f"Served: {', '.join(names[:_MODELS_LISTED]) or 'none'}{more}."


@dataclass
class Envelopes:
    """Opens the rows of one file. Without an endpoint, the first row that shows one sets it."""

    endpoint: str | None
    models: ServedModels | None
    max_depth: int

    def open(self, line: int, custom_id: str, row: dict[str, Any]) -> RequestLine:
        body = self._body_of(row)
        method = row.get("method")
        if method not in ("POST", None, "") and str(method).strip().upper() != "POST":
            message = f"The method must be POST, not {quoted(str(method))}."
            raise Refusal("invalid_request", message, "method")
        endpoint = self._endpoint_of(row.get("url"), body)
        needed = PROMPT_FIELDS[endpoint]
        if endpoint not in _LENIENT_ROUTES and body.keys().isdisjoint((*needed, SKIP_FIELD)):
            found = f" It has {', '.join(map(quoted, list(body)[:8]))}." if body else ""
            message = f'The body has no "{needed[0]}", which {endpoint} needs.{found}'
            raise Refusal("invalid_request", message, f"body.{needed[0]}")
        model = body.get("model", row.get("model"))
        if model is not None and not isinstance(model, str):
            message = f"The model must be a string, not {kind_of(model)}."
            raise Refusal("invalid_request", message, "body.model")
        if model and not (len(model) <= _LONGEST_MODEL_NAME and model.isprintable()):
            message = f"{quoted(model)} is not the name of a model."
            raise Refusal("model_not_found", message, "body.model")
        asked = model or ""
        model = self.models.resolve(model or None) if self.models else model or None
        if model is not None:
            body["model"] = model
        return RequestLine(line, custom_id, endpoint, model, body, _encoded(body), asked)

    def _body_of(self, row: dict[str, Any]) -> dict[str, Any]:
        body = row.get("body")
        if body is None:
            raise _missing("body", row)
        if isinstance(body, str):  # a table's export holds nested JSON as text
            inner = parse(body.strip().encode(errors="surrogatepass"), 1, self.max_depth - 1)
            body = body if isinstance(inner, InputProblem) else inner
        if not isinstance(body, dict):
            message = f"The body must be a JSON object, not {kind_of(body)}."
            raise Refusal("invalid_request", message, "body")
        return normalised(body)

    def _endpoint_of(self, url: Any, body: dict[str, Any]) -> str:
        if url is None or url == "":
            implied = (route for name, route in IMPLIED_BY.items() if name in body)
            endpoint = self.endpoint or next(implied, None)
            if endpoint is None:
                message = "The request has no url, and its body does not show which is meant."
                raise Refusal("invalid_request", message, "url")
        else:
            endpoint = canonical_endpoint(url) if isinstance(url, str) else None
        self.endpoint = self.endpoint or endpoint
        if endpoint is None or endpoint != self.endpoint:
            expected = self.endpoint or f"one of {', '.join(ENDPOINTS)}"
            message = f"The url is {quoted(str(url))}, but the batch's endpoint is {expected}."
            raise Refusal("url_mismatch", message, "url")
        return endpoint


def custom_id_of(row: Any) -> str:
    if not isinstance(row, dict):
        message = f"Found {kind_of(row)} where a request should be: {_SHAPE}."
        raise Refusal("invalid_request", message)
    value = row.get("custom_id")
    if value is None:
        raise _missing("custom_id", row)
    if isinstance(value, str) and value:
        if len(value) > _LONGEST_CUSTOM_ID:
            message = f"The custom_id is longer than {_LONGEST_CUSTOM_ID:,} characters."
            raise Refusal("invalid_request", message, "custom_id")
        _require_whole_characters(value, "custom_id")
        return value
    if type(value) is int:
        return str(value)
    if type(value) is float and abs(value) < _LARGEST_EXACT_FLOAT:
        # A dataframe turns a column of integers into 1.0, 2.0 at the first gap.
        return str(int(value) if value.is_integer() else value)
    found = "empty" if value == "" else "a rounded number" if type(value) is float else None
    message = f"The custom_id is {found or kind_of(value)}. Give each request its own string."
    raise Refusal("invalid_request", message, "custom_id")


def _missing(name: str, row: dict[str, Any]) -> Refusal:
    present = [key for key, value in row.items() if value is not None]
    found = f" It has {', '.join(map(quoted, present[:8]))}." if present else ""
    message = f'The request has no "{name}".{found} A request is {_SHAPE}.'
    return Refusal("invalid_request", message, name)


def _encoded(body: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(body)
    except orjson.JSONEncodeError:  # an integer beyond 64 bits, or half a character
        text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
        _require_whole_characters(text, "body")
        return text.encode()


def _require_whole_characters(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = (
            f"The {name} holds \\u{ord(text[error.start]):04x}, which is half of a character. "
            "The text was probably cut in the middle of an emoji."
        )
        raise Refusal("invalid_encoding", message, name) from error
