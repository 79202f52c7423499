"""The reconciler: it finds in SQL whatever is due, and wakes a worker for it.

This is why the broker may lose any message, and a worker die at any point. Any number may run.
"""

import logging
import time
from collections.abc import Callable

from app.backends.models import Backend
from app.backends.repository import find_backend, list_backends
from app.backends.slots import live_slots
from app.batches import repository
from app.batches.admission import UNADMITTED, admit_waiting
from app.batches.deletion import TO_PRUNE
from app.batches.leases import TO_FINALIZE, to_ingest
from app.batches.service import expire
from app.contract.live import live_contract
from app.experiment.store import proof_on, running_proofs
from app.files.service import TO_REMOVE
from app.fleet.timetable import follow_timetable
from app.flex import queues
from app.infra.broker import Task
from app.infra.services import Services
from app.ledger import leases, ledger, suspects
from app.webhooks import outbox

log = logging.getLogger(__name__)

WakeUp = tuple[Task, *tuple[str, ...]]

_PASS_SECONDS = 0.75
# With nothing under way. New work has its own wake-up, so this delays only one that was lost.
_RESTING_PASSES = 3
_CLEAN_UP_SECONDS = 60.0
# A task that is still due may only be queued, so it is repeated after ever longer waits.
_FIRST_REPEAT_SECONDS = 1.0
_LAST_REPEAT_SECONDS = 8.0


class Reconciler:
    def __init__(self, services: Services, clock: Callable[[], float] = time.monotonic) -> None:
        self._services = services
        self._clock = clock
        self._woken: dict[WakeUp, tuple[float, float]] = {}
        """When to repeat each, and how long that wait is."""
        self._next_clean_up = clock() + _CLEAN_UP_SECONDS
        self._resting = False

    def run(self, stopping: Callable[[], bool]) -> None:
        failing = False
        while not stopping():
            try:
                for wake_up in self.reconcile():
                    self._services.broker.wake(*wake_up)
                failing = False
            except Exception:
                if not failing:
                    log.exception("The reconciler failed, and will keep trying")
                failing = True
            for _ in range(_RESTING_PASSES if self._resting else 1):
                if not stopping():
                    time.sleep(_PASS_SECONDS)

    def reconcile(self) -> list[WakeUp]:
        """One pass, which only reads unless something is due. Returns the wake-ups to send."""
        services = self._services
        follow_timetable(services, time.time())
        with services.db.read() as session:
            busy = repository.anything_under_way(session) or queues.any_queue(session)
            busy = busy or bool(running_proofs(session))
            due: list[WakeUp] = [(Task.NOTIFY,)] if outbox.any_due(session) else []
            if session.scalar(TO_REMOVE.limit(1)) or session.scalar(TO_PRUNE.limit(1)):
                due.append((Task.CLEAN_UP,))
        self._resting = not busy and not due
        if busy:
            due += _advance_batches(services)

        moment = self._clock()
        if moment >= self._next_clean_up:
            self._next_clean_up = moment + _CLEAN_UP_SECONDS
            due += [(Task.CLEAN_UP,), (Task.FIND_MODELS,)] if busy else [(Task.CLEAN_UP,)]
        self._woken = {wake_up: self._woken.get(wake_up, (moment, 0.0)) for wake_up in due}
        wake_ups = [task for task, (repeat_at, _) in self._woken.items() if repeat_at <= moment]
        for task in wake_ups:
            wait = min(max(2 * self._woken[task][1], _FIRST_REPEAT_SECONDS), _LAST_REPEAT_SECONDS)
            self._woken[task] = moment + wait, wait
        return wake_ups


def _advance_batches(services: Services) -> list[WakeUp]:
    leases.revoke_expired(services.db)
    suspects.review(services.db, services.settings.suspect_wait_seconds)
    leases.sweep(services.db, repository.OVERDUE, expire)
    with services.db.read() as session:
        due: list[WakeUp] = [(Task.FINALIZE, id) for id in session.scalars(TO_FINALIZE)]
        due += [(Task.INGEST, id) for id in to_ingest(session)]
        any_unadmitted = session.scalar(UNADMITTED.limit(1))
    if any_unadmitted:
        contract = live_contract(services).current()
        with services.db.write() as session:
            admit_waiting(session, contract)
    return due_dispatchers(services) + due


def needs_dispatcher(services: Services, name: str) -> bool:
    with services.db.read() as session:
        backend = find_backend(session, name)
    return backend is not None and _is_due(services, backend)


def _is_due(services: Services, backend: Backend) -> bool:
    if backend.lease_expires_at is not None or not backend.takes_work:
        return False
    if ledger.open_batches(services.db, backend.name, backend.models or ()):
        return True
    with services.db.read() as session:
        return bool(queues.owners(session, backend.models or ()) or proof_on(session, backend.name))


def due_dispatchers(services: Services) -> list[WakeUp]:
    with services.db.read() as session:
        backends, slots = list_backends(session), live_slots(session)
    due = [backend for backend in backends if _is_due(services, backend)]
    running = [backend for backend in backends if backend.lease_expires_at is not None]
    if due and 0 < slots < len(running) + len(due):
        # Waiting for a backend that is down must not take a slot from one that is up.
        due = [backend for backend in due if not backend.known_down]
        for backend in [leased for leased in running if leased.known_down][: len(due)]:
            leases.end(services.db, backend)
        # Or wake-ups would pile up in the broker for as long as the shortage lasts.
        due = due if len(running) < slots else []
    return [(Task.DISPATCH, backend.name) for backend in due]
