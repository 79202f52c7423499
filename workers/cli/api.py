import logging
import os
import socket

import click

from app.access.auth import check_listen
from app.main import run_api
from app.settings import Settings
from workers.cli.options import (
    check_storage,
    job_options,
    listen_options,
    opened,
    service_options,
    start_logging,
    warn_if_unshared,
)

log = logging.getLogger(__name__)


@click.command()
@listen_options
@service_options
@job_options
def api(settings: Settings) -> None:
    """Run the job API, without workers."""
    start_logging()
    with opened(settings) as services:
        check_listen(services, settings.host)
        check_storage(services)
    warn_if_unshared(settings)
    with listen(settings.host, settings.port) as listener:
        log.info("The API is at %s", address_of(listener))
        run_api(settings, listener)


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        message = f"Cannot listen on {host}:{port}: {cause}. Choose another --host or {flag}."
        raise click.ClickException(message) from error
    # Connections inherit it. Without it a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
