"""The real dispatcher on a thread, between a real ledger and the simulated engine."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from sqlalchemy import select, update

from app.access.caller import LOCAL_CALLER
from app.backends.models import Backend
from app.backends.repository import save_idle
from app.backends.status import BackendStatus
from app.contract import versions
from app.contract.live import live_contract
from app.contract.schemas import ApplyRequest
from app.fleet.registry import register
from app.ledger.models import Batch, Request, State, segment_key
from tests.support.calls import chat
from tests.support.ledger import seed_batch
from tests.support.stack import wait_until
from workers.dispatch.clock import Clock
from workers.dispatch.dispatcher import dispatch
from workers.dispatch.timing import Timing

NEVER_S = 10**9
# Skipped time must not look like a frozen process or a hung engine, unless a test asks for that.
BRISK = Timing(
    lease_s=NEVER_S,
    hang_s=NEVER_S,
    hang_without_metrics_s=NEVER_S,
    renewal_interval_s=0.1,
    commit_interval_s=0.02,
    refresh_interval_s=0.05,
    idle_exit_s=0.1,
    first_backoff_s=0.02,
    crash_window_s=0.02,
    outage_check_interval_s=0.1,
)


class SkippingClock(Clock):
    """It runs with real time, as the engine and the database do, and any thread can advance it."""

    def __init__(self):
        self._skipped_s = 0.0
        self._timeouts = {}

    def now(self):
        return time.monotonic() + self._skipped_s

    def advance(self, seconds):
        self._skipped_s += seconds
        for timeout, (loop, _) in self._timeouts.copy().items():
            with suppress(RuntimeError):  # Its loop has just ended.
                loop.call_soon_threadsafe(self._reschedule, timeout)

    async def sleep(self, seconds):
        await self.wait(asyncio.Event(), seconds)

    @asynccontextmanager
    async def timeout(self, seconds):
        async with asyncio.timeout(None) as timeout:
            self.restart(timeout, seconds)
            try:
                yield timeout
            finally:
                del self._timeouts[timeout]

    def restart(self, timeout, seconds):
        self._timeouts[timeout] = asyncio.get_running_loop(), self.now() + seconds
        self._reschedule(timeout)

    def _reschedule(self, timeout):
        if timeout in self._timeouts:
            super().restart(timeout, self._timeouts[timeout][1] - self.now())


def chats(count, tag="line", **fields):
    return [chat(f"{tag} {n}", **{"max_tokens": 4, **fields}) for n in range(count)]


def is_line(seen):
    """A batch's own request, and not a control request."""
    return seen.headers.get("x-request-id", "").startswith("slackwater-batch")


def said(seen):
    return seen.body["messages"][0]["content"] if "messages" in seen.body else None


class Rig:
    """A wait that is given `skip_s` advances the clock that far each time it has to look again.

    After a skip the metrics are stale for a moment, so the governor may close what is open.
    """

    def __init__(self, services, engine, name="main", credential=None):
        self.clock = SkippingClock()
        self.services, self.engine, self.name = services, engine, name
        register(services.db, f"{name}={engine.url}", credential)
        self._threads = ThreadPoolExecutor(1)
        self._stopping = threading.Event()
        self.running = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._threads.shutdown()

    def seed(self, bodies, **options):
        return seed_batch(self.services, bodies, **options).id

    def start(self, **timing):
        self._stopping.clear()
        if self.backend.learned is None:
            # As the idle monitor would have found. It saves each test the governor's first look.
            status = BackendStatus(True, "no_work", "")
            save_idle(self.services.db, self.backend, status, learned={"quiet_s": 60})
        timing, stopping = replace(BRISK, **timing), self._stopping.is_set
        self.running = self._threads.submit(
            dispatch, self.services, self.name, stopping, timing, self.clock
        )

    def stop(self):
        self._stopping.set()
        if self.running:
            self.running.result(60)

    def finish(self, batch_id, skip_s=0):
        """Wait for the dispatcher to run out of work. Returns the lines in input order."""
        if skip_s:
            self.until(self.running.done, skip_s)
        self.running.result(90)
        assert self.batch(batch_id).unfinished == 0
        return self.lines(batch_id)

    def run(self, bodies, **options):
        batch_id = self.seed(bodies, **options)
        self.start()
        return self.finish(batch_id)

    def run_skipping_backoffs(self, bodies):
        """Backoffs are too long to wait out, and are skipped only while nothing is under way."""
        batch_id = self.seed(bodies)
        self.start(first_backoff_s=30)

        def ended():
            left = [row for row in self.rows(batch_id) if row.state <= State.CLAIMED]
            delays = [(row.not_before or 0) - time.time() for row in left]
            if left and min(delays) > 1 and all(row.state == State.PENDING for row in left):
                self.advance(max(delays) + 0.1)
            return not left

        self.until(ended)
        return self.finish(batch_id)

    def until(self, condition, skip_s=0):
        def holds():
            # One that has ended well may have done what the engine has yet to notice.
            if self.running and self.running.done() and self.running.exception():
                assert condition(), f"the dispatcher ended: {self.running.exception()!r}"
            value = condition()
            if skip_s and not value:
                self.advance(skip_s)
            return value

        return wait_until(holds, describe=lambda: str(self.status))

    def advance(self, seconds):
        """The database's clock cannot be advanced, so the delays that it counts are shortened."""
        self.clock.advance(seconds)
        delayed = update(Request).where(Request.not_before.is_not(None))
        with self.services.db.write() as session:
            session.execute(delayed.values(not_before=Request.not_before - seconds))

    def apply(self, text):
        live_contract(self.services).refresh()
        request = ApplyRequest(text=text, base_version=live_contract(self.services).version)
        versions.apply(self.services.db, LOCAL_CALLER, request)

    def change(self, batch_id, **columns):
        with self.services.db.write() as session:
            session.execute(update(Batch).where(Batch.id == batch_id).values(**columns))

    @property
    def sent(self):
        return [seen for seen in self.engine.requests if is_line(seen)]

    @property
    def open(self):
        return [seen for seen in self.engine.open if is_line(seen)]

    @property
    def backend(self):
        with self.services.db.read() as session:
            return session.scalars(select(Backend).where(Backend.name == self.name)).one()

    @property
    def status(self):
        return self.backend.status or {"reason": None, "warnings": [], "batch_reasons": {}}

    def batch(self, batch_id):
        with self.services.db.read() as session:
            return session.scalars(select(Batch).where(Batch.id == batch_id)).one()

    def rows(self, batch_id):
        number = self.batch(batch_id).number
        with self.services.db.read() as session:
            query = select(Request).where(Request.batch_number == number)
            return session.scalars(query.order_by(Request.position)).all()

    def attempts(self, batch_id):
        return [row.attempts for row in self.rows(batch_id)]

    def lines(self, batch_id):
        return [
            json.loads(line)
            for row in self.rows(batch_id)
            if row.segment is not None
            for line in self.services.storage.read_spans(
                segment_key(batch_id, row.segment), [(row.result_offset, row.result_length)]
            )
        ]

    def assert_answered(self, lines, bodies, path="/v1/chat/completions"):
        """Each line has what the engine says when nothing disturbs it."""
        assert [line["custom_id"] for line in lines] == [f"r{n}" for n in range(len(bodies))]
        for line, body in zip(lines, bodies, strict=True):
            assert line["error"] is None, line
            got, expected = line["response"]["body"], self.engine.answer(path, body)
            assert (got.get("choices"), got.get("usage")) == (
                expected["choices"],
                expected["usage"],
            )
