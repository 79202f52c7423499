"""Take one backend's lease, serve the backend while it has work, and then save and let go."""

import asyncio
import gc
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf

import uvloop
from obstore.exceptions import BaseError as StorageError

from app.backends.pacing import Reason
from app.backends.repository import api_key
from app.backends.status import BackendStatus
from app.backends.tls import tls_context
from app.contract.live import live_contract
from app.contract.measurements import HARVEST, SLOWDOWN, TPOT, TTFT, record_measurement
from app.experiment.store import blocks_of
from app.history.reading import Sums
from app.infra import logs
from app.infra.services import Services
from app.ledger import leases
from app.ledger.leases import Lease, LeaseLost
from slackwater_vllm.settings import operator_key
from workers.dispatch.attribution import Attribution
from workers.dispatch.backlog import Backlog
from workers.dispatch.clock import Clock
from workers.dispatch.flex import FlexIntake
from workers.dispatch.lanes import Lanes
from workers.dispatch.ledger_sync import LedgerSync
from workers.dispatch.monitor import Monitor
from workers.dispatch.open_requests import OpenRequests
from workers.dispatch.outbox import Outbox
from workers.dispatch.own_requests import OwnRequests
from workers.dispatch.preparation import Preparer
from workers.dispatch.proof import ProofLoad
from workers.dispatch.recorder import Recorder
from workers.dispatch.retries import Retries
from workers.dispatch.sender import Sender
from workers.dispatch.status import batch_reasons, describe
from workers.dispatch.timeouts import Timeouts
from workers.dispatch.timing import Timing
from workers.engines.vllm.client import Client
from workers.experiment import Switchback
from workers.experiment.allowance import KEPT_BLOCKS

log = logging.getLogger(__name__)

# The governor is asked at least this often, since some of its decisions are a matter of time.
_TICK_SECONDS = 0.04
# The loop waits this long for a thread to release the GIL. Python's 5 ms is most of a GPU's step.
_THREAD_SWITCH_SECONDS = 0.0005
# With Python's threshold of 700, the collector visits each open request several times.
_YOUNG_OBJECTS = 10_000
# Requests are closed with this fraction of the lease to spare, before a successor can start.
_LEASE_MARGIN = 0.2
_UNREADABLE = ("input_unreadable", "waiting for the file store, which failed to give its requests")


def dispatch(
    services: Services,
    backend_name: str,
    stopping: Callable[[], bool],
    timing: Timing | None = None,
    clock: Clock | None = None,
) -> None:
    """Return when there is no more work, on `stopping()`, or at once if another has the lease."""
    timing, clock = timing or Timing(), clock or Clock()
    asked_at, lease = clock.now(), leases.acquire(services.db, backend_name, timing.lease_s)
    if lease is None:
        return
    live_contract(services).refresh()

    async def serve(key: str | None) -> None:
        async with Client(lease.backend.url, key, tls_context(lease.backend)) as client:
            await Dispatcher(services, lease, client, timing, clock).run(asked_at, stopping)

    try:
        with _responsive_interpreter(), logs.context(backend=backend_name):
            uvloop.run(serve(api_key(lease.backend)))
    except* LeaseLost:
        log.warning("Lost the lease on %s. Its requests will be run again", backend_name)
    except* (StorageError, OSError):
        log.exception("Could not save the last results of %s, which will run again", backend_name)
        leases.end(services.db, lease.backend)


@contextmanager
def _responsive_interpreter() -> Iterator[None]:
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    gc.set_threshold(_YOUNG_OBJECTS)
    # Without this, each full collection would stop the loop to walk all that has been imported.
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval)


