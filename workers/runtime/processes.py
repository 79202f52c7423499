"""The processes that `slackwater worker` runs, and those that `serve` and `run` add to them."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import click

from app.batches.leases import TENANT_SLOTS
from app.gateway.server import GatewayError, require_redis, run_gateway
from app.infra.broker import DISPATCH_QUEUE, SHORT_QUEUE
from app.infra.services import Services
from app.main import run_api
from app.settings import Settings
from workers.dispatch.clock import Clock
from workers.dispatch.idle import monitor_idle_backends
from workers.runtime import embedded
from workers.runtime.celery_app import run_worker
from workers.runtime.periodic import new_worker_id, periodic_tasks
from workers.runtime.store_watch import StoreWatch
from workers.runtime.supervisor import Program, stop_requested
from workers.tasks.reconcile import Reconciler

log = logging.getLogger(__name__)

# One is always left for other tenants' files, for results and for webhooks.
_SHORT_SLOTS = TENANT_SLOTS + 1
# For backends that are added while the service runs.
_SPARE_DISPATCHERS = 2


def worker_programs(settings: Settings, backends: int, dispatchers: int | None) -> list[Program]:
    slots, store = dispatchers or backends + _SPARE_DISPATCHERS, StoreWatch(new_worker_id())
    work = partial(run_worker, settings, store)
    return [
        Program("reconciler", partial(_reconcile, settings, store, slots)),
        Program("worker for short tasks", partial(work, SHORT_QUEUE, _SHORT_SLOTS)),
        Program("worker for dispatchers", partial(work, DISPATCH_QUEUE, slots)),
    ]


def stack_programs(
    settings: Settings,
    listener: socket.socket,
    backends: int,
    dispatchers: int | None = None,
    gateway_port: int | None = None,
) -> list[Program]:
    redis = None if settings.redis_url else embedded.find_redis()
    if redis:
        settings = replace(settings, redis_url=embedded.redis_url(settings.data_dir))
    programs = [
        Program("API", partial(run_api, settings, listener)),
        *worker_programs(settings, backends, dispatchers),
    ]
    if gateway_port:
        try:
            require_redis(settings)
        except GatewayError as error:
            raise click.ClickException(str(error)) from error
        programs.append(Program("gateway", partial(run_gateway, settings, gateway_port)))
    if not redis:
        return programs
    broker = partial(embedded.become_redis, redis, settings.data_dir)
    return [
        Program("broker", broker, stops_last=True),
        *(replace(each, run=partial(_after_broker, settings, each.run)) for each in programs),
    ]


def _after_broker(settings: Settings, run: Callable[[], None]) -> None:
    """Each program could wait by itself, but with warnings and for longer."""
    if not embedded.wait_for_redis(settings.data_dir, seconds=5):
        log.error("The broker has not started. See %s", settings.data_dir / "redis.log")
    run()


def _reconcile(settings: Settings, store: StoreWatch, slots: int) -> None:
    stopping = stop_requested()
    with closing(Services.open(settings)) as services, periodic_tasks(services, store, slots):
        watcher = threading.Thread(
            target=monitor_idle_backends, args=(services, stopping, Clock()), daemon=True
        )
        watcher.start()
        # If the watcher dies this process ends too, and the supervisor starts both again.
        Reconciler(services).run(lambda: stopping() or not watcher.is_alive())
        watcher.join(timeout=1)
