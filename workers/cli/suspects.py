"""`slackwater suspects`"""

from typing import Any
from urllib.parse import quote

import click

from slackwater._cli.options import client_options
from slackwater._cli.output import print_json, print_table
from slackwater._http.connection import Connection
from slackwater._shared.text import printable

_ROUTE = "/slackwater/v1/suspects"


@click.group(invoke_without_command=True)
@client_options
def suspects(url: str | None, as_json: bool) -> None:
    """Show the requests that were open when an engine crashed, and the batches held for it."""
    context = click.get_current_context()
    if subcommand := context.invoked_subcommand:
        if as_json or context.get_parameter_source("url") == click.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"Put --url and --json after `{subcommand}`.")
        return
    found = Connection(url).get(_ROUTE)
    if as_json:
        print_json(found)
    elif not found["data"]:
        click.echo("No request is under suspicion.", err=True)
    else:
        for batch in found["data"]:
            _print(batch)


@suspects.command()
@click.argument("batch_id")
@client_options
def release(batch_id: str, url: str | None, as_json: bool) -> None:
    """Let a held batch go on. Another crash under a suspect holds it again."""
    _decide(batch_id, "release", url, as_json, "goes on, with its suspects")


@suspects.command()
@click.argument("batch_id")
@client_options
def fail(batch_id: str, url: str | None, as_json: bool) -> None:
    """Fail the requests that a batch is held for, and let the rest go on."""
    _decide(batch_id, "fail", url, as_json, "goes on, without the requests that it was held for")


def _decide(batch_id: str, action: str, url: str | None, as_json: bool, result: str) -> None:
    batch = Connection(url).post(f"{_ROUTE}/{quote(batch_id, safe='')}/{action}")
    if as_json:
        print_json(batch)
    else:
        click.echo(f"{batch['batch_id']} {result}.")


def _print(batch: dict[str, Any]) -> None:
    state = "HELD" if batch["held"] else "running"
    where = ", ".join(batch["backends"]) or "a backend that was removed"
    summary = f"{state}, with {batch['suspects']:,} under suspicion at {where}"
    click.echo(printable(f"{batch['batch_id']} ({batch['tenant']}): {summary}"))
    if batch["accused"]:
        columns = ("index", "custom_id", "backend", "crashes")
        rows = [("", *(one[column] for column in columns)) for one in batch["accused"]]
        print_table([("", *map(str.upper, columns)), *rows])
        click.echo(f"  Decide with `slackwater suspects fail|release {batch['batch_id']}`.")
