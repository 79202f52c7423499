import click

from slackwater._cli.options import client_options
from slackwater._cli.output import print_json, print_table
from slackwater._http.connection import Connection
from slackwater._shared.text import local_time


@click.command()
@click.option("--tenant", help="Only what this tenant's keys did.")
@click.option("--limit", type=click.IntRange(1, 1000), default=50, show_default=True)
@click.option("--after", type=click.IntRange(min=0), metavar="ID", help="Go on below this entry.")
@client_options
def audit(
    tenant: str | None, limit: int, after: int | None, url: str | None, as_json: bool
) -> None:
    """Show submissions, downloads and operator actions, newest first."""
    found = Connection(url).get("/slackwater/v1/audit", tenant=tenant, limit=limit, after=after)
    if as_json:
        print_json(found)
        return
    columns = ("actor", "tenant", "action", "target", "detail")
    rows = [
        (entry["id"], local_time(entry["at"]), *(entry[column] or "" for column in columns))
        for entry in found["data"]
    ]
    print_table([("ID", "TIME", *map(str.upper, columns)), *rows])
