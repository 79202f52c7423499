"""`slackwater check`: the service's own reader, run here or there, without inference."""

from datetime import datetime
from typing import IO, Any

import click

from slackwater._cli import options
from slackwater._cli.output import print_json
from slackwater._cli.registry import expose_server_packages, has_server
from slackwater._http.connection import Connection
from slackwater._jobs.deadline import resolve
from slackwater._jobs.estimate import check_there
from slackwater._shared.requests.inputs import Template, request_file
from slackwater._shared.results.status import parse_forecast
from slackwater._shared.text import printable, time_left, verdict, when

EXIT_LATE = 4


@click.command()
@options.source_argument
@options.request_options
@options.deadline_option
@options.window_option
@options.class_option
@click.option("--offline", is_flag=True, help="Ask no service, even if SLACKWATER_URL is set.")
@options.client_options
def check(file: str, offline: bool, url: str | None, as_json: bool, **choices: Any) -> None:
    """Report every bad line of FILE, without running it.

    With --url or SLACKWATER_URL, also unknown models, prompts that exceed the context, token
    totals, when it would end, and whether that meets --by. For a table, findings count its rows
    from 1. The exit code is 4 if the file is sound but would be late.
    """
    if offline and not has_server():
        raise click.UsageError("slackwater-client has no offline check. Leave out --offline.")
    requests, prompt, keywords = options.sdk_arguments(file, choices)
    first = keywords.pop("first", None)
    due = resolve(keywords.pop("deadline")) if "deadline" in keywords else None
    queue_class, window = keywords.pop("queue_class", None), keywords.pop("completion_window", None)
    if offline and (due or queue_class):
        raise click.UsageError("Only the service has a forecast. Leave out --offline.")
    template = Template.of(keywords, prompt)
    with request_file(requests, template, first) as made:
        if offline or (has_server() and not (url or due or queue_class)):
            report = _check_here(made.file, template.endpoint)
        else:
            report = check_there(
                Connection(url), made.file, template.endpoint, due, queue_class, window
            )
    if as_json:
        print_json(report)
    else:
        for line in _describe(report, file, ", row " if prompt else ":", due):
            click.echo(printable(line))
    if not report["ok"]:
        raise click.exceptions.Exit(1)
    if due and report["forecast"] and report["forecast"]["outlook"] == "late":
        raise click.exceptions.Exit(EXIT_LATE)


def _check_here(stream: IO[bytes], endpoint: str | None) -> Any:
    expose_server_packages()
    from app.inputs.check.offline import check_file

    return check_file(stream, endpoint).model_dump(mode="json")


def _describe(
    report: dict[str, Any], file: str, before_number: str, deadline: datetime | None
) -> list[str]:
    """Findings are written as a compiler's, which editors can jump to."""
    lines = []
    for kind, label in [("problem", "error"), ("warning", "warning")]:
        for found in report[f"{kind}s"]:
            place = f"{file}{before_number}{found['line']}" if found["line"] else file
            lines.append(f"{place}: {label}: {found['message']}")
        if unlisted := report[f"{kind}_count"] - len(report[f"{kind}s"]):
            lines.append(f"... and {unlisted:,} more {label}s")

    if report["ok"]:
        lines.append(f"OK: {report['requests']:,} requests for {report['endpoint']}")
    else:
        lines.append(f"Would be refused. Errors: {report['problem_count']:,}")
    if report["models"]:
        counts = (f"{model} ({count:,})" for model, count in report["models"].items())
        lines.append(f"Models: {', '.join(counts)}")
    if tokens := report["tokens"]:
        about = "" if tokens["exact"] else "about "
        most = f", at most {tokens['max_output']:,} out" if tokens["max_output"] else ""
        lines.append(f"Tokens: {about}{tokens['input']:,} in{most}")
    if forecast := parse_forecast(report["forecast"]):
        expected = f", most likely until {when(forecast.expected)}" if forecast.expected else ""
        lines.append(f"Duration: {time_left(forecast)}{expected}")
    if deadline:
        lines.append(f"Deadline: {verdict(deadline, forecast)}")
    return [*lines, *report["remedies"], *report["notes"]]
