"""How commands print. All text passes through `echo`, which makes it harmless to a terminal."""

import json
from collections.abc import Iterator, Sequence

import click

from slackwater._shared import text
from slackwater._shared.results.result import Result
from slackwater._shared.results.status import Status
from slackwater._shared.text import local_time, printable

# So much of each end of a long prompt is shown.
_PROMPT_END_CHARACTERS = 400


class Bold(str):
    pass


Rows = Sequence[Sequence[object]]
Block = str | Rows
"""A line, or a table."""


def echo(*blocks: Block, err: bool = False, colour: str | None = None) -> None:
    for block in blocks:
        if isinstance(block, str):
            click.secho(printable(block), bold=isinstance(block, Bold) or None, fg=colour, err=err)
        else:
            print_table(block)


def wants_json() -> bool:
    return bool(click.get_current_context().meta.get("json"))


def show(document: object, *blocks: Block, err: bool = False) -> None:
    """A command's outcome: `document` with --json, and otherwise `blocks`."""
    if wants_json():
        click.echo(json.dumps(document, indent=2))
    else:
        echo(*blocks, err=err)


def print_table(rows: Rows) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def show_status(status: Status, overall: Status | None = None) -> None:
    batch, usage, due = status.batch, status.batch.get("usage"), status.deadline
    rows = [
        ("id", status.id),
        ("name", status.name),
        ("status", text.state(status)),
        ("progress", status.total and _summary(status)),
        ("waiting", not status.total and status.waiting),
        ("class", status.queue_class),
        ("endpoint", batch["endpoint"]),
        ("models", ", ".join(batch["slackwater"]["models"])),
        ("tokens", usage and f"{usage['input_tokens']:,} in, {usage['output_tokens']:,} out"),
        ("created", local_time(batch["created_at"])),
        ("deadline", due and not status.done and text.verdict(due, status.forecast)),
        ("expires", not status.done and local_time(batch["expires_at"])),
        ("retry of", batch["slackwater"]["retry_of"]),
        ("retried by", batch["slackwater"]["retried_by"]),
        ("with retries", overall and overall.id != status.id and _summary(overall)),
        *(("warning", warning) for warning in status.warnings),
        *(("error", problem) for problem in status.errors),
    ]
    show(batch, [(label, value) for label, value in rows if value])


def _summary(status: Status) -> str:
    return ", ".join([text.tally(status), *text.remarks(status)])


def batch_rows(statuses: Sequence[Status]) -> Iterator[Sequence[str]]:
    yield "ID", "NAME", "STATUS", "CLASS", "DONE", "FAILED", "CREATED"
    for status in statuses:
        forecast = None if status.done else status.forecast
        in_doubt = f" ({text.outlook(forecast)})" if forecast and forecast.reason else ""
        what = status.id, status.name or "-", text.state(status) + in_doubt, status.queue_class
        yield (
            *what,
            text.tally(status),
            f"{status.failed:,}",
            local_time(status.batch["created_at"]),
        )


def print_result(result: Result, err: bool = False) -> None:
    """Its id and its prompt, and under those its answer and its error."""
    prompt = " ".join((result.prompt or "").split())
    if len(prompt) > 2 * _PROMPT_END_CHARACTERS:
        prompt = f"{prompt[:_PROMPT_END_CHARACTERS]} [...] {prompt[-_PROMPT_END_CHARACTERS:]}"
    head = f"{click.style(printable(result.custom_id), bold=True)}  {printable(prompt)}"
    click.echo(head.rstrip(), err=err)
    if result.embedding is not None:
        echo(f"  -> {len(result.embedding)} dimensions", err=err)
    elif result.text is not None:
        echo(f"  -> {' '.join(result.text.split())}", err=err)
    elif not result.error:
        echo(f"  -> {json.dumps(result.body)}", err=err)
    if result.error:
        echo(f"  -> error: {result.error}", err=err, colour="red")
