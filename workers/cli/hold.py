"""`slackwater hold` and `slackwater release`."""

import click

from slackwater._cli.options import client_options
from slackwater._cli.output import print_json
from slackwater._http.connection import Connection
from slackwater._shared.text import printable


@click.command()
@click.argument("backend", required=False)
@client_options
def hold(backend: str | None, url: str | None, as_json: bool) -> None:
    """Stop batch work at once, on BACKEND or on all, until `slackwater release`.

    Open requests are closed and nothing is lost. Chat is not affected.
    """
    _switch("hold", backend, url, as_json)


@click.command()
@click.argument("backend", required=False)
@client_options
def release(backend: str | None, url: str | None, as_json: bool) -> None:
    """Let batch work go on, on BACKEND or on all.

    It ends one hold, or if BACKEND has none, its drain. The others stay.
    """
    _switch("release", backend, url, as_json)


def _switch(action: str, backend: str | None, url: str | None, as_json: bool) -> None:
    fleet = Connection(url).post(f"/slackwater/v1/{action}", backend=backend)
    if as_json:
        print_json(fleet)
        return
    held = [one["name"] for one in fleet["data"] if one["state"] == "held"]
    if fleet["held"] and len(held) == len(fleet["data"]):
        click.echo("Batch work is on hold everywhere. `slackwater release` lets it go on.")
    else:
        click.echo(printable(f"On hold: {', '.join(held) or 'nothing'}."))
    for backend in fleet["data"]:
        if any(stop.startswith("hold:timetable") for stop in backend["stops"]):
            click.echo(printable(f"The contract's timetable holds {backend['name']} for now."))
    if drained := [one["name"] for one in fleet["data"] if one["state"].startswith("drain")]:
        click.echo(printable(f"Drained: {', '.join(drained)}."))
