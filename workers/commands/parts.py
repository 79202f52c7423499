"""The processes that `slackwater worker` runs, and that `serve` and `run` add to."""

import logging
import threading
from contextlib import closing
from functools import partial

import click

from app.batches.validations import TENANT_SLOTS
from app.broker import DISPATCH_QUEUE, SHORT_QUEUE, Broker
from app.commands.options import check_storage
from app.services import Services
from app.settings import Settings
from workers.commands.supervisor import Part, stop_requested
from workers.dispatch.idle import watch_idle_backends
from workers.duties import new_worker_id, on_duty
from workers.reconcile import Reconciler
from workers.tasks import run_worker

log = logging.getLogger(__name__)

# One is always left for other tenants' files, for results and for webhooks.
_SHORT_SLOTS = TENANT_SLOTS + 1
# For backends that are added while the service runs.
_SPARE_DISPATCHERS = 2


def worker_parts(settings: Settings, backends: int, dispatchers: int | None) -> list[Part]:
    with closing(Broker(settings)) as broker:
        broker.prepare()
    slots = dispatchers or backends + _SPARE_DISPATCHERS
    return [
        Part("reconciler", partial(_reconcile, settings, new_worker_id(), slots)),
        Part("worker for short tasks", partial(run_worker, settings, SHORT_QUEUE, _SHORT_SLOTS)),
        Part("worker for dispatchers", partial(run_worker, settings, DISPATCH_QUEUE, slots)),
    ]


def _reconcile(settings: Settings, worker: str, slots: int) -> None:
    stopping = stop_requested()
    with closing(Services.open(settings)) as services, on_duty(services, worker, slots):
        try:
            check_storage(services)
        except click.ClickException as error:
            log.error("%s", error.message)
        watcher = threading.Thread(
            target=watch_idle_backends, args=(services, stopping), daemon=True
        )
        watcher.start()
        # If the watcher dies this process ends too, and the supervisor starts both again.
        Reconciler(services).run(lambda: stopping() or not watcher.is_alive())
        watcher.join(timeout=1)
