"""Watch the backends that have no dispatcher.

That keeps their models and status fresh, and shows the governor chat as it is alone.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from math import inf

from app.backends.models import Backend
from app.backends.repository import api_key, list_backends, save_idle
from app.backends.tls import tls_context
from app.backends.waiting import stand_down
from app.contract.live import live_contract
from app.infra import db, logs
from app.infra.services import Services
from workers.dispatch.recorder import Recorder
from workers.dispatch.status import PRIORITY_REFUSED, describe
from workers.dispatch.timing import Timing
from workers.dispatch.watch import Watch
from workers.engines.vllm.client import Client
from workers.governor import Pacing

log = logging.getLogger(__name__)

_LISTING_SECONDS = 1.0
# Nothing of ours has to give way, so there is no hurry, and an idle service should cost little.
_SCRAPE_SECONDS = 0.5
_SAVE_SECONDS = 5.0


def watch_idle_backends(services: Services, stopping: Callable[[], bool]) -> None:
    asyncio.run(_watch_all(services, stopping))


async def _watch_all(services: Services, stopping: Callable[[], bool]) -> None:
    watching: dict[tuple[object, ...], asyncio.Task[None]] = {}
    while not stopping():
        try:
            backends = await asyncio.to_thread(_idle_backends, services)
        except Exception:
            log.exception("Could not list the backends")
            backends = []
        idle = {_identity(one): one for one in backends}
        for key, task in list(watching.items()):
            if key not in idle or task.done():
                watching.pop(key).cancel()
        for key in idle.keys() - watching.keys():
            with logs.context(backend=idle[key].name):
                watching[key] = asyncio.create_task(_watch_one(services, idle[key]))
        await asyncio.sleep(_LISTING_SECONDS)


def _identity(backend: Backend) -> tuple[object, ...]:
    """When this changes, the watch starts afresh. A dispatcher's turn raises the token."""
    access = (backend.credential, backend.ca, backend.server_name)
    return (backend.id, backend.lease_token, backend.name, *access, stand_down(backend))


def _idle_backends(services: Services) -> list[Backend]:
    live_contract(services).refresh()
    with services.db.read() as session:
        return [one for one in list_backends(session) if one.lease_expires_at is None]


def _seconds_unwatched(services: Services, backend: Backend) -> float:
    with services.db.read() as session:
        return db.now(session) - (backend.status_at or -inf)


async def _watch_one(services: Services, backend: Backend) -> None:
    try:
        key = await asyncio.to_thread(api_key, backend)
        async with (
            Client(backend.url, key, tls_context(backend)) as client,
            asyncio.TaskGroup() as tasks,
        ):
            policy = live_contract(services).cached.governor_policy(backend.name)
            age = await asyncio.to_thread(_seconds_unwatched, services, backend)
            governor = Pacing(policy, backend.learned, age)
            news = asyncio.Event()
            watch = Watch(backend, client, governor, Timing(), news.set)
            tasks.create_task(watch.run(services.settings.redis_url, _SCRAPE_SECONDS))
            await _keep_saving(services, backend, governor, watch, news)
    except Exception:
        log.exception("Could not watch %s. Trying again", backend.name)


async def _keep_saving(
    services: Services, backend: Backend, governor: Pacing, watch: Watch, news: asyncio.Event
) -> None:
    # Only a request can show this, so it stands until the backend has been away.
    refused = PRIORITY_REFUSED in (backend.status or {}).get("warnings", ())
    saved, saved_at = None, 0.0
    recorder, standing_down = Recorder(services.db, backend, governor), stand_down(backend)
    while True:
        await news.wait()
        news.clear()
        now, contract = time.monotonic(), live_contract(services).cached
        governor.policy = contract.governor_policy(backend.name)
        governor.check(now)
        governor.decide(now, ())
        status = describe(
            watch,
            governor,
            contract.declaration(backend.name),
            refuses_priority=refused and not watch.outages,
        )
        if watch.checked:
            await recorder.record(standing_down[0] if standing_down else status.reason)
        facts = (watch.models, watch.outage, status.warnings)
        if watch.checked and (facts != saved or now - saved_at > _SAVE_SECONDS):
            await asyncio.to_thread(
                save_idle,
                services.db,
                backend,
                status,
                models=watch.models,
                learned=governor.learned(),
            )
            saved, saved_at = facts, now
