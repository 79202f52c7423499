"""Monitor the backends that have no dispatcher, to keep their status fresh and see chat alone."""

import asyncio
import logging
from collections.abc import Callable

from app.backends.models import Backend
from app.backends.repository import list_backends, save_idle
from app.backends.waiting import stand_down
from app.contract.live import live_contract
from app.infra import logs
from app.infra.services import Services
from workers.dispatch.clock import Clock
from workers.dispatch.monitor import Monitor, monitoring
from workers.dispatch.recorder import Recorder, Totals
from workers.dispatch.status import describe
from workers.dispatch.timing import Timing

log = logging.getLogger(__name__)

_LISTING_SECONDS = 1.0
# Nothing of ours has to give way, so there is no hurry, and an idle service should cost little.
_SCRAPE_SECONDS = 0.5
_SAVE_SECONDS = 5.0


def monitor_idle_backends(services: Services, stopping: Callable[[], bool], clock: Clock) -> None:
    asyncio.run(_monitor_all(services, stopping, clock))


async def _monitor_all(services: Services, stopping: Callable[[], bool], clock: Clock) -> None:
    tasks: dict[tuple[object, ...], asyncio.Task[None]] = {}
    while not stopping():
        try:
            backends = await asyncio.to_thread(_idle_backends, services)
        except Exception:
            log.exception("Could not list the backends")
            backends = []
        idle = {_identity(backend): backend for backend in backends}
        for key, task in list(tasks.items()):
            if key not in idle or task.done():
                tasks.pop(key).cancel()
        for key in idle.keys() - tasks.keys():
            with logs.context(backend=idle[key].name):
                tasks[key] = asyncio.create_task(_monitor_one(services, idle[key], clock))
        await clock.sleep(_LISTING_SECONDS)


def _identity(backend: Backend) -> tuple[object, ...]:
    """Monitoring starts afresh when this changes, as it does with every dispatcher's lease."""
    access = (backend.credential, backend.ca, backend.server_name)
    return (backend.id, backend.lease_token, backend.name, *access, stand_down(backend))


def _idle_backends(services: Services) -> list[Backend]:
    live_contract(services).refresh()
    with services.db.read() as session:
        return [backend for backend in list_backends(session) if backend.lease_expires_at is None]


async def _monitor_one(services: Services, backend: Backend, clock: Clock) -> None:
    try:
        async with (
            monitoring(services, backend, Timing(), clock) as monitor,
            asyncio.TaskGroup() as tasks,
        ):
            news = asyncio.Event()
            tasks.create_task(monitor.run(services.settings.redis_url, news.set, _SCRAPE_SECONDS))
            await _keep_saving(services, monitor, news)
    except Exception:
        log.exception("Could not watch %s. Trying again", backend.name)


async def _keep_saving(services: Services, monitor: Monitor, news: asyncio.Event) -> None:
    backend, governor, clock = monitor.backend, monitor.governor, monitor.clock
    saved, saved_at, standing_down = None, 0.0, stand_down(backend)
    recorder = Recorder(services.db, backend, governor, Totals(), clock.now)
    while True:
        await news.wait()
        news.clear()
        now = clock.now()
        monitor.follow(live_contract(services).cached)
        governor.check(now)
        governor.decide(now, ())
        status = describe(monitor)
        if monitor.checked:
            reason = standing_down[0] if standing_down and status.reachable else status.reason
            await recorder.record(reason, is_up=status.reachable)
        facts = (monitor.models, monitor.outage, status.warnings)
        if monitor.checked and (facts != saved or now - saved_at > _SAVE_SECONDS):
            state = {"models": monitor.models, "learned": governor.learned()}
            await asyncio.to_thread(save_idle, services.db, backend, status, **state)
            saved, saved_at = facts, now
