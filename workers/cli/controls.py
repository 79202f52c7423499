"""The commands by which an operator stops work and lets it go on: by backend, batch or request."""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

import click

from slackwater._cli.options import pass_api, runs_subcommand
from slackwater._cli.output import Block, echo, show
from slackwater._http.connection import Connection

Record = dict[str, Any]

_TENANTS, _SUSPECTS = "/slackwater/v1/tenants/batches", "/slackwater/v1/suspects"


@click.command()
@click.argument("backend", required=False)
@pass_api
def hold(api: Connection, backend: str | None) -> None:
    """Stop batch work at once, on BACKEND or on all, until `slackwater release`.

    Open requests are closed and nothing is lost. Chat is not affected.
    """
    fleet = api.post("/slackwater/v1/hold", backend=backend)
    show(fleet, *_holds(fleet))


@click.command()
@click.argument("backend", required=False)
@pass_api
def release(api: Connection, backend: str | None) -> None:
    """Let batch work go on, on BACKEND or on all.

    It ends one hold, or if BACKEND has none, its drain. The others stay.
    """
    fleet = api.post("/slackwater/v1/release", backend=backend)
    show(fleet, *_holds(fleet))


def _holds(fleet: Record) -> Iterator[str]:
    backends = fleet["data"]
    held = [backend["name"] for backend in backends if backend["state"] == "held"]
    if fleet["held"] and len(held) == len(backends):
        yield "Batch work is on hold everywhere. `slackwater release` lets it go on."
    else:
        yield f"On hold: {', '.join(held) or 'nothing'}."
    for backend in backends:
        if any(stop.startswith("hold:timetable") for stop in backend["stops"]):
            yield f"The contract's timetable holds {backend['name']} for now."
    if drained := [backend["name"] for backend in backends if backend["state"].startswith("drain")]:
        yield f"Drained: {', '.join(drained)}."


@click.group()
def tenants() -> None:
    """See and stop any tenant's batches. No prompt or result is shown, and all is audited."""


@tenants.command("list")
@click.option("--tenant", help="Only this one's.")
@click.option("--all", "ended_too", is_flag=True, help="Also those that have ended.")
@click.option("--limit", type=click.IntRange(1, 100), default=100, show_default=True)
@pass_api
def list_batches(api: Connection, tenant: str | None, ended_too: bool, limit: int) -> None:
    """List unfinished batches, newest first."""
    page = api.get(_TENANTS, tenant=tenant, show="all" if ended_too else "open", limit=limit)
    show(page["data"], _batch_table(*page["data"]))
    if page["has_more"]:
        echo(f"These are the newest {limit}.", err=True)


def _batch_table(*batches: Record) -> Block:
    rows = [("ID", "TENANT", "NAME", "CLASS", "STATUS", "ANSWERED")]
    for batch in batches:
        ours, counts = batch["slackwater"], batch["request_counts"]
        state = f"paused by {' and '.join(ours['paused_by'])}" if ours["paused"] else None
        answered = f"{counts['completed']:,} of {counts['total']:,}"
        who = batch["id"], batch["tenant"], ours["name"] or "-", ours["queue_class"]
        rows.append((*who, state or batch["status"], answered))
    return rows


@click.group(invoke_without_command=True)
@pass_api
def suspects(api: Connection) -> None:
    """Show the requests that were open when an engine crashed, and the batches held for it."""
    if runs_subcommand():
        return
    found = api.get(_SUSPECTS)
    blocks = [block for batch in found["data"] for block in _suspicion(batch)]
    show(found, *blocks or ["No request is under suspicion."], err=not blocks)


def _suspicion(batch: Record) -> Iterator[Block]:
    state = "HELD" if batch["held"] else "running"
    where = ", ".join(batch["backends"]) or "a backend that was removed"
    summary = f"{state}, with {batch['suspects']:,} under suspicion at {where}"
    yield f"{batch['batch_id']} ({batch['tenant']}): {summary}"
    if batch["accused"]:
        columns = ("index", "custom_id", "backend", "crashes")
        rows = [("", *(request[column] for column in columns)) for request in batch["accused"]]
        yield [("", *map(str.upper, columns)), *rows]
        yield f"  Decide with `slackwater suspects fail|release {batch['batch_id']}`."


def _action(
    route: str, name: str, summary: str, outcome: Callable[[Record], Block]
) -> click.Command:
    @click.command(name, help=summary)
    @click.argument("batch_id")
    @pass_api
    def act(api: Connection, batch_id: str) -> None:
        batch = api.post(f"{route}/{quote(batch_id, safe='')}/{name}")
        show(batch, outcome(batch))

    return act


for _name, _summary in [
    ("pause", "Pause a batch. Its owner cannot resume it."),
    ("resume", "End an operator's pause."),
    ("cancel", "Stop a batch for good. Its owner keeps what has finished."),
]:
    tenants.add_command(_action(_TENANTS, _name, _summary, _batch_table))

for _name, _summary, _outcome in [
    (
        "release",
        "Let a held batch go on. Another crash under a suspect holds it again.",
        "{batch_id} goes on, with its suspects.",
    ),
    (
        "fail",
        "Fail the requests that a batch is held for, and let the rest go on.",
        "{batch_id} goes on, without the requests that it was held for.",
    ),
]:
    suspects.add_command(_action(_SUSPECTS, _name, _summary, _outcome.format_map))
