"""`slackwater tenants`"""

from typing import Any
from urllib.parse import quote

import click

from slackwater._cli.options import client_options
from slackwater._cli.output import print_json, print_table
from slackwater._http.connection import Connection

_ROUTE = "/slackwater/v1/tenants/batches"


@click.group()
def tenants() -> None:
    """See and stop any tenant's batches. No prompt or result is shown, and all is audited."""


@tenants.command("list")
@click.option("--tenant", help="Only this one's.")
@click.option("--all", "ended_too", is_flag=True, help="Also those that have ended.")
@click.option("--limit", type=click.IntRange(1, 100), default=100, show_default=True)
@client_options
def list_batches(
    tenant: str | None, ended_too: bool, limit: int, url: str | None, as_json: bool
) -> None:
    """List unfinished batches, newest first."""
    page = Connection(url).get(
        _ROUTE, tenant=tenant, show="all" if ended_too else "open", limit=limit
    )
    if as_json:
        print_json(page["data"])
    else:
        _print(page["data"])
    if page["has_more"]:
        click.echo(f"These are the newest {limit}.", err=True)


def _add_action(action: str, summary: str) -> None:
    @tenants.command(action, help=summary)
    @click.argument("batch_id")
    @client_options
    def act(batch_id: str, url: str | None, as_json: bool) -> None:
        batch = Connection(url).post(f"{_ROUTE}/{quote(batch_id, safe='')}/{action}")
        if as_json:
            print_json(batch)
        else:
            _print([batch])


_add_action("pause", "Pause a batch. Its owner cannot resume it.")
_add_action("resume", "End an operator's pause.")
_add_action("cancel", "Stop a batch for good. Its owner keeps what has finished.")


def _print(batches: list[dict[str, Any]]) -> None:
    def row(batch: dict[str, Any]) -> tuple[str, ...]:
        ours, counts = batch["slackwater"], batch["request_counts"]
        state = f"paused by {' and '.join(ours['paused_by'])}" if ours["paused"] else None
        answered = f"{counts['completed']:,} of {counts['total']:,}"
        who = batch["id"], batch["tenant"], ours["name"] or "-", ours["queue_class"]
        return *who, state or batch["status"], answered

    print_table([("ID", "TENANT", "NAME", "CLASS", "STATUS", "ANSWERED"), *map(row, batches)])
