"""One turn at one backend: take its lease, serve it while it has work, save and let go.

Everything that reacts to chat runs on one asyncio loop that never waits for SQL or storage.
"""

import asyncio
import gc
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any

import uvloop

from app.backends.pacing import Reason, Status
from app.backends.repository import api_key
from app.backends.status import BackendStatus
from app.backends.tls import tls_context
from app.contract.live import live_contract
from app.contract.measurements import record_measurement
from app.infra import logs
from app.infra.services import Services
from app.ledger import leases
from app.ledger.leases import Lease, LeaseLost
from workers.dispatch.backlog import Backlog
from workers.dispatch.bookkeeping import Bookkeeping
from workers.dispatch.flights import Flights
from workers.dispatch.outbox import Outbox
from workers.dispatch.preparation import Preparation
from workers.dispatch.recorder import Recorder
from workers.dispatch.status import batch_reasons, describe
from workers.dispatch.timing import Timing, wait_for
from workers.dispatch.trouble import HUNG
from workers.dispatch.watch import Watch
from workers.engines.vllm.client import Client
from workers.governor import Pacing

log = logging.getLogger(__name__)

# The governor is asked at least this often, since some of its decisions are a matter of time.
_TICK_SECONDS = 0.04
# A thread in the middle of a commit holds the interpreter this long before the loop gets it.
# Python's 5 ms is most of a GPU's step.
_THREAD_SWITCH_SECONDS = 0.0005
# With Python's 700, the collector looks at every request several times while it is open.
_YOUNG_OBJECTS = 10_000
# Requests are closed with this much of the lease to spare, before a successor can start.
_LEASE_MARGIN = 0.2
_UNREADABLE = ("input_unreadable", "waiting for the file store, which failed to give its requests")


def dispatch(
    services: Services,
    backend_name: str,
    stopping: Callable[[], bool],
    timing: Timing | None = None,
) -> None:
    """Return when there is no more work, on `stopping()`, or at once if another has the lease."""
    timing, asked_at = timing or Timing(), time.monotonic()
    lease = leases.acquire(services.db, backend_name, timing.lease)
    if lease is None:
        return
    live_contract(services).refresh()

    async def serve(key: str | None) -> None:
        async with Client(lease.backend.url, key, tls_context(lease.backend)) as client:
            await Dispatcher(services, lease, client, timing, asked_at).run(stopping)

    try:
        with _responsive_interpreter(), logs.context(backend=backend_name):
            uvloop.run(serve(api_key(lease.backend)))
    except* LeaseLost:
        log.warning("Lost the lease on %s. Its requests will be run again", backend_name)


@contextmanager
def _responsive_interpreter() -> Iterator[None]:
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    gc.set_threshold(_YOUNG_OBJECTS)
    # Or each full collection would stop the loop to walk all that has been imported.
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval)


