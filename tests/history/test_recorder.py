import time
from dataclasses import replace

import pytest

from app.backends.pacing import Reason, Sight
from app.contract.measurements import HARVEST, TTFT
from app.contract.policy import Policy
from app.experiment.blocks import Timed
from app.fleet import registry
from app.history import store
from app.history.percentiles import EDGES
from app.history.report import impact_report
from app.ledger import leases
from tests.support.history import blocks
from workers.dispatch.recorder import Recorder, Totals
from workers.experiment.allowance import Allowance
from workers.pacing import Pacing


class Scripted:
    """A governor that reports what the test says, and the recorder that reads it."""

    def __init__(self, db):
        self.db, self.now, self.timed, self.finished = db, 0.0, [], []
        self._status = replace(Pacing(Policy()).status(), sight=Sight.METRICS)
        self.allowance = Allowance(1.0, 0.0, [])
        backend = registry.register(db, "a=http://a.invalid")
        self.recorder = Recorder(db, backend, self, Totals(), lambda: self.now)

    def status(self):
        return self._status

    async def run(self, seconds, reason="pacing", ttft=None, chats=1, is_up=True, **status):
        self._status = replace(self._status, reason=Reason(reason), **status)
        for _ in range(seconds):
            self.now += 1
            self.timed += [Timed(self.now, "ttft", ttft, chats)] if ttft else []
            await self.recorder.record(reason, is_up=is_up)

    async def impact(self):
        await self.recorder.record("pacing", last=True)
        with self.db.read() as session:
            return impact_report(session, "1h").backends[0]


@pytest.fixture
def backend(services):
    return Scripted(services.db)


@pytest.mark.both_stacks
async def test_each_chat_is_counted_once_under_its_load(backend):
    await backend.run(4, "no_work", ttft=0.1, chats=10, chat_sequences=1)
    await backend.run(5, "chat_active", ttft=0.4, open_sequences=3)
    await backend.run(1, "chat_active", ttft=99)
    impact = await backend.impact()
    alone, beside = impact.chat_without_batch, impact.chat_with_batch
    assert (alone.seconds, alone.ttft_seconds, beside.seconds) == pytest.approx((4, 0.1, 6))
    assert (alone.ttft_p95_seconds, beside.ttft_p50_seconds) == pytest.approx((0.1, 0.4), rel=0.1)
    assert (beside.ttft_p95_seconds, beside.tpot_p50_seconds) == (EDGES[-2], None)
    reasons = [(reason.code, reason.seconds) for reason in impact.reasons[:2]]
    assert reasons == [("chat_active", 6), ("idle", 4)]


async def test_time_is_spare_only_while_the_engine_is_seen_to_have_no_chat(backend):
    await backend.run(9)
    await backend.run(2, is_up=False)
    await backend.run(2, chat_sequences=1)
    await backend.run(2, chat_sequences=0, sight=Sight.TIMINGS)
    assert (await backend.impact()).spare_hours == pytest.approx(9 / 3600)


async def test_a_contract_is_not_judged_by_its_control_windows(backend):
    await backend.run(2, "chat_active", ttft=0.4, open_sequences=3)
    figures = backend.recorder.contract_figures(tokens_per_second=50)
    assert (figures[HARVEST], figures[TTFT]) == (50, 0.4)
    await backend.run(2, "control_window", ttft=0.1, open_sequences=0)
    assert backend.recorder.contract_figures(tokens_per_second=0) == {}


async def test_a_watcher_that_a_dispatcher_has_replaced_writes_nothing_more(backend):
    await backend.run(2, chat_sequences=1)
    leases.acquire(backend.db, "a")
    await backend.run(3)
    assert (await backend.impact()).watched_seconds == 2


async def test_what_could_not_be_saved_is_saved_later_and_once(backend, monkeypatch, caplog):
    def refuse(*_):
        raise OSError("disk full")

    with monkeypatch.context() as broken:
        broken.setattr(store, "add", refuse)
        backend.finished += blocks(7, 1.1, start=time.time() - 200)
        await backend.run(3, open_sequences=1)
    await backend.run(2)
    impact = await backend.impact()
    assert (impact.slowdown.blocks, impact.watched_seconds) == (7, 5)
    assert caplog.text.count("Could not save the history") == 1


async def test_time_in_which_the_process_was_frozen_is_not_made_up(backend):
    backend.now += 3000
    assert (await backend.impact()).watched_seconds == 15
