"""The flex requests of one process, and the tasks that serve them. Those start on first use."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from contextvars import Context
from math import inf
from typing import Any

from app.access import peers
from app.access.caller import Caller
from app.access.key_lookup import KeyRing
from app.contract.live import LiveContract
from app.flex import pipes, queues
from app.flex.intake import Intake
from app.flex.links import Link
from app.flex.requests import FlexRequest, QueueKey
from app.flex.router import Peer, Router
from app.flex.snapshot import Snapshot, serving
from app.history import usage
from app.http.bodies import Budget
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
# An older snapshot is read again in the background. At twice this age, requests wait for that.
_FRESH_SECONDS = 0.5
# A refusal with one of these codes may rest on a snapshot from before the thing was made.
_MAY_BE_NEW = ("model_not_found", "no_backend", "unknown_queue_class")


class FlexService:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        broker: Broker,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._db, self._broker, self._clock = settings, db, broker, clock
        self._owner = secrets.token_hex(6)
        self._keys, self._contract = KeyRing(db, settings.operator_key), LiveContract(db)
        self._router = Router(self._why_waiting, clock())
        self.budget = Budget(TENANT_BYTES, self._queued_bytes)
        """Reserve a body's room here while it arrives, and until it has been submitted."""
        self._snapshot: Snapshot | None = None
        self._read_at = -inf
        self._reading: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._links: set[Link] = set()
        self._published: set[QueueKey] = set()
        self._publish_now, self._in_use = asyncio.Event(), asyncio.Event()
        self._closed = False

    async def identify(self, peer: peers.Peer, headers: Mapping[str, str]) -> Caller:
        await self.snapshot()
        try:
            return self._keys.caller_of(peer, headers)
        except ApiError:
            await self.snapshot(at_once=True)
            return self._keys.caller_of(peer, headers)

    async def submit(
        self, caller: Caller, endpoint: str, queue_class: str | None, raw: bytes
    ) -> FlexRequest:
        """Raise an `ApiError`, or queue the request. It must be withdrawn when its caller goes."""

        def admit(snapshot: Snapshot) -> FlexRequest:
            if self._closed:
                raise _stopping()
            intake = Intake(self._settings, self._contract.cached, snapshot, self._router)
            return intake.admit(caller, endpoint, queue_class, raw)

        if not (self._tasks or self._closed):
            self._start(self._keep_listening())
            self._start(self._keep_ticking())
            self._start(self._keep_publishing())
        try:
            request = admit(await self.snapshot())
        except ApiError as refusal:
            if refusal.code not in _MAY_BE_NEW:
                raise
            request = admit(await self.snapshot(at_once=True))
        finally:
            self._in_use.set()
        self._router.add(self._clock(), request)
        if request.queue not in self._published:
            self._publish_now.set()
        return request

    def withdraw(self, request: FlexRequest) -> None:
        self._router.withdraw(self._clock(), request)

    async def snapshot(self, *, at_once: bool = False) -> Snapshot:
        oldest = self._clock() - (0 if at_once else 2 * _FRESH_SECONDS)
        if self._clock() - self._read_at > _FRESH_SECONDS:
            self._begin_reading()
        while self._snapshot is None or self._read_at < oldest:
            await asyncio.shield(self._begin_reading())
        return self._snapshot

    async def close(self) -> None:
        """Tell every caller to try again, and save the last counts."""
        self._closed = True
        if not (tasks := list(self._tasks)):
            return
        self._router.refuse_all(self._clock(), _stopping())
        for link in self._links:
            link.close()
        self._in_use.set()
        self._publish_now.set()
        await asyncio.wait(tasks, timeout=_TICK_SECONDS)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        # An empty context keeps the id of the first request out of the task's log lines.
        task = asyncio.create_task(work, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _begin_reading(self) -> asyncio.Task[None]:
        """All who need a newer snapshot share one reading."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
            # A failure is for those who wait for it. The last snapshot serves the others.
            self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._reading

    async def _read(self) -> None:
        began_at, keys = self._clock(), self._router.queues

        def read() -> Snapshot:
            self._keys.refresh()
            self._contract.refresh()
            with self._db.read() as session:
                return Snapshot.read(session, self._owner, keys)

        self._snapshot, self._read_at = await asyncio.to_thread(read), began_at

    def _queued_bytes(self, tenant: str) -> int:
        return self._router.tenants[tenant].tokens * BYTES_PER_TOKEN

    def _why_waiting(self, key: QueueKey) -> str:
        reasons = self._snapshot.reasons if self._snapshot else {}
        return reasons.get(key, "waiting for a backend that serves the model")

    async def _keep_listening(self) -> None:
        try:
            await pipes.listen(self._settings, self._owner, lambda p: self._start(self._serve(p)))
        except OSError:
            log.exception("No dispatcher can reach this process, so flex requests will not run")

    async def _serve(self, pipe: pipes.Pipe) -> None:
        link, router = Link(pipe), self._router
        router.peers.append(peer := Peer(link.send))
        self._links.add(link)
        try:
            await link.run(lambda message: router.receive(self._clock(), peer, message))
        finally:
            self._links.remove(link)
            router.lose(self._clock(), peer)

    async def _keep_ticking(self) -> None:
        while not self._closed:
            await self._until_in_use()
            await asyncio.sleep(_TICK_SECONDS)
            self._router.tick(self._clock())

    async def _keep_publishing(self) -> None:
        failing = last = False
        while not last:
            await self._until_in_use()
            with suppress(TimeoutError):
                async with asyncio.timeout(_PUBLISH_SECONDS):
                    await self._publish_now.wait()
            self._publish_now.clear()
            last = self._closed
            try:
                await self._publish()
                failing = False
            except Exception:
                if not failing:
                    log.exception("Could not save the counts of flex requests. Trying again")
                failing = True

    async def _until_in_use(self) -> None:
        if not (self._router.queues or self._router.counts or self._published or self._closed):
            self._in_use.clear()
            await self._in_use.wait()

    async def _publish(self) -> None:
        router = self._router
        depths, counts = [] if self._closed else list(router.depths()), dict(router.counts)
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
        before, self._published = self._published, {key for key, _ in depths}
        if not self._closed:
            await self._wake_dispatchers(self._published - before)

    async def _wake_dispatchers(self, new: set[QueueKey]) -> None:
        """The reconciler would find the new queues too, but seconds later."""
        backends = (await self.snapshot(at_once=bool(new))).backends
        idle = [one for one in backends if one.takes_work and one.lease_expires_at is None]
        for name in {one.name for key in new for one in serving(idle, key)}:
            await asyncio.to_thread(self._broker.wake, Task.DISPATCH, name)


def _stopping() -> ApiError:
    message = "This process is stopping. Send the request again."
    return ApiError(503, message, code="unavailable", headers={"Retry-After": "1"})
