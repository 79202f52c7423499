"""`slackwater keys` and `slackwater audit`."""

from typing import Any
from urllib.parse import quote

import click

from app.access.caller import DEFAULT_TENANT
from slackwater._cli.options import pass_api
from slackwater._cli.output import echo, show, wants_json
from slackwater._http.connection import Connection
from slackwater._shared.text import local_time

_KEYS = "/slackwater/v1/keys"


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
@pass_api
def create(api: Connection, classes: tuple[str, ...], models: tuple[str, ...], **rest: Any) -> None:
    """Make a key and print its secret, this once. --class and --model may be repeated."""
    quotas = {name: rest.pop(name) for name in ("open_batches", "queued_tokens", "stored_bytes")}
    key = api.post(_KEYS, classes=classes or None, models=models or None, quotas=quotas, **rest)
    show(key, key["secret"])
    if not wants_json():
        advice = "Keep this secret: it is not shown again. Clients read it from SLACKWATER_API_KEY."
        echo(f"{advice} The API and the gateway refuse requests without a key.", err=True)


@keys.command("list")
@pass_api
def list_keys(api: Connection) -> None:
    """List keys, revoked ones included."""
    found = api.get(_KEYS)
    header = ("NAME", "ENDS IN", "TENANT", "ROLE", "CLASSES", "GATEWAY", "MODELS", "QUOTAS", "MADE")
    show(found, [header, *map(_key_row, found["data"])])


@keys.command()
@click.argument("key")
@pass_api
def revoke(api: Connection, key: str) -> None:
    """Revoke KEY, a name or an id. Its batches run on."""
    revoked = api.post(f"{_KEYS}/{quote(key, safe='')}/revoke")
    show(revoked, f"Revoked {revoked['name']}.")


def _key_row(key: dict[str, Any]) -> tuple[str, ...]:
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


@click.command()
@click.option("--tenant", help="Only what this tenant's keys did.")
@click.option("--limit", type=click.IntRange(1, 1000), default=50, show_default=True)
@click.option("--after", type=click.IntRange(min=0), metavar="ID", help="Go on below this entry.")
@pass_api
def audit(api: Connection, **query: Any) -> None:
    """Show submissions, downloads and operator actions, newest first."""
    found = api.get("/slackwater/v1/audit", **query)
    columns = ("actor", "tenant", "action", "target", "detail")
    rows = [
        (entry["id"], local_time(entry["at"]), *(entry[column] or "" for column in columns))
        for entry in found["data"]
    ]
    show(found, [("ID", "TIME", *map(str.upper, columns)), *rows])
