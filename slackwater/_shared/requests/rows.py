"""Turns what a user has (request lines, bare bodies, conversations, prompts) into request lines."""

import contextlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any, TypeAlias

from slackwater._shared.requests.fields import FIELDS, SKIP_FIELD, why_ignored, with_raised_limit
from slackwater._shared.results.schema import AnswerSchema
from slackwater._shared.tables.cells import plain

Row: TypeAlias = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]
Write: TypeAlias = Callable[[bytes], object]

CHAT = "/v1/chat/completions"
# `input` is missing on purpose: embeddings, responses and classify all take it.
ENDPOINT_BY_FIELD = {
    "messages": CHAT,
    "prompt": "/v1/completions",
    "text_1": "/v1/score",
    "query": "/v1/rerank",
}
PROMPT_FIELD_BY_ROUTE = {
    "/completions": "prompt",
    "/embeddings": "input",
    "/responses": "input",
    "/classify": "input",
}


@dataclass(frozen=True, slots=True)
class Skipped:
    """A row that keeps its place in the batch, and fails without being sent."""

    row: Row | None
    reason: str


def write_rows(rows: Iterable[Row | Skipped], write: Write, encoder: "Encoder") -> None:
    for index, row in enumerate(rows):
        write(encoder.encode(row, f"Row {index} (counting from 0)") + b"\n")
    if not encoder.count:
        raise ValueError("There are no requests to submit.")


def rewrite_file(file: IO[bytes], write: Write, encoder: "Encoder", first: int | None) -> None:
    """Each row stays on its line, so that the service's errors point into the user's file."""
    # It loads every decompressor, which few users of the SDK need and some Pythons lack.
    from slackwater._shared.reading import ANY_SIZE, InputProblem, read_values

    written = 1
    for found in islice(read_values(file, ANY_SIZE), first):
        if isinstance(found, InputProblem):
            raise ValueError(f"Line {found.line}: {found.message}")
        line, row = found
        write(b"\n" * (line - written) + encoder.encode(row, f"Line {line}"))
        written = line
    write(b"\n")


@dataclass(slots=True)
class Encoder:
    endpoint: str | None
    """If it is None, the first row decides."""
    shared: Mapping[str, Any]
    schema: AnswerSchema | None = None
    system: str | None = None
    raised_limit: int | None = None
    count: int = 0

    def encode(self, row: Row | Skipped, place: str) -> bytes:
        try:
            line = self._skipped(row) if isinstance(row, Skipped) else self._whole(row)
            if line.get("custom_id") is None:
                line["custom_id"] = str(self.count)
            self.count += 1
            return json.dumps(line, allow_nan=False, default=_plain).encode()
        except (TypeError, ValueError) as error:
            raise ValueError(f"{place}: {error}") from error

    def _skipped(self, skipped: Skipped) -> dict[str, Any]:
        try:
            line = self._whole(skipped.row or "")
        except (TypeError, ValueError):
            line = _line({}, self.endpoint or CHAT, self.shared)
        return line | {"body": line["body"] | {SKIP_FIELD: skipped.reason}}

    def _whole(self, row: Row) -> dict[str, Any]:
        row = plain(row) if hasattr(row, "ndim") else row
        endpoint = self.endpoint = self.endpoint or endpoint_of(row)
        route = next(
            (known for known in FIELDS if endpoint.endswith(known.removeprefix("/v1/"))), None
        )
        if not self.count and route and (cause := why_ignored(route, self.shared)):
            raise ValueError(cause)
        body = (line := _line(row, endpoint, self.shared))["body"]
        if self.system is not None:
            _add_system(body, endpoint, self.system)
        if self.schema:
            self.schema.add_to(body, endpoint)
            if self.schema.instructions:
                _add_instructions(body, self.schema.instructions)
        if self.raised_limit and route:
            line["body"] = with_raised_limit(route, body, self.raised_limit)
        return line


