"""What a batch would take, found without any inference."""

from dataclasses import dataclass
from typing import IO, Any

from slackwater._connection import Connection
from slackwater._inputs import Template, request_file
from slackwater._status import Problem
from slackwater._tables.opening import open_table
from slackwater._tables.prompts import Prompt
from slackwater._upload import discard, upload

_NO_BEARING = {"queue_class", "name", "completion_window", "metadata", "group_prefixes"}


@dataclass(frozen=True, slots=True)
class Estimate:
    requests: int
    input_tokens: int | None
    max_output_tokens: int | None
    """None if some request has no limit."""
    seconds: float | None
    """None until the service has seen the model at work. `notes` says what it rests on."""
    errors: tuple[Problem, ...]
    """What would fail the whole batch."""
    warnings: tuple[Problem, ...]
    """Requests that would fail alone, such as a prompt that exceeds the context."""
    notes: tuple[str, ...]


def estimate_batch(
    requests: Any,
    /,
    prompt: Prompt | None = None,
    *,
    first: int | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    **options: Any,
) -> Estimate:
    """Count tokens and predict the duration, and run nothing.

    It takes the arguments of `submit_batch` or, with a `prompt`, those of `submit_table`.
    """
    template = Template.of({k: v for k, v in options.items() if k not in _NO_BEARING}, prompt)
    source = requests if prompt is None else open_table(requests)
    with request_file(source, template, first) as made:
        report = check_there(Connection(base_url, api_key), made.file, template.endpoint)
    tokens = report["tokens"] or {}
    return Estimate(
        requests=report["requests"],
        input_tokens=tokens.get("input"),
        max_output_tokens=tokens.get("max_output"),
        seconds=report["estimated_seconds"],
        errors=_problems(report["problems"]),
        warnings=_problems(report["warnings"]),
        notes=tuple(report["notes"]),
    )


def check_there(connection: Connection, stream: IO[bytes], endpoint: str | None) -> Any:
    file_id = upload(connection, stream, "check.jsonl")
    try:
        return connection.post("/slackwater/v1/check", input_file_id=file_id, endpoint=endpoint)
    finally:
        discard(connection, file_id)


def _problems(listed: list[dict[str, Any]]) -> tuple[Problem, ...]:
    return tuple(Problem(one["code"], one["message"], one["line"]) for one in listed)
