import click

from app.backends.repository import list_backends
from app.settings import Settings
from workers.cli.backends import backend_option, register_all
from workers.cli.options import (
    job_options,
    opened,
    service_options,
    setting,
    start_logging,
    warn_if_unshared,
)
from workers.runtime.processes import worker_parts
from workers.runtime.supervisor import supervise

dispatchers_option = setting(
    "--dispatchers",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="How many backends can be fed at once.  [default: the backends at start, and two more]",
)


@click.command()
@backend_option
@dispatchers_option
@service_options
@job_options
def worker(settings: Settings, addresses: tuple[str, ...], dispatchers: int | None) -> None:
    """Run the workers and the reconciler, without the API."""
    start_logging()
    with opened(settings) as services:
        register_all(services, addresses)
        with services.db.read() as session:
            backends = len(list_backends(session))
    warn_if_unshared(settings)
    supervise(worker_parts(settings, backends, dispatchers))
