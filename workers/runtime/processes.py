"""The processes that `slackwater worker` runs, and that `serve` and `run` add to."""

import threading
from contextlib import closing
from functools import partial

from app.batches.leases import TENANT_SLOTS
from app.infra.broker import DISPATCH_QUEUE, SHORT_QUEUE
from app.infra.services import Services
from app.settings import Settings
from workers.dispatch.clock import Clock
from workers.dispatch.idle import monitor_idle_backends
from workers.runtime.celery_app import run_worker
from workers.runtime.periodic import new_worker_id, periodic_tasks
from workers.runtime.store_watch import StoreWatch
from workers.runtime.supervisor import Part, stop_requested
from workers.tasks.reconcile import Reconciler

# One is always left for other tenants' files, for results and for webhooks.
_SHORT_SLOTS = TENANT_SLOTS + 1
# For backends that are added while the service runs.
_SPARE_DISPATCHERS = 2


def worker_parts(settings: Settings, backends: int, dispatchers: int | None) -> list[Part]:
    slots, store = dispatchers or backends + _SPARE_DISPATCHERS, StoreWatch(new_worker_id())
    work = partial(run_worker, settings, store)
    return [
        Part("reconciler", partial(_reconcile, settings, store, slots)),
        Part("worker for short tasks", partial(work, SHORT_QUEUE, _SHORT_SLOTS)),
        Part("worker for dispatchers", partial(work, DISPATCH_QUEUE, slots)),
    ]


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
