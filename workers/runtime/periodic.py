"""What a worker does by the clock, beside the reconciler. One that blocks holds up no other."""

import logging
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sqlalchemy.exc import SQLAlchemyError

from app.backends import slots
from app.backends.models import LEASE_SECONDS
from app.fleet.discovery import discover
from app.infra.services import Services
from workers.runtime.store_watch import StoreWatch
from workers.tasks.forecast import INTERVAL_SECONDS, forecast_if_due

log = logging.getLogger(__name__)

ALIVE_FILE = "worker-alive"
"""In the data folder. Its age is a health check for a process that has no port."""

_LOOK_UP_SECONDS = _STORE_CHECK_SECONDS = 5.0
# Others wait for a stalled writer's locks with their own leases running, so these two together
# must stay under the four fifths of a lease after which a dispatcher gives up.
_STALLED_SECONDS = 8.0
_STALL_CHECK_SECONDS = 2.0


def new_worker_id() -> str:
    return f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(4)}"


@contextmanager
def periodic_tasks(services: Services, store: StoreWatch, dispatchers: int) -> Iterator[None]:
    db, worker, over = services.db, store.worker, threading.Event()

    def announce() -> None:
        slots.announce(db, worker, dispatchers, has_store=store.has_store)
        (services.settings.data_dir / ALIVE_FILE).touch(mode=0o600)

    def end_stalled() -> None:
        if ended := db.end_stalled_writers(_STALLED_SECONDS):
            log.warning("Ended %d transactions of processes that had stopped answering", ended)

    tasks = {
        "announce this worker": (announce, LEASE_SECONDS / 3),
        "check the file store": (lambda: store.look(services), _STORE_CHECK_SECONDS),
        "forecast": (lambda: forecast_if_due(services), INTERVAL_SECONDS),
        "follow DNS": (lambda: discover(db), _LOOK_UP_SECONDS),
        "look for stalled transactions": (end_stalled, _STALL_CHECK_SECONDS),
    }
    for name, (task, seconds) in tasks.items():
        threading.Thread(target=_repeat, args=(name, task, seconds, over), daemon=True).start()
    try:
        yield
    finally:
        over.set()
        with suppress(SQLAlchemyError):
            slots.retire(db, worker)


def _repeat(name: str, task: Callable[[], None], seconds: float, over: threading.Event) -> None:
    failing = False
    while not over.is_set():
        try:
            task()
            failing = False
        except Exception:
            if not failing:
                log.exception("Could not %s, and will keep trying", name)
            failing = True
        over.wait(seconds)