class Dispatcher:
    def __init__(
        self, services: Services, lease: Lease, client: Client, timing: Timing, clock: Clock
    ) -> None:
        self._services, self._lease, self._timing, self._clock = services, lease, timing, clock
        self._changed, self._ending = asyncio.Event(), False
        self._warned: set[str] = set()

        backend, contract, wake = lease.backend, live_contract(services).cached, self._changed.set
        acquired_at = (backend.lease_expires_at or inf) - timing.lease_s
        age_s = acquired_at - (backend.status_at or -inf)
        engine = contract.engine(backend.name, backend.models)
        policy = contract.governor_policy(backend.name, engine, at=time.time())
        with services.db.read() as session:
            since = (backend.learned or {}).get("allowance_since", 0.0)
            blocks = blocks_of(session, backend.name, since, most=KEPT_BLOCKS)
        self._governor = governor = Switchback(
            policy,
            backend.learned,
            age_s,
            blocks=blocks,
            unix_offset=time.time() - clock.now(),
            signs_settings=bool(operator_key()),
        )
        self._backlog = backlog = Backlog(contract)
        monitor = Monitor(backend, client, governor, contract, timing, clock, self._step)
        self._monitor = monitor
        self._outbox = outbox = Outbox(backlog, clock)
        self._recorder = Recorder(services.db, backend, governor, outbox.totals, clock.now)
        retry = Retries(outbox, timing.first_backoff_s, clock)
        self._own = own = OwnRequests(governor, backlog, monitor, clock, wake)
        self._attribution = blame = Attribution(outbox, retry, own, monitor, timing, clock, wake)
        self._open = opened = OpenRequests(governor, backlog, outbox, blame, monitor, clock, wake)
        self._lanes = Lanes(governor, backlog, blame, monitor)
        self._proof = ProofLoad(backlog, monitor, clock, wake)
        self._sender = Sender(governor, backlog, opened, own, self._proof)
        self._timeouts = Timeouts(backlog, outbox, opened, blame, monitor, timing)
        cache_owner = live_contract(services).cache_owner
        self._preparer = Preparer(backlog, outbox, retry, monitor, timing, clock, wake, cache_owner)
        self._flex = FlexIntake(services.settings, backlog, opened, monitor, clock, self._wake_all)
        parts = backlog, outbox, opened, self._preparer, self._flex, self._proof, monitor
        self._sync = LedgerSync(services, lease, *parts, timing, clock, wake)

    async def run(self, leased_at: float, stopping: Callable[[], bool]) -> None:
        self._renewed_at = leased_at
        async with asyncio.TaskGroup() as tasks:
            syncing = tasks.create_task(self._sync.run())
            renewal = tasks.create_task(self._keep_lease())
            helpers = [
                tasks.create_task(self._monitor.run(self._services.settings.redis_url)),
                tasks.create_task(self._preparer.run()),
                tasks.create_task(self._keep_history()),
                tasks.create_task(self._proof.run()),
            ]
            try:
                await self._serve(stopping)
            finally:
                self._ending = True
                for helper in helpers:
                    helper.cancel()
                self._open.withdraw_all()
                self._proof.follow(None)
                await self._flex.close()
            self._sync.close()
            await syncing
            renewal.cancel()
        db, status, learned = self._services.db, self._status(), self._governor.learned()
        await self._recorder.record(status.reason, last=True)
        await asyncio.to_thread(leases.release, db, self._lease, status=status, learned=learned)

    async def _serve(self, stopping: Callable[[], bool]) -> None:
        while not stopping():
            now = self._clock.now()
            if not self._lease_is_valid(now):
                raise LeaseLost("it could not be renewed in time")
            if self._sync.idle_s > self._timing.idle_exit_s:
                return
            if now - self._timeouts.enforced_at > self._timing.refresh_interval_s:
                self._own.restart_timeouts(withheld := self._governor.withheld())
                self._timeouts.enforce(now, withheld)
            self._step()
            await self._clock.wait(self._changed, _TICK_SECONDS)

    def _step(self) -> None:
        """Act on all that has happened. Nothing here waits, so a chat is noticed at once."""
        now, backlog = self._clock.now(), self._backlog
        # A process that was frozen past its lease may wake up here first.
        if self._lease_is_valid(now) and not self._ending:
            self._attribution.resolve(now)
            self._lanes.update(now)
            self._sender.step(now, may_start=self._monitor.usable and not self._outbox.full)
            self._sync.wake_if_urgent()
            if backlog.first_unready and backlog.first_unready.request:
                self._preparer.wake.set()

    def _wake_all(self) -> None:
        self._changed.set()
        self._preparer.wake.set()

    def _lease_is_valid(self, now: float) -> bool:
        return now - self._renewed_at < self._timing.lease_s * (1 - _LEASE_MARGIN)

    async def _keep_lease(self) -> None:
        measured_at, measured_tokens = self._clock.now(), 0
        while True:
            await self._clock.sleep(self._timing.renewal_interval_s)
            now, tokens = self._clock.now(), self._outbox.totals.output_tokens
            try:
                await self._renew_lease()
                self._renewed_at = now
                # Flex callers may leave the engine idle, which says nothing about the contract.
                has_batches = any(not one.batch.flex for one in self._backlog.queues.values())
                if has_batches and self._monitor.usable:
                    seconds, made = now - measured_at, tokens - measured_tokens
                    await asyncio.to_thread(self._measure, seconds, self._figures(made / seconds))
            except LeaseLost:
                raise
            except Exception:
                log.exception("Could not save the state of %s", self._lease.backend.name)
            measured_at, measured_tokens = now, tokens

    async def _renew_lease(self) -> None:
        renew = partial(leases.renew, self._services.db, self._lease, seconds=self._timing.lease_s)
        status, models, learned = self._status(), self._monitor.models, self._governor.learned()
        await asyncio.to_thread(renew, status=status, models=models, learned=learned)

    async def _keep_history(self) -> None:
        while True:
            await self._clock.sleep(self._timing.renewal_interval_s)
            status = self._status()
            await self._recorder.record(status.reason, is_up=status.reachable)

    def _figures(self, tokens_per_second: float) -> dict[str, float | None]:
        latest, found = Sums(self._recorder.latest), self._governor.allowance.slowdown
        medians = [one.ratio for one in (found.ttft_p50, found.tpot_p50) if one]
        return {
            HARVEST: tokens_per_second,
            TTFT: latest.ratio("ttft_sum", "ttft_count"),
            TPOT: latest.ratio("tpot_sum", "tpot_count"),
            SLOWDOWN: max(medians, default=None),
        }

    def _measure(self, seconds: float, figures: dict[str, float | None]) -> None:
        with self._services.db.write() as session:
            version, name = live_contract(self._services).version, self._lease.backend.name
            record_measurement(session, version, name, seconds, figures)

    def _status(self) -> BackendStatus:
        name, now, backlog = self._lease.backend.name, self._clock.now(), self._backlog
        reasons = batch_reasons(backlog, now, self._governor.status().reason is Reason.NO_WORK)
        reasons |= (blocked := self._lanes.wait_reasons(now))
        # A reason that every batch has in common is shown as the backend's own.
        alike = len(blocked) == len(backlog.queues) and len(set(blocked.values())) == 1
        status = describe(
            self._monitor,
            refuses_priority=self._monitor.client.refuses_priority,
            short_of_requests=bool(backlog.first_unready) or self._outbox.full,
            wait_reason=next(iter(blocked.values())) if alike else None,
            batch_reasons=reasons | dict.fromkeys(self._sync.claimer.unreadable, _UNREADABLE),
        )
        status.warnings.extend(filter(None, [self._proof.warning]))
        for warning in set(status.warnings) - self._warned:
            log.warning("%s: %s", name, warning)
            self._warned.add(warning)
        return status
