"""The commands that run the service: all of it, or one part."""

import logging
import os
import socket
from dataclasses import replace
from pathlib import Path

import click

from app.access.auth import check_listen
from app.backends.repository import list_backends
from app.gateway.server import GatewayError, require_redis, run_gateway
from app.main import run_api
from app.settings import Settings
from slackwater._cli.options import stacked
from workers.cli import options
from workers.cli.options import check_storage, opened, setting, start_logging
from workers.cli.startup import prepared, register_all
from workers.runtime import embedded
from workers.runtime.processes import stack_programs, worker_programs
from workers.runtime.supervisor import supervise

log = logging.getLogger(__name__)

# This is inside the 30 s that Kubernetes allows by default.
_GATEWAY_DRAIN_SECONDS = 25.0

_PORT = click.IntRange(1, 65535)
_host_options = stacked(
    setting("--host", help="Where to listen."),
    setting(
        "--advertised-host",
        metavar="HOST",
        help="Where workers reach this process, for flex requests.  "
        "[default: --host, or this machine's address]",
    ),
)
_port_option = setting("--port", type=_PORT)
_dispatchers_option = setting(
    "--dispatchers",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="How many backends can be fed at once.  [default: the backends at start, and two more]",
)


@click.command()
@options.backend_option
@_host_options
@_port_option
@options.contract_option
@setting(
    "--gateway-port", type=_PORT, help="Also run the proxy for interactive traffic, on this port."
)
@setting("--hold", is_flag=True, help="Start with all batch work on hold, as after a restore.")
@_dispatchers_option
@options.service_options
@options.job_options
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
        programs = stack_programs(settings, listener, backends, dispatchers, gateway_port)
        url = address_of(listener)
        log.info("Slackwater is at %s, with its data in %s", url, settings.data_dir)
        supervise(programs)
    log.info("Stopped. Unfinished batches carry on at the next start")


@click.command()
@_host_options
@_port_option
@options.service_options
@options.job_options
def api(settings: Settings) -> None:
    """Run the job API, without workers."""
    start_logging()
    with opened(settings) as services:
        check_listen(services, settings.host)
        check_storage(services)
    _warn_if_unshared(settings)
    with listen(settings.host, settings.port) as listener:
        log.info("The API is at %s", address_of(listener))
        run_api(settings, listener)


@click.command()
@options.backend_option
@_dispatchers_option
@options.service_options
@options.job_options
def worker(settings: Settings, addresses: tuple[str, ...], dispatchers: int | None) -> None:
    """Run the workers and the reconciler, without the API."""
    start_logging()
    with opened(settings) as services:
        register_all(services, addresses)
        with services.db.read() as session:
            backends = len(list_backends(session))
    _warn_if_unshared(settings)
    supervise(worker_programs(settings, backends, dispatchers))


@click.command()
@_host_options
@setting("--gateway-port", type=_PORT, default=8081)
@options.service_options
def gateway(settings: Settings, gateway_port: int) -> None:
    """Run only the gateway: a proxy for chat that tells the dispatcher of each arrival."""
    start_logging()
    if settings.redis_url is None and embedded.wait_for_redis(settings.data_dir, 0):
        settings = replace(settings, redis_url=embedded.redis_url(settings.data_dir))
    try:
        require_redis(settings)
        with opened(settings):
            run_gateway(settings, gateway_port, _GATEWAY_DRAIN_SECONDS)
    except GatewayError as error:
        raise click.ClickException(str(error)) from error


@click.command()
@options.service_options
def migrate(settings: Settings) -> None:
    """Bring the database up to date. `serve` does this by itself."""
    with opened(settings, upgrade=True) as services:
        check_storage(services)
    click.echo("The database is up to date.")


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


def _warn_if_unshared(settings: Settings) -> None:
    """For a part that runs by itself, and so perhaps on another machine than the rest."""
    if settings.database.startswith("postgres"):
        for flag, url in (("storage", settings.storage_url), ("redis", settings.redis_url)):
            if url is None:
                log.warning("Without --%s-url, every part must share %s", flag, settings.data_dir)
