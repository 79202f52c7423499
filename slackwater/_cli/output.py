"""How the client commands print batches and results."""

import json
from collections.abc import Sequence

import click

from slackwater._shared import text as _text
from slackwater._shared.results.result import Result
from slackwater._shared.results.status import Status
from slackwater._shared.text import local_time, printable

# So much of each end of a long prompt is shown.
_PROMPT_END_CHARACTERS = 400


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def print_status(status: Status, as_json: bool, overall: Status | None = None) -> None:
    if as_json:
        print_json(status.batch)
        return
    batch, usage, due = status.batch, status.batch.get("usage"), status.deadline
    rows = [
        ("id", status.id),
        ("name", status.name),
        ("status", _text.state(status)),
        ("progress", status.total and _summary(status)),
        ("waiting", not status.total and status.waiting),
        ("class", status.queue_class),
        ("endpoint", batch["endpoint"]),
        ("models", ", ".join(batch["slackwater"]["models"])),
        ("tokens", usage and f"{usage['input_tokens']:,} in, {usage['output_tokens']:,} out"),
        ("created", local_time(batch["created_at"])),
        ("deadline", due and not status.done and _text.verdict(due, status.forecast)),
        ("expires", not status.done and local_time(batch["expires_at"])),
        ("retry of", batch["slackwater"]["retry_of"]),
        ("retried by", batch["slackwater"]["retried_by"]),
        ("with retries", overall and overall.id != status.id and _summary(overall)),
        *(("warning", warning) for warning in status.warnings),
        *(("error", problem) for problem in status.errors),
    ]
    print_table([(label, value) for label, value in rows if value])


def _summary(status: Status) -> str:
    return ", ".join([_text.tally(status), *_text.remarks(status)])


def print_batches(statuses: Sequence[Status]) -> None:
    rows = [
        (
            status.id,
            status.name or "-",
            _state_and_outlook(status),
            status.queue_class,
            _text.tally(status),
            f"{status.failed:,}",
            local_time(status.batch["created_at"]),
        )
        for status in statuses
    ]
    print_table([("ID", "NAME", "STATUS", "CLASS", "DONE", "FAILED", "CREATED"), *rows])


def _state_and_outlook(status: Status) -> str:
    forecast = None if status.done else status.forecast
    in_doubt = f" ({_text.outlook(forecast)})" if forecast and forecast.reason else ""
    return _text.state(status) + in_doubt


def print_result(result: Result, err: bool = False) -> None:
    """Its id and its prompt, and under those its answer and its error."""
    lines = []
    if result.embedding is not None:
        lines.append(f"{len(result.embedding)} dimensions")
    elif result.text is not None:
        lines.append(_one_line(result.text))
    elif not result.error:
        lines.append(printable(json.dumps(result.body)))
    if result.error:
        lines.append(click.style(f"error: {printable(result.error)}", fg="red"))
    prompt = _one_line(result.prompt or "")
    if len(prompt) > 2 * _PROMPT_END_CHARACTERS:
        prompt = f"{prompt[:_PROMPT_END_CHARACTERS]} [...] {prompt[-_PROMPT_END_CHARACTERS:]}"
    head = f"{click.style(printable(result.custom_id), bold=True)}  {prompt}"
    click.echo("\n  -> ".join([head.rstrip(), *lines]), err=err)


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
