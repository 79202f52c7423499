"""What a batch would take, found without any inference."""

from dataclasses import dataclass
from datetime import datetime
from typing import IO, Any

from slackwater._http.connection import Connection
from slackwater._jobs.deadline import Deadline, as_sent, resolve, window_for
from slackwater._jobs.upload import discard, upload
from slackwater._shared.requests.inputs import Template, request_file
from slackwater._shared.results.status import Forecast, Problem, parse_forecast
from slackwater._shared.tables.opening import open_table
from slackwater._shared.tables.prompts import Prompt

_NO_BEARING = {"name", "metadata", "group_prefixes", "until_valid"}


@dataclass(frozen=True, slots=True)
class Estimate:
    requests: int
    input_tokens: int | None
    max_output_tokens: int | None
    """None if some request has no limit."""
    seconds: float | None
    """Until `forecast.expected`. None until the service has seen the model at work."""
    errors: tuple[Problem, ...]
    """What would fail the whole batch."""
    warnings: tuple[Problem, ...]
    """Requests that would fail alone, such as a prompt that exceeds the context."""
    notes: tuple[str, ...]
    forecast: Forecast | None = None
    """If it were submitted now, behind the work that is already there."""
    remedies: tuple[str, ...] = ()
    """What would meet the deadline, if that is in doubt."""


def estimate_batch(
    requests: Any,
    /,
    prompt: Prompt | None = None,
    *,
    first: int | None = None,
    deadline: Deadline | None = None,
    queue_class: str | None = None,
    completion_window: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    **options: Any,
) -> Estimate:
    """Count tokens and forecast the end, and run nothing.

    It takes the arguments of `submit_batch` or, with a `prompt`, those of `submit_table`.
    """
    template = Template.of({k: v for k, v in options.items() if k not in _NO_BEARING}, prompt)
    due = None if deadline is None else resolve(deadline)
    source = requests if prompt is None else open_table(requests, encoding=encoding, sheet=sheet)
    connection = Connection(base_url, api_key)
    with request_file(source, template, first) as made:
        report = check_there(
            connection, made.file, template.endpoint, due, queue_class, completion_window
        )
    tokens = report["tokens"] or {}
    return Estimate(
        requests=report["requests"],
        input_tokens=tokens.get("input"),
        max_output_tokens=tokens.get("max_output"),
        seconds=report["estimated_seconds"],
        errors=_problems(report["problems"]),
        warnings=_problems(report["warnings"]),
        notes=tuple(report["notes"]),
        forecast=parse_forecast(report["forecast"]),
        remedies=tuple(report["remedies"]),
    )


def check_there(
    connection: Connection,
    stream: IO[bytes],
    endpoint: str | None,
    deadline: datetime | None,
    queue_class: str | None,
    completion_window: str | None,
) -> Any:
    asked = {
        "endpoint": endpoint,
        "deadline": deadline and as_sent(deadline),
        "queue_class": queue_class,
        "completion_window": completion_window or window_for(deadline),
    }
    file_id = upload(connection, stream, "check.jsonl")
    try:
        return connection.post("/slackwater/v1/check", input_file_id=file_id, **asked)
    finally:
        discard(connection, file_id)


def _problems(listed: list[dict[str, Any]]) -> tuple[Problem, ...]:
    return tuple(Problem(found["code"], found["message"], found["line"]) for found in listed)
