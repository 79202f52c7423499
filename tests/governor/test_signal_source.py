"""When the governor cannot see, it becomes more careful and says so."""

from dataclasses import replace

import pytest

from app.backends.pacing import Reason, Sight
from app.contract.policy import Policy
from bench.engine import H100
from bench.results import worst_slowdown
from bench.virtual import NoBatch, World, simulate
from bench.workloads import LARGE_BATCH, SMALL_BATCH, chat_workload
from tests.governor.watching import SMALL_GPU, Limited, watch
from workers.governor.signals import EngineSample, Load
from workers.governor.work import Ending, Start, Work
from workers.pacing import Pacing


def test_stale_metrics_stop_new_work_and_fresh_ones_bring_no_burst():
    sender = Limited(SMALL_BATCH)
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
    sender = Limited(LARGE_BATCH, metrics=False)
    world = World(H100, chats, sender, 60)
    seen = watch(world, sender)
    run = world.run()
    assert {moment.status.sight for moment in seen} == {Sight.TIMINGS}
    assert seen.mean_open(10, 20) > 3
    assert seen.mean_open(25, 35) < seen.mean_open(10, 20)
    assert worst_slowdown(run, simulate(H100, chats, NoBatch(), 60)) <= 1.25
    assert seen.mean_open(50, 60) >= 3


def test_a_page_that_never_shows_our_answers_is_another_replicas():
    governor = Pacing(Policy())
    for tick in range(100):
        now = tick / 10
        governor.saw_metrics(now, EngineSample(1, 0), now)
        for action in governor.decide(now, [Work(10)]):
            governor.ended(now + 0.05, action.work, Ending.DONE, 10, 10)
    assert governor.status().sight is Sight.REPLICAS


def test_an_overloaded_reply_halves_what_is_open_and_a_rejection_does_not():
    def open_after(ending):
        governor, running = Pacing(Policy(slowdown=None)), []
        for tick in range(1, 400):
            now = tick / 20
            governor.saw_metrics(now, None, now, Load(len(running)))
            if running:
                governor.ended(now, running.pop(0), ending if tick > 100 else Ending.DONE)
            offered = [Work(1, max_tokens=0) for _ in range(20 - len(running))]
            running += [a.work for a in governor.decide(now, offered) if isinstance(a, Start)]
        return len(running), governor.status().reason

    assert open_after(Ending.DROPPED)[0] == 20
    assert open_after(Ending.OVERLOADED) in [(0, Reason.OVERLOADED), (1, Reason.OVERLOADED)]


@pytest.mark.parametrize("seed", [1, 2])
def test_a_burst_of_unseen_chat_is_not_learned_as_our_own_cost(seed):
    chats = [replace(chat, at=chat.at + 20) for chat in chat_workload("steady", 15, seed, rate=12)]
    sender = Limited(LARGE_BATCH, metrics=False)
    simulate(H100, chats, sender, 40)
    costs = sender.governor.learned()["step_costs"]
    assert costs.step + 4 * costs.output == pytest.approx(H100.duration(0, 4, 4000), rel=0.15)
    assert costs.output > costs.step / 200