def endpoint_of(row: Row) -> str:
    if not isinstance(row, Mapping):
        return CHAT
    if isinstance(row.get("url"), str):
        return str(row["url"])
    body = body_of(row) if "body" in row else row
    for field, endpoint in ENDPOINT_BY_FIELD.items():
        if field in body:
            return endpoint
    raise ValueError(
        f"its fields {list(body)} do not tell which route it is for; "
        'give one, as in endpoint="/v1/embeddings"'
    )


def _line(row: Row, endpoint: str, shared: Mapping[str, Any]) -> dict[str, Any]:
    line: dict[str, Any]
    if isinstance(row, str):
        line = {"body": _body_for_prompt(row, endpoint)}
    elif isinstance(row, Mapping) and "body" in row:
        line = {**row, "body": body_of(row)}
    elif isinstance(row, Mapping):
        body = dict(row)
        line = {"custom_id": body.pop("custom_id", None), "body": body}
    elif isinstance(row, list | tuple) and all(isinstance(turn, Mapping) for turn in row):
        line = {"body": {"input" if endpoint.endswith("/responses") else "messages": row}}
    else:
        raise TypeError(f"expected a dict, a prompt or a list of messages, not {row!r:.80}")
    body = line["body"]
    # The row's own word wins wherever the service would read it, and a null is no word.
    extra = body.get("extra_body")
    own = {"model": line.get("model")}, body, extra if isinstance(extra, Mapping) else {}
    lacking = {k: v for k, v in shared.items() if all(part.get(k) is None for part in own)}
    return {"method": "POST", "url": endpoint, **line, "body": {**body, **lacking}}


def _add_system(body: dict[str, Any], endpoint: str, system: str) -> None:
    if endpoint.endswith("/responses"):
        body["instructions"] = "\n\n".join(filter(None, [system, body.get("instructions")]))
    elif "messages" in body:
        body["messages"] = [{"role": "system", "content": system}, *body["messages"]]
    else:
        raise ValueError(f"{endpoint} takes no system prompt; put that text in the prompt")


def _add_instructions(body: dict[str, Any], text: str) -> None:
    """They join the system prompt, since many chat templates take only one."""
    if isinstance(body.get("prompt"), str):
        body["prompt"] = f"{text}\n\n{body['prompt']}"
    elif "input" in body:
        body["instructions"] = "\n\n".join(filter(None, [body.get("instructions"), text]))
    elif messages := list(body.get("messages", ())):
        has_system = messages[0].get("role") in ("system", "developer")
        system = messages.pop(0) if has_system else {"role": "system"}
        content = system.get("content") or ""
        if isinstance(content, str):
            content = f"{content}\n\n{text}" if content else text
        else:
            content = [*content, {"type": "text", "text": text}]
        body["messages"] = [{**system, "content": content}, *messages]
    else:
        raise ValueError("the schema's descriptions need messages, or one prompt that is text")


def body_of(line: Mapping[str, Any]) -> Mapping[str, Any]:
    """A table's export holds nested JSON as text."""
    body = line["body"]
    if isinstance(body, str):
        with contextlib.suppress(ValueError):
            body = json.loads(body)
    if not isinstance(body, Mapping):
        raise TypeError(f"`body` must be a dict, not {body!r:.80}")
    return body


def _body_for_prompt(prompt: str, endpoint: str) -> dict[str, Any]:
    if endpoint.endswith("/chat/completions"):
        return {"messages": [{"role": "user", "content": prompt}]}
    for route, field in PROMPT_FIELD_BY_ROUTE.items():
        if endpoint.endswith(route):
            return {field: prompt}
    raise ValueError(f"{endpoint} needs a dict for each request, not a bare prompt")


def _plain(value: Any) -> object:
    """Rows drawn from a data frame hold NumPy's numbers and arrays."""
    if getattr(value, "ndim", 0) > 1 and hasattr(value, "tolist"):
        return list(value)
    if (simpler := plain(value)) is not value:
        return simpler
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
