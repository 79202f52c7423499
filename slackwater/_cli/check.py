"""`slackwater check`: the service's own reader, run here or there, without inference."""

import sys
from pathlib import Path
from typing import IO, Any

import click

from slackwater._cli import options
from slackwater._cli.output import print_json
from slackwater._cli.registry import expose_server_packages
from slackwater._connection import Connection
from slackwater._source import open_file
from slackwater._text import duration, printable
from slackwater._upload import discard, upload


@click.command()
@options.file_argument
@options.endpoint_option
@click.option("--offline", is_flag=True, help="Ask no service, even if SLACKWATER_URL is set.")
@options.client_options
def check(file: Path, endpoint: str | None, offline: bool, url: str | None, as_json: bool) -> None:
    """Report every bad line of FILE, without running it.

    With --url or SLACKWATER_URL, also unknown models, prompts that exceed the context, token
    totals and the likely duration.
    """
    source = sys.stdin.buffer if str(file) == "-" else file
    with open_file(source) as stream:
        if url and not offline:
            report = _check_there(Connection(url), stream, endpoint)
        else:
            report = _check_here(stream, endpoint)
    if as_json:
        print_json(report)
    else:
        for line in _describe(report, file):
            click.echo(printable(line))
    if not report["ok"]:
        raise click.exceptions.Exit(1)


def _check_here(stream: IO[bytes], endpoint: str | None) -> Any:
    expose_server_packages()
    from app.inputs.check.offline import check_file

    return check_file(stream, endpoint).model_dump(mode="json")


def _check_there(connection: Connection, stream: IO[bytes], endpoint: str | None) -> Any:
    file_id = upload(connection, stream, "check.jsonl")
    try:
        return connection.post("/slackwater/v1/check", input_file_id=file_id, endpoint=endpoint)
    finally:
        discard(connection, file_id)


def _describe(report: dict[str, Any], file: Path) -> list[str]:
    """Findings are written as a compiler's, which editors can jump to."""
    lines = []
    for kind, label in [("problem", "error"), ("warning", "warning")]:
        for found in report[f"{kind}s"]:
            place = f"{file}:{found['line']}" if found["line"] else file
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
    if report["estimated_seconds"] is not None:
        lines.append(f"Duration: about {duration(report['estimated_seconds'])}")
    return [*lines, *report["notes"]]
