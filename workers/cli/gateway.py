"""`slackwater gateway`"""

from dataclasses import replace

import click

from app.gateway.server import GatewayError, require_redis, run_gateway
from app.settings import Settings
from workers.cli.options import opened, service_options, setting, start_logging
from workers.runtime import embedded

_DRAIN_SECONDS = 25.0
"""Inside the 30 s that Kubernetes allows by default."""


@click.command()
@setting("--host", default=Settings().host, show_default=True, help="Where to listen.")
@setting("--gateway-port", type=click.IntRange(1, 65535), default=8081, show_default=True)
@service_options
def gateway(settings: Settings, gateway_port: int) -> None:
    """Run only the gateway: a proxy for chat that tells the dispatcher of each arrival."""
    start_logging()
    if settings.redis_url is None and embedded.wait_for_redis(settings.data_dir, 0):
        settings = replace(settings, redis_url=embedded.redis_url(settings.data_dir))
    try:
        require_redis(settings)
        with opened(settings):
            run_gateway(settings, gateway_port, _DRAIN_SECONDS)
    except GatewayError as error:
        raise click.ClickException(str(error)) from error
