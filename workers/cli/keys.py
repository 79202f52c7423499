from typing import Any
from urllib.parse import quote

import click

from app.access.caller import DEFAULT_TENANT
from slackwater._cli.options import client_options
from slackwater._cli.output import print_json, print_table
from slackwater._http.connection import Connection
from slackwater._shared.text import local_time

_ROUTE = "/slackwater/v1/keys"


@click.group()
def keys() -> None:
    """Manage API keys. Once there is one, every request needs a key."""


@keys.command()
@click.argument("name")
@click.option("--tenant", default=DEFAULT_TENANT, show_default=True, help="Whose files it sees.")
@click.option("--operator", is_flag=True, help="It may change the contract, keys and backends.")
@click.option("--class", "classes", multiple=True, help="A job class it may use. By default all.")
@click.option("--model", "models", multiple=True, help="A model it may use. By default all.")
@click.option("--gateway-class", help="Its class at the gateway, such as interactive or agent.")
@click.option("--open-batches", type=click.IntRange(min=1), help="Quota: unfinished batches.")
@click.option("--queued-tokens", type=click.IntRange(min=1), help="Quota: their input tokens.")
@click.option("--stored-bytes", type=click.IntRange(min=1), help="Quota: the size of all files.")
@client_options
def create(
    name: str,
    tenant: str,
    operator: bool,
    classes: tuple[str, ...],
    models: tuple[str, ...],
    gateway_class: str | None,
    url: str | None,
    as_json: bool,
    **quotas: int | None,
) -> None:
    """Make a key and print its secret, this once. --class and --model may be repeated."""
    key = Connection(url).post(
        _ROUTE,
        name=name,
        tenant=tenant,
        operator=operator,
        classes=list(classes) or None,
        models=list(models) or None,
        gateway_class=gateway_class,
        quotas=quotas,
    )
    if as_json:
        print_json(key)
        return
    click.echo(key["secret"])
    click.echo(
        "Keep this secret: it is not shown again. Clients read it from SLACKWATER_API_KEY. "
        "The API and the gateway refuse requests without a key.",
        err=True,
    )


@keys.command("list")
@client_options
def list_keys(url: str | None, as_json: bool) -> None:
    """List keys, revoked ones included."""
    found = Connection(url).get(_ROUTE)
    if as_json:
        print_json(found)
        return
    header = ("NAME", "ENDS IN", "TENANT", "ROLE", "CLASSES", "GATEWAY", "MODELS", "QUOTAS", "MADE")
    print_table([header, *map(_row, found["data"])])


@keys.command()
@click.argument("key")
@client_options
def revoke(key: str, url: str | None, as_json: bool) -> None:
    """Revoke KEY, a name or an id. Its batches run on."""
    revoked = Connection(url).post(f"{_ROUTE}/{quote(key, safe='')}/revoke")
    if as_json:
        print_json(revoked)
    else:
        click.echo(f"Revoked {revoked['name']}.")


def _row(key: dict[str, Any]) -> tuple[str, ...]:
    def listed(names: list[str] | None) -> str:
        return "all" if names is None else ",".join(names) or "none"

    return (
        key["name"],
        key["hint"],
        key["tenant"],
        "revoked" if key["revoked_at"] else "operator" if key["operator"] else "user",
        listed(key["classes"]),
        key["gateway_class"] or ("most urgent" if key["operator"] else "-"),
        listed(key["models"]),
        ",".join(f"{name}={value}" for name, value in key["quotas"].items() if value) or "-",
        local_time(key["created_at"]),
    )
