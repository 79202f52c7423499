"""When the governor cannot see, it becomes more careful and says so."""

from dataclasses import replace

from app.backends.pacing import Reason, Sight
from app.contract.policy import Policy
from bench.engine import H100
from bench.virtual import Governed, World
from bench.workloads import LARGE_BATCH, SMALL_BATCH, chat_workload
from tests.governor.watching import SMALL_GPU, watch
from workers.governor import Governor
from workers.governor.signals import EngineSample
from workers.governor.work import Ending, Start, Work


def test_stale_metrics_stop_new_work_and_fresh_ones_bring_no_burst():
    sender = Governed(SMALL_BATCH)
    world = World(SMALL_GPU, chat_workload("steady", 30), sender, 30)
    world.clock.at(15, setattr, sender, "scrapes_fail", True)
    world.clock.at(22, setattr, sender, "scrapes_fail", False)
    seen = watch(world, sender, every=0.05)
    world.run()
    blind = [moment.status for moment in seen.between(16.2, 22)]
    assert {status.reason for status in blind} == {Reason.STALE_METRICS}
    assert blind[-1].open_sequences == 0
    usual = max(moment.status.open_sequences for moment in seen.between(5, 15))
    assert 0 < max(moment.status.open_sequences for moment in seen.between(22, 25)) <= usual + 1


def test_without_metrics_it_goes_by_its_own_timings():
    chats = [replace(chat, at=chat.at + 20) for chat in chat_workload("steady", 15, rate=12)]
    sender = Governed(LARGE_BATCH, metrics=False)
    world = World(H100, chats, sender, 60)
    seen = watch(world, sender)
    world.run()
    assert {moment.status.sight for moment in seen} == {Sight.TIMINGS}
    assert seen.mean_open(10, 20) > 4
    assert seen.mean_open(25, 35) < 1.5
    assert seen.mean_open(50, 60) > 4


def test_one_restart_is_not_replicas_but_alternating_pages_are():
    governor = Governor(Policy())

    def sight_after(now, started_at):
        governor.saw_metrics(now, EngineSample(0, 0, started_at=started_at), now)
        governor.decide(now, [])
        return governor.status().sight

    assert [sight_after(n / 10, at) for n, at in enumerate((1, 1, 2, 2))] == [Sight.METRICS] * 4
    assert [sight_after(1 + n / 10, at) for n, at in enumerate((1, 2))][-1] is Sight.REPLICAS


def test_a_page_that_never_shows_our_streams_is_another_replicas():
    governor, work = Governor(Policy()), Work(10, streams=True)
    for tick in range(60):
        now = tick / 10
        governor.saw_metrics(now, EngineSample(0, 0), now)
        governor.decide(now, [] if tick else [work])
        governor.saw_tokens(now + 0.01, work, 1)
    assert governor.status().sight is Sight.REPLICAS


def test_an_overloaded_reply_halves_what_is_open_and_a_rejection_does_not():
    def open_after(ending):
        governor, running = Governor(Policy(slowdown=None)), []
        for tick in range(1, 400):
            now = tick / 20
            governor.saw_metrics(now, EngineSample(0, 0), now)
            if running:
                governor.ended(now, running.pop(0), ending if tick > 60 else Ending.DONE)
            offered = [Work(1, max_tokens=0) for _ in range(20 - len(running))]
            running += [a.work for a in governor.decide(now, offered) if isinstance(a, Start)]
        return len(running), governor.status().reason

    assert open_after(Ending.DROPPED)[0] == 20
    assert open_after(Ending.OVERLOADED) in [(0, Reason.OVERLOADED), (1, Reason.OVERLOADED)]


def test_a_server_that_is_slow_to_give_its_metrics_is_asked_less_often_beside_chat():
    def interval(page_seconds):
        governor = Governor(Policy())
        for tick in range(100):
            governor.saw_metrics(tick / 10 + page_seconds, EngineSample(1, 0), tick / 10)
            governor.decide(tick / 10 + page_seconds, [])
        return governor.poll_interval

    assert 0.24 >= interval(0.02) > 3 * interval(0.005)
