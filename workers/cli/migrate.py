import click

from app.settings import Settings
from workers.cli.options import check_storage, opened, service_options


@click.command()
@service_options
def migrate(settings: Settings) -> None:
    """Bring the database up to date. `serve` does this by itself."""
    with opened(settings, upgrade=True) as services:
        check_storage(services)
    click.echo("The database is up to date.")
