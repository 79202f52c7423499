import logging
from pathlib import Path

import click

from app.settings import Settings
from workers.cli.api import address_of, listen
from workers.cli.backends import backend_option
from workers.cli.options import job_options, listen_options, service_options, setting, start_logging
from workers.cli.startup import prepared
from workers.cli.worker import dispatchers_option
from workers.runtime.stack import stack_parts
from workers.runtime.supervisor import supervise

log = logging.getLogger(__name__)

contract_option = setting(
    "--contract",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A scheduling contract to apply at start.",
)


@click.command()
@backend_option
@listen_options
@contract_option
@setting(
    "--gateway-port",
    type=click.IntRange(1, 65535),
    help="Also run the proxy for interactive traffic, on this port.",
)
@setting("--hold", is_flag=True, help="Start with all batch work on hold, as after a restore.")
@dispatchers_option
@service_options
@job_options
def serve(
    settings: Settings,
    addresses: tuple[str, ...],
    contract: Path | None,
    gateway_port: int | None,
    hold: bool,
    dispatchers: int | None,
) -> None:
    """Run the whole service in front of a vLLM server: API, workers and broker."""
    start_logging()
    with (
        prepared(settings, addresses, contract, hold=hold) as backends,
        listen(settings.host, settings.port) as listener,
    ):
        if gateway_port:
            listen(settings.host, gateway_port, "--gateway-port").close()
        parts = stack_parts(settings, listener, backends, dispatchers, gateway_port)
        log.info(
            "Slackwater is at %s, with its data in %s", address_of(listener), settings.data_dir
        )
        supervise(parts)
    log.info("Stopped. Unfinished batches carry on at the next start")
