"""The plugin's policy in the simulated engine, in virtual time, under a flood with no service."""

import random
from dataclasses import replace

import pytest

from bench.engine import CPU, H100, Sequence
from bench.engine.sequence import State
from bench.results import percentile, worst_slowdown
from bench.virtual import Fixed, NoBatch, World, full_rate, simulate
from bench.workloads import LARGE_BATCH, SMALL_BATCH, ChatRequest, chat_workload
from slackwater_vllm.policy import NOTHING, BatchCandidate, Pacer, StepLoad
from slackwater_vllm.policy.bound import StepLimits
from slackwater_vllm.policy.costs import CostModel
from slackwater_vllm.policy.timing import ChatLatency
from slackwater_vllm.report import Mode
from slackwater_vllm.settings import PluginSettings

pytestmark = [pytest.mark.slow, pytest.mark.simulation]

BOUND = 1.25


def flooded(profile, chats, seconds, batch=LARGE_BATCH, settings=None):
    world = World(replace(profile, plugin=True), chats, Fixed(batch, 600), seconds)
    world.engine.pacer.configure(settings or PluginSettings())
    return world, world.run()


@pytest.fixture(scope="module")
def full():
    return full_rate(H100, LARGE_BATCH, 60)


@pytest.mark.parametrize(("chat", "harvest"), [("steady", 0.1), ("bursty", 0.55)])
def test_chat_keeps_its_bound_under_a_flood(full, chat, harvest):
    chats = chat_workload(chat, 60)
    _, run = flooded(H100, chats, 60)
    assert worst_slowdown(run, simulate(H100, chats, NoBatch(), 60)) <= BOUND
    assert run.batch_rate / full > harvest


def test_a_cpu_gives_about_half_beside_light_chat():
    rates = []
    for seed in (5, 6, 7):
        chats = chat_workload("light", 500, seed=seed)
        _, run = flooded(CPU, chats, 500, SMALL_BATCH)
        assert worst_slowdown(run, simulate(CPU, chats, NoBatch(), 500)) <= BOUND
        rates.append(run.batch_rate)
    assert sum(rates) / 3 / full_rate(CPU, SMALL_BATCH, 500) > 0.45


def test_an_engine_without_chat_is_filled():
    assert flooded(H100, [], 200)[1].batch_rate > 0.95 * full_rate(H100, LARGE_BATCH, 200)


def test_chats_that_each_follow_a_long_quiet_are_protected():
    chats = [ChatRequest(60.0 * n + n % 7 / 9, 96, 8) for n in range(1, 30)]
    _, run = flooded(CPU, chats, 1800, SMALL_BATCH)
    alone = simulate(CPU, chats, NoBatch(), 1800)
    # Nothing foretells the very first.
    assert worst_slowdown(run.between(100, 1800), alone.between(100, 1800)) <= BOUND


def test_the_engine_fills_again_once_chat_has_gone():
    world, run = flooded(CPU, chat_workload("light", 100), 400, SMALL_BATCH)
    assert world.engine.pacer.mode is Mode.NO_CHAT
    assert run.between(200, 400).batch_rate > 0.95 * full_rate(CPU, SMALL_BATCH, 400)


def test_an_absolute_bound_on_tpot_is_held_and_used(full):
    settings = PluginSettings(slowdown=None, tpot_seconds=0.025)
    _, run = flooded(H100, chat_workload("steady", 60), 60, settings=settings)
    assert 0.018 < run.latency("tpot", 95) <= 0.025
    assert run.batch_rate / full > 0.4


def test_an_absolute_bound_on_ttft_is_held_and_used():
    settings = PluginSettings(slowdown=None, ttft_seconds=0.45)
    _, run = flooded(CPU, chat_workload("light", 600), 600, SMALL_BATCH, settings)
    assert 0.3 < run.latency("ttft", 95) <= 0.45


@pytest.mark.parametrize("bound", [{"tpot_seconds": 0.006}, {"ttft_seconds": 0.02}], ids=str)
def test_nothing_runs_while_chat_alone_breaks_an_absolute_bound(bound):
    settings = PluginSettings(slowdown=None, **bound)
    world, run = flooded(H100, chat_workload("steady", 20), 20, settings=settings)
    assert world.engine.pacer.mode is Mode.CHAT_OVER_BOUND
    assert not run.between(5, 20).finished


def test_it_follows_an_engine_that_slows_down():
    chats = chat_workload("steady", 120, rate=2)
    worlds = [
        World(replace(H100, plugin=True), chats, sender, 120)
        for sender in (Fixed(LARGE_BATCH, 200), NoBatch())
    ]
    for world in worlds:
        world.clock.at(30, setattr, world.engine, "slowness", 2.0)
    assert worst_slowdown(*(world.run().between(32, 120) for world in worlds)) <= BOUND


