"""`slackwater check`: the service's own reader, run here or there, without inference."""

from collections.abc import Iterator
from datetime import datetime
from typing import IO, Any

import click

from slackwater._cli import options
from slackwater._cli.output import show
from slackwater._cli.registry import expose_server_packages, has_server
from slackwater._http.connection import Connection
from slackwater._jobs.creation import BatchOptions
from slackwater._jobs.estimate import check_there
from slackwater._shared.requests.inputs import Template, request_file
from slackwater._shared.results.status import parse_forecast
from slackwater._shared.text import time_left, verdict, when

EXIT_LATE = 4


@click.command()
@click.argument("file")
@options.request_options
@click.option("--offline", is_flag=True, help="Ask no service, even if SLACKWATER_URL is set.")
@options.url_options
def check(file: str, offline: bool, url: str | None, **choices: Any) -> None:
    """Report every bad line of FILE, without running it.

    With --url or SLACKWATER_URL, also unknown models, prompts that exceed the context, token
    totals, when it would end, and whether that meets --by. For a table, findings count its rows
    from 1. The exit code is 4 if the file is sound but would be late.
    """
    if offline and not has_server():
        raise click.UsageError("slackwater-client has no offline check. Leave out --offline.")
    requests, prompt, keywords = options.sdk_arguments(file, choices)
    batch = BatchOptions.take(keywords)
    needs_forecast = batch.due or batch.queue_class
    if offline and needs_forecast:
        raise click.UsageError("Only the service has a forecast. Leave out --offline.")
    template = Template.of(keywords, prompt)
    with request_file(requests, template, batch.first) as made:
        if offline or (has_server() and not (url or needs_forecast)):
            report = _check_here(made.file, template.endpoint)
        else:
            report = check_there(Connection(url), made.file, template.endpoint, batch)
    show(report, *_describe(report, file, ", row " if prompt else ":", batch.due))
    if not report["ok"]:
        raise click.exceptions.Exit(1)
    if batch.due and report["forecast"] and report["forecast"]["outlook"] == "late":
        raise click.exceptions.Exit(EXIT_LATE)


def _check_here(stream: IO[bytes], endpoint: str | None) -> Any:
    expose_server_packages()
    from app.inputs.check.offline import check_file

    return check_file(stream, endpoint).model_dump(mode="json")


def _describe(report: dict[str, Any], file: str, unit: str, due: datetime | None) -> Iterator[str]:
    """Findings are written as a compiler's, which editors can jump to."""
    for kind, label in [("problem", "error"), ("warning", "warning")]:
        for found in report[f"{kind}s"]:
            place = f"{file}{unit}{found['line']}" if found["line"] else file
            yield f"{place}: {label}: {found['message']}"
        if unlisted := report[f"{kind}_count"] - len(report[f"{kind}s"]):
            yield f"... and {unlisted:,} more {label}s"

    if report["ok"]:
        yield f"OK: {report['requests']:,} requests for {report['endpoint']}"
    else:
        yield f"Would be refused. Errors: {report['problem_count']:,}"
    if counts := [f"{model} ({count:,})" for model, count in report["models"].items()]:
        yield f"Models: {', '.join(counts)}"
    if tokens := report["tokens"]:
        about = "" if tokens["exact"] else "about "
        most = f", at most {tokens['max_output']:,} out" if tokens["max_output"] else ""
        yield f"Tokens: {about}{tokens['input']:,} in{most}"
    if forecast := parse_forecast(report["forecast"]):
        expected = f", most likely until {when(forecast.expected)}" if forecast.expected else ""
        yield f"Duration: {time_left(forecast)}{expected}"
    if due:
        yield f"Deadline: {verdict(due, forecast)}"
    yield from (*report["remedies"], *report["notes"])