class Dispatcher:
    def __init__(
        self, services: Services, lease: Lease, client: Client, timing: Timing, leased_at: float
    ) -> None:
        self._services, self._lease, self._client, self._timing = services, lease, client, timing
        self._renewed_at = leased_at
        self._changed = asyncio.Event()
        self._ending = False
        self._warned: set[str] = set()

        backend, contract = lease.backend, live_contract(services).cached
        acquired_at = (backend.lease_expires_at or inf) - timing.lease
        age = acquired_at - (backend.status_at or -inf)
        self._governor = governor = Pacing(
            contract.governor_policy(backend.name), backend.learned, age
        )
        self._backlog = backlog = Backlog(contract)
        self._watch = watch = Watch(backend, client, governor, timing, self._steer)
        outbox = Outbox(timing)
        self._output = outbox.output
        self._recorder = Recorder(services.db, backend, governor, outbox.output)
        self._flights = flights = Flights(
            backend.name, governor, backlog, outbox, watch, timing, self._changed.set
        )
        self._preparation = Preparation(
            client, backlog, outbox, watch, flights, timing, self._changed.set
        )
        self._books = Bookkeeping(services, lease, backlog, flights, watch, timing, self._on_supply)

    async def run(self, stopping: Callable[[], bool]) -> None:
        async with asyncio.TaskGroup() as tasks:
            books = tasks.create_task(self._books.run())
            renewal = tasks.create_task(self._keep_lease())
            helpers = [
                tasks.create_task(self._watch.run(self._services.settings.redis_url)),
                tasks.create_task(self._preparation.run()),
                tasks.create_task(self._keep_history()),
            ]
            try:
                await self._serve(stopping)
            finally:
                self._ending = True
                for helper in helpers:
                    helper.cancel()
                self._flights.withdraw_all()
            self._books.close()
            await books
            renewal.cancel()
        status, learned = self._status(), self._governor.learned()
        await self._recorder.record(status.reason, last=True)
        await asyncio.to_thread(
            leases.release, self._services.db, self._lease, status=status, learned=learned
        )

    async def _serve(self, stopping: Callable[[], bool]) -> None:
        inspected_at = 0.0
        while not stopping():
            now = time.monotonic()
            if not self._holds_lease(now):
                raise LeaseLost("it could not be renewed in time")
            if self._books.idle_seconds > self._timing.linger:
                return
            if now - inspected_at > self._timing.refresh:
                self._flights.enforce_deadlines(inspected_at := now)
            self._steer()
            await wait_for(self._changed, _TICK_SECONDS)

    def _steer(self) -> None:
        now = time.monotonic()
        # A process that was frozen may wake up here first.
        if self._holds_lease(now) and not self._ending:
            self._flights.steer(now)
            self._books.nudge()
            if self._backlog.missing and self._backlog.missing.ticket:
                self._preparation.wake.set()

    def _on_supply(self) -> None:
        self._changed.set()
        self._preparation.wake.set()

    def _holds_lease(self, now: float) -> bool:
        return now - self._renewed_at < self._timing.lease * (1 - _LEASE_MARGIN)

    async def _keep_lease(self) -> None:
        measured_at, measured_tokens = time.monotonic(), 0
        while True:
            await asyncio.sleep(self._timing.renewal)
            now, tokens = time.monotonic(), self._output.generated_tokens
            try:
                await asyncio.to_thread(
                    self._renew, self._status(), self._watch.models, self._governor.learned()
                )
                self._renewed_at = now
                if self._backlog.queues and self._watch.usable:
                    governed, made = self._governor.status(), tokens - measured_tokens
                    await asyncio.to_thread(self._measure, now - measured_at, made, governed)
            except LeaseLost:
                raise
            except Exception:
                log.exception("Could not save the state of %s", self._lease.backend.name)
            measured_at, measured_tokens = now, tokens

    async def _keep_history(self) -> None:
        while True:
            await asyncio.sleep(self._timing.renewal)
            await self._recorder.record(self._status().reason)

    def _renew(
        self, status: BackendStatus, models: dict[str, Any] | None, learned: dict[str, Any]
    ) -> None:
        db, seconds = self._services.db, self._timing.lease
        leases.renew(
            db, self._lease, status=status, models=models, learned=learned, seconds=seconds
        )

    def _measure(self, seconds: float, tokens: int, governed: Status) -> None:
        with self._services.db.write() as session:
            record_measurement(
                session,
                live_contract(self._services).version,
                self._lease.backend.name,
                seconds=seconds,
                batch_tokens=tokens,
                status=governed,
            )

    def _status(self) -> BackendStatus:
        name, governed = self._lease.backend.name, self._governor.status()
        reasons = batch_reasons(self._backlog, time.monotonic(), governed.reason is Reason.NO_WORK)
        troubles = self._flights.troubles(time.monotonic())
        reasons |= {batch_id: (one.code, one.message) for batch_id, one in troubles.items()}
        # What every batch waits for is the backend's trouble, and else it is only that batch's.
        alike = len(troubles) == len(self._backlog.queues) and len(set(troubles.values())) == 1
        common = next(iter(troubles.values())) if alike else None
        status = describe(
            self._watch,
            self._governor,
            self._backlog.contract.declaration(name),
            refuses_priority=self._client.refuses_priority,
            short_of_requests=bool(self._backlog.missing) or self._flights.outbox.full,
            trouble=HUNG if self._flights.hung else common,
            batch_reasons=reasons | dict.fromkeys(self._books.unreadable, _UNREADABLE),
        )
        for warning in set(status.warnings) - self._warned:
            log.warning("%s: %s", name, warning)
            self._warned.add(warning)
        return status