def test_conversations_keep_their_cached_prefixes():
    profile, chats = replace(H100, kv_tokens=250_000), chat_workload("multi-turn", 150, rate=1)
    _, run = flooded(profile, chats, 150)
    alone = simulate(profile, chats, NoBatch(), 150)
    assert run.chat_cached_tokens > 0.97 * alone.chat_cached_tokens > 0


def test_what_it_takes_for_chat_alone_is_close_to_the_truth():
    chats = chat_workload("light", 400)
    world, _ = flooded(CPU, chats, 400, SMALL_BATCH)
    alone = simulate(CPU, chats, NoBatch(), 400)
    for name in ("ttft", "tpot"):
        samples = getattr(world.engine.pacer._bound, name)
        estimate = percentile([sample.seconds_alone for sample in samples], 50)
        assert estimate == pytest.approx(alone.latency(name, 50), rel=0.04)


def test_the_allowance_scales_what_a_step_may_be_stretched_by():
    def stretch(permille):
        bound = StepLimits(settings := PluginSettings(allowance_permille=permille))
        bound.tpot.append(ChatLatency(0.012, 0.01))
        bound.refresh(settings)
        return bound.stretch

    assert [stretch(500), stretch(1000), stretch(2000)] == pytest.approx([0.12, 0.24, 0.48])


def test_costs_are_learned_through_a_slow_start_and_stalls():
    costs, rng = CostModel(), random.Random(0)
    for number in range(3000):
        load = StepLoad(rng.randint(1, 100), rng.choice([0, 0, 64, 500]))
        seconds = (0.007 + 5e-5 * load.decode_tokens + 2e-5 * load.prefill_tokens) * rng.gauss(
            1, 0.05
        )
        costs.observe(load, True, seconds + 3.0 * (number % 500 == 0))
    assert costs.step(StepLoad(10)) == pytest.approx(0.0075, rel=0.05)
    assert costs.step(StepLoad(10, 400)) == pytest.approx(0.0155, rel=0.05)


def test_what_batch_work_costs_the_step_after_it_is_not_taken_for_chat_alone():
    pacer, now, chat, earlier = Pacer(0.0), 0.0, StepLoad(1), 0
    pacer.chat_arrived("chat", now, now, 1)
    waiting = [BatchCandidate(n, 1, 0, True) for n in range(32)]
    for _ in range(3000):
        tokens = pacer.plan(now, chat, waiting, 512).tokens
        pacer.step_began(now, chat, StepLoad(tokens), tokens, overlapped=False)
        now += 0.030 + 0.002 * tokens + 0.006 * bool(earlier and not tokens)
        pacer.step_ended(now)
        earlier = tokens
    assert 1.15 < now / 3000 / 0.030 <= BOUND


def test_a_prompt_that_cannot_be_cut_runs_but_rarely():
    pacer, now, busy = Pacer(0.0), 0.0, 0.0

    def step(chat, batch):
        nonlocal now
        pacer.step_began(now, chat, batch, int(batch.tokens > 0), overlapped=False)
        now += 0.005 + 1e-4 * chat.plus(batch).tokens
        pacer.step_ended(now)

    whole = BatchCandidate(None, 2000, 0, decodes=False, least_tokens=2000)
    for number in range(100):
        pacer.chat_arrived(number, now, now, 20)
        step(StepLoad(0, 20), NOTHING)
        pacer.chat_answered(number, now)
        pacer.chat_ended(number, now, 0)
        until = now + 1
        while now < until:
            began = now
            if pacer.plan(now, NOTHING, [whole], 8192).tokens == 2000:
                step(NOTHING, StepLoad(0, 2000))
                busy += now - began
            now += 0.005
    assert 0.01 < busy / now < 0.05


@pytest.mark.parametrize("seed", range(5))
def test_the_simulated_plugin_loses_no_sequence_and_no_block(seed):
    rng = random.Random(seed)
    profile = replace(H100, plugin=True, max_sequences=4, kv_tokens=320, max_step_tokens=48)
    world, sequences = World(profile, [], NoBatch(), 1000), []
    for number in range(150):
        lengths, at = (rng.randint(1, 120), rng.randint(0, 40)), rng.uniform(0, 6)
        sequences.append(Sequence(*lengths, rng.choice([0, 10, 10, 20]), ((number % 9, None),)))
        world.clock.at(at, world.submit, sequences[-1])
        if rng.random() < 0.2:
            world.clock.at(at + rng.random(), world.engine.abort, sequences[-1])
    world.run()
    assert {sequence.state for sequence in sequences} == {State.FINISHED, State.ABORTED}
    assert world.engine.counters.preemptions > 0
    assert world.engine.sample().kv_usage == 0
