"""The whole service as the children of one process."""

import logging
import socket
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import click

from app.gateway.server import GatewayError, require_redis, run_gateway
from app.main import run_api
from app.settings import Settings
from workers.runtime import embedded
from workers.runtime.processes import worker_parts
from workers.runtime.supervisor import Part

log = logging.getLogger(__name__)


def stack_parts(
    settings: Settings,
    listener: socket.socket,
    backends: int,
    dispatchers: int | None = None,
    gateway_port: int | None = None,
) -> list[Part]:
    redis = None if settings.redis_url else embedded.find_redis()
    if redis:
        settings = replace(settings, redis_url=embedded.redis_url(settings.data_dir))
    parts = [
        Part("API", partial(run_api, settings, listener)),
        *worker_parts(settings, backends, dispatchers),
    ]
    if gateway_port:
        try:
            require_redis(settings)
        except GatewayError as error:
            raise click.ClickException(str(error)) from error
        parts.append(Part("gateway", partial(run_gateway, settings, gateway_port)))
    if not redis:
        return parts
    broker = Part("broker", partial(embedded.become_redis, redis, settings.data_dir), True)
    return [broker, *(Part(p.name, partial(_after_broker, settings, p.run)) for p in parts)]


def _after_broker(settings: Settings, run: Callable[[], None]) -> None:
    """Each part could wait by itself, but with warnings and for longer."""
    if not embedded.wait_for_redis(settings.data_dir, seconds=5):
        log.error("The broker has not started. See %s", settings.data_dir / "redis.log")
    run()
