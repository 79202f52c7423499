"""The Celery app: its tasks, and a worker for one of its queues."""

import ctypes
import functools
import multiprocessing
import os
import socket
import warnings
from collections.abc import Callable

from celery import Celery, signals
from celery import Task as CeleryTask
from celery.exceptions import SecurityWarning

from app.infra.broker import Task, create_celery
from app.infra.services import Services
from app.settings import Settings
from workers.dispatch.dispatcher import dispatch
from workers.runtime.store_watch import StoreWatch
from workers.tasks.catalogue import look_for_lost_models
from workers.tasks.clean_up import clean_up
from workers.tasks.finalize import finalize
from workers.tasks.ingest import ingest
from workers.tasks.notify import notify
from workers.tasks.reconcile import needs_dispatcher


def run_worker(settings: Settings, store: StoreWatch, queue: str, slots: int) -> None:
    """Run tasks in `slots` processes until SIGTERM."""
    # Celery waits for running tasks without telling them, and a dispatcher can run for days.
    stop = multiprocessing.RawValue(ctypes.c_bool, False)
    signals.worker_shutting_down.connect(lambda **_: setattr(stop, "value", True), weak=False)
    # Celery has each process die with this one, but not if this one was killed as they started.
    signals.worker_process_init.connect(functools.partial(_end_if_orphan, os.getpid()), weak=False)
    # With any receiver here, Celery leaves logging as it is.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    # Its warning about root concerns pickle, which is not accepted here.
    warnings.simplefilter("ignore", SecurityWarning)
    # It announces its shutdown on standard output, which belongs to the command's own results.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    celery = _with_tasks(settings, lambda: stop.value or store.cut_off)
    celery.Worker(
        hostname=f"{queue}@{socket.gethostname()}",
        queues=[queue],
        pool_cls="prefork",
        concurrency=slots,
        quiet=True,
        redirect_stdouts=False,
        without_gossip=True,
        without_heartbeat=True,
        without_mingle=True,
    ).start()


def _end_if_orphan(parent: int, **_: object) -> None:
    if os.getppid() != parent:
        os._exit(1)


def _with_tasks(settings: Settings, stopping: Callable[[], bool]) -> Celery:
    """A task that is dropped because of `stopping` is asked for again by the reconciler."""
    # Opened by the first task of each process, and so after the fork.
    services = functools.cache(lambda: Services.open(settings))
    tasks: dict[Task, Callable[..., None]] = {
        Task.INGEST: functools.partial(ingest, stopping=stopping),
        Task.DISPATCH: functools.partial(_dispatch_if_needed, stopping=stopping),
        Task.FINALIZE: functools.partial(finalize, stopping=stopping),
        Task.CLEAN_UP: functools.partial(clean_up, stopping=stopping),
        Task.NOTIFY: notify,
        Task.FIND_MODELS: look_for_lost_models,
    }

    def run(task: "CeleryTask[..., None]", *arguments: str) -> None:
        if not stopping():
            tasks[Task(task.name)](services(), *arguments)

    celery = create_celery(settings)
    # No task of ours is acknowledged late, so this only ends a warning at each loss of the broker.
    celery.conf.worker_cancel_long_running_tasks_on_connection_loss = True
    for name in tasks:
        celery.task(name=name.value, bind=True)(run)
    return celery


def _dispatch_if_needed(services: Services, backend: str, stopping: Callable[[], bool]) -> None:
    # A turn lasts a second even without work, and repeated wake-ups would each take one.
    if needs_dispatcher(services, backend):
        dispatch(services, backend, stopping)
