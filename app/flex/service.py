"""The flex requests of one process, and the tasks that serve them. Those start on first use."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from contextvars import Context

from aiohttp.web import RequestPayloadError
from starlette.requests import ClientDisconnect

from app.access.caller import Caller
from app.access.key_lookup import KeyRing
from app.access.peers import Peer
from app.contract.live import LiveContract
from app.flex import queues
from app.flex.intake import Intake
from app.flex.links import Link, new_owner
from app.flex.requests import FlexRequest, QueueKey
from app.flex.router import LinkedBackend, Router
from app.flex.snapshot import Snapshot, serving
from app.history import usage
from app.http.bodies import BodyBudget
from app.http.errors import ApiError
from app.infra.broker import Broker, Task
from app.infra.db import Database
from app.ledger.models import BYTES_PER_TOKEN
from app.settings import Settings

log = logging.getLogger(__name__)

TENANT_BYTES = 128 * 1024**2
"""For the bodies of one tenant at one process."""

_TICK_SECONDS = 0.25
_PUBLISH_SECONDS = 1.0
_FRESH_SECONDS = 0.5
# A refusal with one of these codes may rest on a snapshot from before the thing was made.
_MAY_BE_NEW = ("model_not_found", "no_backend", "unknown_queue_class")


class FlexService:
    """`settings` has the host and the port of the server, which gives `serve_link` a route."""

    def __init__(self, settings: Settings, db: Database, broker: Broker) -> None:
        self._settings, self._db, self._broker = settings, db, broker
        self._owner = new_owner(settings)
        self._keys, self._contract = KeyRing(db, settings.operator_key), LiveContract(db)
        self._router = Router(self._why_waiting, time.monotonic)
        self.budget = BodyBudget(TENANT_BYTES, self._queued_bytes)
        """Reserve a body's room here while it arrives, and until it has been submitted."""
        self._snapshot: Snapshot | None = None
        self._reading: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._links: set[Link] = set()
        self._published: set[QueueKey] = set()
        self._publish_now = asyncio.Event()
        self._closed = False

    async def identify(self, peer: Peer, headers: Mapping[str, str]) -> Caller:
        await self.snapshot()
        try:
            return self._keys.caller_of(peer, headers)
        except ApiError:
            await self.snapshot(max_age_s=0)
            return self._keys.caller_of(peer, headers)

    async def submit(
        self, caller: Caller, endpoint: str, headers: Mapping[str, str], raw: bytes
    ) -> FlexRequest:
        """Raise an `ApiError`, or queue the request. It must be withdrawn when its caller goes."""

        def admit(snapshot: Snapshot) -> FlexRequest:
            if self._closed:
                raise _stopping()
            intake = Intake(self._settings, self._contract.cached, snapshot, self._router)
            return intake.admit(caller, endpoint, headers, raw)

        if not (self._tasks or self._closed):
            # An empty context keeps the id of the first request out of the tasks' log lines.
            loops = self._keep_ticking(), self._keep_publishing()
            self._tasks = [asyncio.create_task(loop, context=Context()) for loop in loops]
        try:
            request = admit(await self.snapshot())
        except ApiError as refusal:
            if refusal.code not in _MAY_BE_NEW:
                raise
            request = admit(await self.snapshot(max_age_s=0))
        self._router.add(request)
        if request.queue not in self._published:
            self._publish_now.set()
        return request

    def withdraw(self, request: FlexRequest) -> None:
        self._router.withdraw(request)

    async def serve_link(self, incoming: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Take the body of a dispatcher's call, and give the body of the reply."""
        if self._closed:
            return
        self._links.add(link := Link(self._owner, "owner"))
        reading = asyncio.create_task(self._read_link(link, incoming))
        try:
            async for chunk in link.outgoing():
                yield chunk
        finally:
            self._links.remove(link)
            reading.cancel()
            await asyncio.wait([reading])

    async def snapshot(self, max_age_s: float = _FRESH_SECONDS) -> Snapshot:
        oldest = time.monotonic() - max_age_s
        while self._snapshot is None or self._snapshot.read_at < oldest:
            # All who need a newer one share one reading, and its failure.
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(self._read_snapshot())
            await asyncio.shield(self._reading)
        return self._snapshot

    async def close(self) -> None:
        """Tell every caller to try again, and save the last counts."""
        self._closed = True
        self._router.refuse_all(_stopping())
        for link in self._links:
            link.close()
        self._publish_now.set()
        if self._tasks:
            _, late = await asyncio.wait(self._tasks, timeout=_TICK_SECONDS)
            for task in late:
                task.cancel()

    async def _read_link(self, link: Link, incoming: AsyncIterator[bytes]) -> None:
        backend = LinkedBackend(link.send)
        try:
            # Anybody can call and fail, so it is the dispatcher that logs a broken link.
            with suppress(OSError, ClientDisconnect, RequestPayloadError):
                await link.read(incoming, lambda message: self._router.receive(backend, message))
        finally:
            link.close()
            self._router.lose(backend)

    async def _read_snapshot(self) -> None:
        began_at, keys = time.monotonic(), self._router.queues

        def read() -> Snapshot:
            self._keys.refresh()
            self._contract.refresh()
            with self._db.read() as session:
                return Snapshot.read(session, self._owner, keys, began_at)

        self._snapshot = await asyncio.to_thread(read)

    def _queued_bytes(self, tenant: str) -> int:
        return self._router.tenants[tenant].tokens * BYTES_PER_TOKEN

    def _why_waiting(self, key: QueueKey) -> str:
        reasons = self._snapshot.reasons if self._snapshot else {}
        return reasons.get(key, "waiting for a backend that serves the model")

    async def _keep_ticking(self) -> None:
        while not self._closed:
            await asyncio.sleep(_TICK_SECONDS)
            self._router.tick()

    async def _keep_publishing(self) -> None:
        failing = last = False
        while not last:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PUBLISH_SECONDS):
                    await self._publish_now.wait()
            self._publish_now.clear()
            last = self._closed
            try:
                if self._router.queues or self._router.counts or self._published:
                    await self._publish()
                failing = False
            except Exception:
                if not failing:
                    log.exception("Could not save the counts of flex requests. Trying again")
                failing = True

    async def _publish(self) -> None:
        router = self._router
        depths, counts = router.depths(), dict(router.counts)
        router.counts.clear()

        def save() -> None:
            with self._db.write() as session:
                queues.publish(session, self._owner, depths)
                usage.add(session, counts)

        try:
            await asyncio.to_thread(save)
        except Exception:
            for key, figures in counts.items():
                router.counts[key].update(figures)
            raise
        new, self._published = depths.keys() - self._published, set(depths)
        # This also keeps the reasons for waiting fresh.
        backends = (await self.snapshot(0 if new else _FRESH_SECONDS)).backends
        # The reconciler would find the new queues too, but seconds later.
        idle = [b for b in backends if b.takes_work and b.lease_expires_at is None]
        for name in {backend.name for key in new for backend in serving(idle, key)}:
            await asyncio.to_thread(self._broker.wake, Task.DISPATCH, name)


def _stopping() -> ApiError:
    message = "This process is stopping. Send the request again."
    return ApiError(503, message, code="unavailable", headers={"Retry-After": "1"})
