"""What a batch would take, found without any inference."""

from dataclasses import dataclass
from typing import IO, Any

from slackwater._http.connection import Connection
from slackwater._jobs.creation import BatchOptions
from slackwater._jobs.deadline import as_sent
from slackwater._jobs.upload import discard, upload
from slackwater._shared.requests.inputs import Template, request_file
from slackwater._shared.results.status import Forecast, Problem, parse_forecast, parse_problems
from slackwater._shared.tables.opening import open_table
from slackwater._shared.tables.prompts import Prompt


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
    encoding: str | None = None,
    sheet: str | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    **keywords: Any,
) -> Estimate:
    """Count tokens and forecast the end, and run nothing.

    It takes the arguments of `submit_batch` or, with a `prompt`, those of `submit_table`.
    """
    options = BatchOptions.take(keywords)
    template = Template.of(keywords, prompt)
    source = requests if prompt is None else open_table(requests, encoding=encoding, sheet=sheet)
    with request_file(source, template, options.first) as made:
        report = check_there(Connection(base_url, api_key), made.file, template.endpoint, options)
    tokens = report["tokens"] or {}
    return Estimate(
        requests=report["requests"],
        input_tokens=tokens.get("input"),
        max_output_tokens=tokens.get("max_output"),
        seconds=report["estimated_seconds"],
        errors=parse_problems(report["problems"]),
        warnings=parse_problems(report["warnings"]),
        notes=tuple(report["notes"]),
        forecast=parse_forecast(report["forecast"]),
        remedies=tuple(report["remedies"]),
    )


def check_there(
    api: Connection, stream: IO[bytes], endpoint: str | None, options: BatchOptions
) -> Any:
    asked = {
        "endpoint": endpoint,
        "deadline": options.due and as_sent(options.due),
        "queue_class": options.queue_class,
        "completion_window": options.window,
    }
    file_id = upload(api, stream, "check.jsonl")
    try:
        return api.post("/slackwater/v1/check", input_file_id=file_id, **asked)
    finally:
        discard(api, file_id)
