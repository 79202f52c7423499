"""`slackwater backends`, and the `--backend` flag of other commands.

These open the database. Over the API, whoever could add a backend could have any file or variable
of the workers sent to it as its key.
"""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from app.access.audit import record
from app.access.caller import LOCAL_CALLER
from app.backends.addresses import parse_address
from app.backends.tls import certificates_in
from app.fleet import controls, registry
from app.fleet.discovery import discover
from app.fleet.schemas import BackendList
from app.http.errors import ApiError
from app.infra.services import Services
from app.settings import Settings
from slackwater._shared.text import printable
from workers.cli.options import Listed, opened, service_options, setting


def _address(text: str) -> str:
    parse_address(text)
    return text


_ADDRESS = Listed("[NAME=]URL", _address)

backend_option = setting(
    "--backend",
    "addresses",
    type=_ADDRESS,
    multiple=True,
    help="vLLM or another engine, or dns+http://NAME:PORT for all behind a name. It is remembered. "
    "Its key is read from SLACKWATER_BACKEND_API_KEY. Repeatable.",
)


def register_all(services: Services, addresses: Sequence[str]) -> None:
    for address in addresses:
        try:
            registry.register(services.db, address)
        except ValueError as error:
            raise click.ClickException(str(error)) from error
    discover(services.db)


@contextmanager
def _existing(settings: Settings) -> Iterator[Services]:
    if settings.database_url is None and not settings.sqlite_file.exists():
        raise click.ClickException(
            f"No service keeps its data in {settings.data_dir}. Run this beside the service, "
            "with its --data-dir or --database-url."
        )
    with opened(settings) as services:
        try:
            yield services
        except ApiError as error:
            raise click.ClickException(error.message) from error


def _listed(services: Services) -> BackendList:
    with services.db.read() as session:
        return BackendList.read(session)


@click.group(invoke_without_command=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@service_options
def backends(settings: Settings, as_json: bool) -> None:
    """Show, add, drain or remove backends. It opens the service's database, so run it beside it."""
    context = click.get_current_context()
    if context.invoked_subcommand:
        flags = (name for name in ("data_dir", "database_url") if _was_typed(context, name))
        if misplaced := next(flags, None):
            flag = misplaced.replace("_", "-")
            raise click.UsageError(f"Put --{flag} after `{context.invoked_subcommand}`.")
        return
    with _existing(settings) as services:
        fleet = _listed(services)
    if as_json:
        click.echo(fleet.model_dump_json(indent=2))
        return
    if not fleet.data:
        click.echo("No backends yet. Add one with `slackwater backends add URL`.", err=True)
    lines = []
    for backend in fleet.data:
        lines += [
            f"{backend.name}  {backend.url}",
            *([f"  in results: {backend.label}"] if backend.label != backend.name else []),
            f"  models: {', '.join(backend.models) or 'not known yet'}",
            f"  {backend.state}: {backend.message or 'not asked yet'}",
            *(f"  warning: {warning}" for warning in backend.warnings),
        ]
    for line in (*lines, *(f"Warning: {warning}" for warning in fleet.warnings)):
        click.echo(printable(line))


def _was_typed(context: click.Context, name: str) -> bool:
    return context.get_parameter_source(name) == click.ParameterSource.COMMANDLINE


@backends.command()
@click.argument("address", type=_ADDRESS, metavar="[NAME=]URL")
@click.option(
    "--key",
    metavar="env:NAME|file:PATH",
    help="Where the workers find its API key.  [default: env:SLACKWATER_BACKEND_API_KEY]",
)
@click.option(
    "--ca",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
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
            try:
                added = registry.add(session, address, key, trusted)
            except ValueError as error:
                raise click.ClickException(str(error)) from error
            record(session, LOCAL_CALLER, "backend.add", added.name, added.url)
        discover(services.db)
    click.echo(f"Added {added.url}.")
    if added.held or added.draining:
        click.echo(f"It gets no work until `slackwater release {added.name}`.")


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
            one.dispatching for one in _listed(services).data if name in (one.name, one.group)
        ):
            time.sleep(0.25)
    click.echo(f"Drained {name}." if wait else f"Draining {name}.")


@backends.command()
@click.argument("name")
@service_options
def remove(settings: Settings, name: str) -> None:
    """Stop using a backend at once. Its open requests start again on the others."""
    with _existing(settings) as services, services.db.write() as session:
        controls.remove(session, LOCAL_CALLER, name)
    click.echo(f"Removed {name}.")
