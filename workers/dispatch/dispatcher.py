"""Take one backend's lease, serve the backend while it has work, and then save and let go."""

import asyncio
import gc
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvloop
from obstore.exceptions import BaseError as StorageError

from app.contract.live import live_contract
from app.infra import logs
from app.infra.services import Services
from app.ledger import leases
from app.ledger.leases import Lease, LeaseLost
from workers.dispatch.attribution import Attribution
from workers.dispatch.backlog import Backlog
from workers.dispatch.claiming import Claimer
from workers.dispatch.clock import Clock
from workers.dispatch.controls import Controls
from workers.dispatch.flex import FlexIntake
from workers.dispatch.heartbeat import Heartbeat
from workers.dispatch.loop import Loop
from workers.dispatch.monitor import Monitor, monitoring
from workers.dispatch.open_requests import OpenRequests
from workers.dispatch.outbox import Outbox
from workers.dispatch.preparation import Preparer
from workers.dispatch.proof import ProofLoad
from workers.dispatch.recorder import Recorder
from workers.dispatch.retries import Retries
from workers.dispatch.stage import Stage
from workers.dispatch.status import StatusReporter
from workers.dispatch.surplus import SurplusClaims
from workers.dispatch.timeouts import Timeouts
from workers.dispatch.timing import Timing

log = logging.getLogger(__name__)

# The loop waits this long for a thread to release the GIL. Python's 5 ms is most of a GPU's step.
_THREAD_SWITCH_SECONDS = 0.0005
# With Python's threshold of 700, the collector visits each open request several times.
_YOUNG_OBJECTS = 10_000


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

    async def serve() -> None:
        async with monitoring(services, lease.backend, timing, clock) as monitor:
            await _build(services, lease, asked_at, monitor).run(stopping)

    try:
        with _responsive_interpreter(), logs.context(backend=backend_name):
            uvloop.run(serve())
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


def _build(services: Services, lease: Lease, leased_at: float, monitor: Monitor) -> Loop:
    live, changed, backlog = live_contract(services), asyncio.Event(), Backlog(monitor.contract)
    governor, timing, clock = monitor.governor, monitor.timing, monitor.clock
    shared = vars(
        Stage(
            backlog=backlog,
            monitor=monitor,
            governor=governor,
            timing=timing,
            clock=clock,
            on_change=changed.set,
        )
    )
    outbox, controls, proof = Outbox(**shared), Controls(**shared), ProofLoad(**shared)
    retries = Retries(**shared, outbox=outbox)
    attribution = Attribution(**shared, outbox=outbox, retries=retries, controls=controls)
    sent = OpenRequests(**shared, outbox=outbox, attribution=attribution)
    claimer = Claimer(**shared, services=services, lease=lease, outbox=outbox)
    preparer = Preparer(**shared, outbox=outbox, retries=retries, cache_owner=live.cache_owner)
    reporter = StatusReporter(
        **shared, claimer=claimer, attribution=attribution, outbox=outbox, proof=proof
    )
    return Loop(
        **shared,
        services=services,
        lease=lease,
        changed=changed,
        claimer=claimer,
        flex=FlexIntake(**shared, open_requests=sent, preparer=preparer),
        preparer=preparer,
        open_requests=sent,
        controls=controls,
        proof=proof,
        attribution=attribution,
        timeouts=Timeouts(
            **shared, open_requests=sent, controls=controls, attribution=attribution, outbox=outbox
        ),
        surplus=SurplusClaims(**shared, open_requests=sent),
        outbox=outbox,
        heartbeat=Heartbeat(
            **shared,
            services=services,
            lease=lease,
            renewed_at=leased_at,
            recorder=Recorder(services.db, lease.backend, governor, outbox.totals, clock.now),
            status=reporter.status,
        ),
    )
