"""`slackwater contract`. `bench.commands.validate` adds `validate`, which needs its engines."""

import getpass
import logging
from pathlib import Path
from typing import Any

import click

from app.access.caller import Caller
from app.contract import versions
from app.contract.document import Contract
from app.contract.explanation import explain
from app.contract.live import contract_of, live_version
from app.contract.models import ContractVersion
from app.contract.parsing import InvalidContract, differences, parse_contract
from app.contract.schemas import ApplyRequest, History, VersionDetail
from app.http.errors import ApiError
from app.infra.services import Services
from slackwater._cli.options import pass_api
from slackwater._cli.output import show, wants_json
from slackwater._http.connection import Connection
from slackwater._shared.text import printable_lines
from workers.cli.contract_output import describe_history, describe_sections, describe_version
from workers.cli.options import FILE

log = logging.getLogger(__name__)

ROUTE = "/slackwater/v1/contract"
_VERSION = click.IntRange(min=0)
_STARTER = Caller(name="serve --contract", operator=True)

reason_option = click.option("-m", "--reason", default="", help="Kept with the version.")


@click.group()
def contract() -> None:
    """Show or change the scheduling contract."""


@contract.command("show")
@click.argument("file", type=FILE, required=False)
@click.option("--version", type=_VERSION, help="An earlier version.")
@click.option("--yaml", "as_yaml", is_flag=True, help="Print the document itself.")
@pass_api
def show_contract(api: Connection, file: Path | None, version: int | None, as_yaml: bool) -> None:
    """Say in plain words what the live contract does, or what FILE would do."""
    if file is not None:
        if version is not None or as_yaml:
            raise click.UsageError("FILE goes with neither --version nor --yaml.")
        sections = explain(read_contract(file)[1], keys=None)
        return show(sections, *describe_sections(sections))
    detail = fetch_version(api, version)
    if as_yaml and not wants_json():
        return click.echo(detail.text, nl=False)
    return show(detail.model_dump(), *describe_version(detail))


@contract.command()
@click.argument("file", type=FILE)
@reason_option
@click.option("--force", is_flag=True, help="Although its report is missing, stale or failed.")
@click.option("--base-version", type=_VERSION, help="Only if this version is still the live one.")
@pass_api
def apply(api: Connection, file: Path, **fields: Any) -> None:
    """Make FILE the live contract, within two seconds. An unchanged file changes nothing."""
    _change(api, "apply", text=read_contract(file)[0], **fields)


@contract.command()
@click.option("--to", type=_VERSION, help="By default evidence.rollback_to, or the one before.")
@reason_option
@pass_api
def rollback(api: Connection, **fields: Any) -> None:
    """Bring back an earlier version. The undone one stays in the history with its evidence."""
    _change(api, "rollback", **fields)


@contract.command()
@click.argument("old")
@click.argument("new", required=False)
@pass_api
def diff(api: Connection, old: str, new: str | None) -> None:
    """Show what changes from OLD to NEW, each a file or a version's number.

    With one argument, show what changes from the live version to it.
    """
    if new is None and not old.isdecimal():
        # The service also checks that it could apply the file.
        changes = api.post(f"{ROUTE}/diff", text=read_contract(Path(old))[0])["changes"]
    else:
        sides = (None, old) if new is None else (old, new)
        changes = differences(*(_resolve(api, side) for side in sides))
    show({"changes": changes}, *changes or ["No difference."])


@contract.command()
@click.option("--limit", type=click.IntRange(1, 100), default=20, show_default=True)
@pass_api
def history(api: Connection, limit: int) -> None:
    """List versions, newest first, with their evidence and what was measured under them."""
    found = api.get(f"{ROUTE}/history", limit=limit)
    show(found, *describe_history(History.model_validate(found).data))


def apply_at_start(services: Services, path: Path) -> None:
    """For `serve --contract`. A restart with the same file does not undo a later rollback."""
    text, wanted = read_contract(path)
    with services.db.read() as session:
        live = live_version(session)
        last = versions.latest_by(session, _STARTER.name)
        undone = None if live.restores is None else session.get(ContractVersion, live.version - 1)
    for old in filter(None, (last, undone)):
        if contract_of(old) == wanted != contract_of(live):
            log.warning(
                "%s is version %d, which has been replaced. Version %d stays live.",
                *(path, old.version, live.version),
            )
            return
    request = ApplyRequest(text=text, base_version=live.version, reason="Given at start.")
    try:
        versions.apply(services.db, _STARTER, request)
    except ApiError as error:
        hint = " To do either, start without --contract." if error.status == 409 else ""
        raise click.ClickException(f"{path}: {error.message}{hint}") from error


def read_contract(path: Path) -> tuple[str, Contract]:
    try:
        text = path.read_bytes().decode("utf-8-sig")
        return text, parse_contract(text)
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"Cannot read {path} as UTF-8 text: {error}") from error
    except InvalidContract as error:
        raise click.ClickException(f"{path}: {printable_lines(error)}") from error


def fetch_version(api: Connection, version: int | None = None) -> VersionDetail:
    return VersionDetail.model_validate(api.get(ROUTE, version=version))


def _resolve(api: Connection, side: str | None) -> Contract:
    if side is not None and not side.isdecimal():
        return read_contract(Path(side))[1]
    version = None if side is None else int(side)
    return Contract.model_validate(fetch_version(api, version).document)


def _change(api: Connection, action: str, base_version: int | None = None, **fields: Any) -> None:
    base = fetch_version(api).version if base_version is None else base_version
    applied = api.post(f"{ROUTE}/{action}", base_version=base, author=_user(), **fields)
    if applied["changes"]:
        show(applied, *applied["changes"], f"Version {applied['version']} is live.")
    else:
        show(applied, f"Nothing to change: version {applied['version']} says the same.")


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # A container's user may have no name.
        return ""
