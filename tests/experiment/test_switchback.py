"""Control windows on the simulated engine, in virtual time."""

import json
from dataclasses import replace

import pytest

from app.backends.pacing import Reason
from app.contract.policy import Policy
from app.experiment.blocks import TimedBy
from app.experiment.slowdown import measure
from bench.engine import H100
from bench.results import slowdown
from bench.virtual import Governed, NoBatch, World, simulate
from bench.workloads import LARGE_BATCH, SMALL_BATCH, chat_workload
from tests.governor.watching import SMALL_GPU, Limited, watch
from workers.experiment import Switchback

pytestmark = [pytest.mark.slow, pytest.mark.simulation]

# An engine in slow motion has fewer steps to simulate.
GPU = replace(SMALL_GPU, step_seconds=3 * H100.step_seconds, sleep_seconds=0.005)
# Otherwise the wait for steps so slow would itself put TTFT beyond the bound.
GPU = replace(GPU, asynchronous=False, arrival_seconds=0.05)


def world_with(seconds, rate=1, plugin=False, **how):
    chats = chat_workload("light", seconds, rate=rate)
    sender = Governed(SMALL_BATCH, **how)
    return World(replace(GPU, plugin=plugin), chats, sender, seconds), sender, chats


@pytest.mark.parametrize(
    ("how", "clock"),
    [
        ({}, TimedBy.METRICS),
        ({"gateway": True}, TimedBy.GATEWAY),
        ({"plugin": True}, TimedBy.PLUGIN),
    ],
)
def test_each_clock_finds_the_true_slowdown_and_says_what_it_cannot_see(how, clock):
    world, sender, chats = world_with(600, **how)
    sender.governor.proving = True
    run, alone = world.run(), simulate(GPU, chats, NoBatch(), 600)
    blocks, offset = sender.governor.finished, sender.unix_offset
    beside = [
        any(b.counts(at := c.at + offset) and b.into_control(at) is None for b in blocks)
        for c in chats
    ]
    for arm in (run, alone):
        arm.chats = [chat for chat, counts in zip(arm.chats, beside, strict=True) if counts]
    found = measure(blocks[1:])
    assert (found.clocks, found.ttft_p50 is None) == ([clock], clock is TimedBy.METRICS)
    assert found.tpot_p50.ratio == pytest.approx(slowdown(run, alone, "tpot", 50), abs=0.04)
    assert found.tpot_p50.low > 1
    if clock is TimedBy.PLUGIN:
        assert sender.wasted_tokens == 0


@pytest.mark.parametrize("plugin", [False, True])
def test_a_control_window_has_no_batch_tokens_in_it(plugin):
    world, sender, _ = world_with(200, plugin=plugin)
    run = world.run()
    assert len(sender.governor.finished) >= 2
    for block in sender.governor.finished:
        start = block.control_from - sender.unix_offset
        assert not run.between(start + block.settle_seconds, start + block.window_seconds).finished


def test_with_no_chat_no_window_is_taken():
    sender = Governed(SMALL_BATCH)
    world = World(GPU, [], sender, 100)
    seen = watch(world, sender)
    world.run()
    assert Reason.CONTROL_WINDOW not in {moment.status.reason for moment in seen}


@pytest.mark.parametrize("planted_at", [0, 900])
@pytest.mark.parametrize("plugin", [False, True])
def test_a_cost_that_no_counter_shows_is_found_and_mended_in_ten_minutes(plugin, planted_at):
    """While there is batch work in its steps, a chat's tokens take as long again on their way."""
    end = planted_at + 1200
    world, sender, chats = world_with(end, plugin=plugin, gateway=True)
    loaded, felt, tell, stepped = [], [], sender.chat, sender.stepped

    def note(step):
        loaded.append(any(sequence.priority for sequence in step.decoded))
        stepped(step)

    def slowed(event):
        if getattr(event, "tpot", None):
            share = sum(loaded[-event.tokens :]) / event.tokens * (world.clock.now > planted_at)
            event = replace(event, tpot=event.tpot * (1 + share))
            felt.append((world.clock.now, event.tpot))
        tell(event)

    sender.stepped, sender.chat = note, slowed
    world.run()

    def median(start, stop):
        tpots = sorted(tpot for at, tpot in felt if start < at < stop)
        return tpots[len(tpots) // 2]

    alone = simulate(GPU, chats, NoBatch(), end).latency("tpot", 50)
    assert median(planted_at + 5, planted_at + 45) > 1.6 * alone
    assert median(planted_at + 600, end) <= 1.25 * alone
    assert sender.governor.allowance.value < 0.5


def test_metrics_alone_find_and_mend_a_ttft_that_any_running_work_puts_beyond_the_bound():
    chats = chat_workload("light", 1200, rate=1)
    senders = Governed(LARGE_BATCH), Limited(LARGE_BATCH), NoBatch()
    measured, unmeasured, alone = (
        simulate(H100, chats, sender, 1200).between(600, 1200) for sender in senders
    )
    assert slowdown(measured, alone, "ttft", 50) <= 1.25 < slowdown(unmeasured, alone, "ttft", 50)
    assert {timed.latency for timed in senders[0].governor.timed} == {"tpot"}


def test_once_it_has_settled_it_costs_under_five_per_cent():
    def harvest(**how):
        world, _, _ = world_with(2400, **how)
        return world.run().between(1200, 2400).batch_rate

    assert harvest() > 0.95 * harvest(control_windows=False)


def test_the_allowance_survives_a_restart():
    before = Switchback(Policy())
    before.allowance.restart(100.0, 0.3)
    after = Switchback(Policy(), json.loads(json.dumps(before.learned())))
    assert (after.policy.allowance, after.allowance.since) == (0.3, 100.0)


def test_a_bound_that_comes_back_gets_the_allowance_that_it_had():
    world, sender, _ = world_with(40)
    governor = sender.governor
    world.clock.after(20, lambda: governor.allowance.restart(0, 0.3))
    world.clock.after(25, lambda: governor.follow(Policy(slowdown=2.0)))
    world.clock.after(30, lambda: governor.allowance.restart(0, 1.5))
    world.clock.after(35, lambda: governor.follow(Policy()))
    world.run()
    assert governor.allowance.value == 0.3


def test_rests_between_the_rare_readings_of_a_control_window_are_not_learned_as_steps():
    world, sender, _ = world_with(120)
    world.run()
    costs = sender.governor.learned()["step_costs"]
    assert costs.step == pytest.approx(GPU.step_seconds, rel=0.1)
    assert costs.output > GPU.decode_sequence_seconds / 2
