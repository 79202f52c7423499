"""`slackwater backends`.

These open the database. Over the API, whoever could add a backend could have any file or variable
of the workers sent to it as its key.
"""

import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import click

from app.access.audit import record
from app.access.caller import LOCAL_CALLER
from app.backends.addresses import parse_address
from app.backends.tls import certificates_in
from app.fleet import controls, registry
from app.fleet.discovery import discover
from app.fleet.schemas import BackendList
from app.infra.services import Services
from app.settings import Settings
from slackwater._cli.options import json_option, runs_subcommand
from slackwater._cli.output import echo, show, wants_json
from workers.cli.options import FILE, address, opened, service_options


def _existing(settings: Settings) -> AbstractContextManager[Services]:
    if settings.database_url is None and not settings.sqlite_file.exists():
        raise click.ClickException(
            f"No service keeps its data in {settings.data_dir}. Run this beside the service, "
            "with its --data-dir or --database-url."
        )
    return opened(settings)


def _listed(services: Services) -> BackendList:
    with services.db.read() as session:
        return BackendList.read(session)


@click.group(invoke_without_command=True)
@json_option
@service_options
def backends(settings: Settings) -> None:
    """Show, add, drain or remove backends. It opens the service's database, so run it beside it."""
    if runs_subcommand():
        return
    with _existing(settings) as services:
        fleet = _listed(services)
    if not (fleet.data or wants_json()):
        echo("No backends yet. Add one with `slackwater backends add URL`.", err=True)
    show(fleet.model_dump(mode="json"), *_describe(fleet))


def _describe(fleet: BackendList) -> Iterator[str]:
    for backend in fleet.data:
        yield f"{backend.name}  {backend.url}"
        if backend.label != backend.name:
            yield f"  in results: {backend.label}"
        yield f"  models: {', '.join(backend.models) or 'not known yet'}"
        yield f"  {backend.state}: {backend.message or 'not asked yet'}"
        yield from (f"  warning: {warning}" for warning in backend.warnings)
    yield from (f"Warning: {warning}" for warning in fleet.warnings)


@backends.command()
@click.argument("address", type=address, metavar="[NAME=]URL")
@click.option(
    "--key",
    metavar="env:NAME|file:PATH",
    help="Where the workers find its API key.  [default: env:SLACKWATER_BACKEND_API_KEY]",
)
@click.option(
    "--ca",
    type=FILE,
    help="A PEM file of the authorities to trust for it. It is copied to the database.",
)
@service_options
def add(settings: Settings, address: str, key: str | None, ca: Path | None) -> None:
    """Add a backend, or change one. A running service starts to use it."""
    if key and not re.fullmatch(r"env:\w+|file:/.+", key):
        message = "give env:NAME or file:/absolute/path, and never the key itself"
        raise click.BadParameter(message, param_hint="--key")
    trusted = _read_ca(ca, parse_address(address)[1]) if ca else None
    with opened(settings) as services:
        with services.db.write() as session:
            added = registry.add(session, address, key, trusted)
            record(session, LOCAL_CALLER, "backend.add", added.name, added.url)
        discover(services.db)
    echo(f"Added {added.url}.")
    if added.held or added.draining:
        echo(f"It gets no work until `slackwater release {added.name}`.")


def _read_ca(path: Path, url: str) -> str:
    try:
        if "https://" not in url:
            raise ValueError("it needs a backend whose URL has https://")
        return certificates_in(path.read_text(errors="replace"))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--ca") from error


@backends.command()
@click.argument("name")
@click.option("--wait", is_flag=True, help="Return only when it has no batch work left.")
@service_options
def drain(settings: Settings, name: str, wait: bool) -> None:
    """Let a backend finish what it has, and give it no more, until `slackwater release NAME`."""
    with _existing(settings) as services:
        with services.db.write() as session:
            controls.drain(session, LOCAL_CALLER, name)
        while wait and any(
            backend.dispatching and name in (backend.name, backend.group)
            for backend in _listed(services).data
        ):
            time.sleep(0.25)
    echo(f"Drained {name}." if wait else f"Draining {name}.")


@backends.command()
@click.argument("name")
@service_options
def remove(settings: Settings, name: str) -> None:
    """Stop using a backend at once. Its open requests start again on the others."""
    with _existing(settings) as services, services.db.write() as session:
        controls.remove(session, LOCAL_CALLER, name)
    echo(f"Removed {name}.")
