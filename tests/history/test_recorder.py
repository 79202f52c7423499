from bisect import bisect_left
from dataclasses import replace

import pytest

from app.backends.pacing import Sight
from app.contract.policy import Policy
from app.fleet import registry
from app.history import store
from app.history.percentiles import EDGES
from app.history.report import impact_report
from app.ledger import leases
from workers.dispatch.recorder import Recorder, Totals
from workers.governor import Governor
from workers.governor.signals import Latency


class Scripted:
    """A governor that reports what the test says, and the recorder that reads it."""

    def __init__(self, db):
        self.db, self.now, self.policy, self.output = db, 0.0, Policy(), Totals()
        self.ttft = self.tpot = Latency()
        self._status = Governor(self.policy).status()
        backend = registry.register(db, "a=http://a.invalid")
        self.recorder = Recorder(db, backend, self, self.output, lambda: self.now)

    def status(self):
        return self._status

    def latencies(self):
        return self.ttft, self.tpot

    async def run(self, seconds, reason="pacing", ttft=None, tpot=None, **status):
        """A latency is a pair: as it was, and as it would have been alone."""
        self._status = replace(self._status, **status)
        for _ in range(seconds):
            self.now += 1
            self.ttft = self.ttft.plus(*ttft) if ttft else self.ttft
            self.tpot = self.tpot.plus(*tpot, 20) if tpot else self.tpot
            await self.recorder.record(reason)

    async def impact(self):
        await self.recorder.record("pacing", last=True)
        with self.db.read() as session:
            return impact_report(session, "1h").total


@pytest.fixture
def backend(services):
    return Scripted(services.db)


@pytest.mark.both_stacks
async def test_chat_is_split_by_whether_the_engine_had_batch_work(backend):
    await backend.run(4, "no_work", ttft=(0.1, 0.1), tpot=(0.02, 0.02))
    await backend.run(6, "chat_active", ttft=(0.12, 0.1), tpot=(0.022, 0.02), open_sequences=3)
    backend.output.wasted_tokens = 500
    impact = await backend.impact()
    alone, beside = impact.chat_without_batch, impact.chat_with_batch
    assert (alone.seconds, alone.ttft_seconds, alone.tpot_seconds) == pytest.approx((4, 0.1, 0.02))
    assert (beside.seconds, beside.ttft_seconds) == pytest.approx((6, 0.12))
    assert (impact.ttft_slowdown, impact.tpot_slowdown) == pytest.approx((1.2, 1.1))
    assert (impact.wasted_tokens, impact.chat.estimated) == (500, True)
    assert [(one.code, one.seconds) for one in impact.reasons[:2]] == [
        ("chat_active", 6),
        ("idle", 4),
    ]


@pytest.mark.parametrize(
    ("policy", "ttft", "tpot", "within"),
    [
        (Policy(), (0.12, 0.1), (0.024, 0.02), 1),
        (Policy(), (0.13, 0.1), (0.02, 0.02), 0),
        (Policy(), (0.1, 0.1), (0.026, 0.02), 0),
        (Policy(tpot_seconds=0.015), (0.1, 0.1), (0.02, 0.02), 0),
        (Policy(slowdown=None, tpot_seconds=0.05), (9.0, 0.1), (0.04, 0.02), 1),
        (Policy(slowdown=None, ttft_seconds=0.5), (0.6, 0.6), (0.02, 0.02), 0),
    ],
)
async def test_every_bound_that_is_set_has_to_hold(backend, policy, ttft, tpot, within):
    backend.policy = policy
    await backend.run(3, ttft=ttft, tpot=tpot, open_sequences=1)
    assert (await backend.impact()).chat.within_bound == pytest.approx(within)


async def test_one_slow_chat_does_not_break_the_bound_and_a_run_of_them_does(backend):
    await backend.run(20, ttft=(0.11, 0.1), open_sequences=1)
    await backend.run(1, ttft=(0.2, 0.1))
    assert (await backend.impact()).chat.within_bound == pytest.approx(1)
    await backend.run(21, ttft=(0.2, 0.1))
    assert 0.5 < (await backend.impact()).chat.within_bound < 0.6


@pytest.mark.parametrize("sight", [Sight.GATEWAY, Sight.PLUGIN])
async def test_a_chat_timed_at_its_ends_is_no_estimate_and_its_verdict_stands(backend, sight):
    await backend.run(1, ttft=(0.2, 0.1), sight=sight, chat_sequences=1)
    await backend.run(4)
    await backend.run(3, chat_sequences=0)
    chat = (await backend.impact()).chat
    assert (chat.seconds, chat.estimated, chat.within_bound) == (5, False, 0)


async def test_the_plugin_s_verdict_owes_nothing_to_the_pacing_before_it(backend):
    await backend.run(5, tpot=(0.04, 0.02))
    await backend.run(5, tpot=(0.02, 0.02), sight=Sight.PLUGIN)
    assert (await backend.impact()).chat.within_bound == pytest.approx(0.5)


@pytest.mark.both_stacks
async def test_each_chat_that_the_plugin_timed_is_counted_once_under_its_load(backend):
    for seconds, chats, open_sequences in ((0.1, 30, 0), (0.4, 5, 1), (99, 1, 1)):
        buckets = [0.0] * len(EDGES)
        buckets[bisect_left(EDGES, seconds)] = chats
        backend.ttft += Latency(chats, chats * seconds, chats * seconds, tuple(buckets))
        await backend.run(2, sight=Sight.PLUGIN, open_sequences=open_sequences)
    impact = await backend.impact()
    alone, beside = impact.chat_without_batch, impact.chat_with_batch
    assert (alone.ttft_p95_seconds, beside.ttft_p50_seconds) == pytest.approx((0.1, 0.4), rel=0.1)
    assert (beside.ttft_p95_seconds, beside.tpot_p50_seconds) == (EDGES[-2], None)
    assert impact.chat.ttft_p95_seconds == pytest.approx(0.4, rel=0.1)


async def test_a_watcher_that_a_dispatcher_has_replaced_writes_nothing_more(backend):
    await backend.run(2, tpot=(0.02, 0.02))
    leases.acquire(backend.db, "a")
    await backend.run(3, tpot=(0.5, 0.5))
    assert (await backend.impact()).watched_seconds == 2


async def test_what_could_not_be_saved_is_saved_later_and_once(backend, monkeypatch, caplog):
    def refuse(*_):
        raise OSError("disk full")

    with monkeypatch.context() as broken:
        broken.setattr(store, "add", refuse)
        backend.output.wasted_tokens = 7
        await backend.run(3, open_sequences=1)
    await backend.run(2)
    impact = await backend.impact()
    assert (impact.wasted_tokens, impact.watched_seconds) == (7, 5)
    assert caplog.text.count("Could not save the history") == 1


async def test_time_in_which_the_process_was_frozen_is_not_made_up(backend):
    backend.now += 3000
    assert (await backend.impact()).watched_seconds == 15
