"""The real dispatcher on a thread, between a real ledger and the simulated engine."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from sqlalchemy import select, update

from app.access.caller import LOCAL_CALLER
from app.backends.models import Backend
from app.backends.repository import save_idle
from app.backends.status import BackendStatus
from app.contract import versions
from app.contract.live import live_contract
from app.contract.policy import Policy
from app.contract.schemas import ApplyRequest
from app.fleet.registry import register
from app.ledger.models import Batch, Request, segment_key
from tests.support.calls import chat
from tests.support.ledger import seed_batch
from tests.support.stack import wait_until
from workers.dispatch.dispatcher import dispatch
from workers.dispatch.timing import Timing
from workers.governor import Governor

BRISK = Timing(
    renewal=0.1, commit=0.02, refresh=0.05, linger=0.1, backoff=0.02, inquest=0.02, recheck=0.1
)


def chats(count, tag="line", **fields):
    return [chat(f"{tag} {n}", **{"max_tokens": 4, **fields}) for n in range(count)]


def is_line(seen):
    """A batch's own request, and not a probe or a slice."""
    return seen.headers.get("x-request-id", "").startswith("slackwater-batch")


def said(seen):
    return seen.body["messages"][0]["content"] if "messages" in seen.body else None


class Rig:
    def __init__(self, services, engine, name="main", credential=None):
        self.services, self.engine, self.name = services, engine, name
        register(services.db, f"{name}={engine.url}", credential)
        self._threads = ThreadPoolExecutor(1)
        self._stopping = threading.Event()
        self.turn = None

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
            # As the idle watch would have found. It saves each test the governor's first look.
            status, learned = BackendStatus(True, "no_work", ""), Governor(Policy()).learned()
            save_idle(
                self.services.db, self.backend, status, learned=learned | {"quiet_seconds": 60}
            )
        self.turn = self._threads.submit(
            dispatch, self.services, self.name, self._stopping.is_set, replace(BRISK, **timing)
        )

    def stop(self):
        self._stopping.set()
        if self.turn:
            self.turn.result(60)

    def finish(self, batch_id):
        """Wait for the dispatcher to run out of work. Returns the lines in input order."""
        self.turn.result(90)
        assert self.batch(batch_id).unfinished == 0
        return self.lines(batch_id)

    def run(self, bodies, **options):
        batch_id = self.seed(bodies, **options)
        self.start()
        return self.finish(batch_id)

    def until(self, condition):
        def holds():
            value = condition()
            assert value or not self.turn.done(), f"the turn ended: {self.turn.exception()!r}"
            return value

        return wait_until(holds, describe=lambda: str(self.status))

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
