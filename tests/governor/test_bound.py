"""The governor against the simulated engine, in virtual time: chat keeps its latency."""

from dataclasses import replace
from statistics import mean, mode, pstdev

import pytest

from app.backends.pacing import Reason, Sight
from app.contract.policy import Policy
from bench.engine import CPU, H100
from bench.results import worst_slowdown
from bench.virtual import Fixed, NoBatch, World, full_rate, simulate
from bench.workloads import (
    LARGE_BATCH,
    SMALL_BATCH,
    BatchShape,
    ChatRequest,
    chat_workload,
    lognormal,
)
from tests.governor.watching import SMALL_GPU, Limited, watch

pytestmark = [pytest.mark.slow, pytest.mark.simulation]

BOUND = 1.25
QUICK_CPU = replace(CPU, step_seconds=0.0216, prefill_token_seconds=0.0004)


@pytest.fixture(scope="module")
def full():
    return full_rate(H100, LARGE_BATCH, 120)


def slowed(profile, chats, sender, seconds):
    run = simulate(profile, chats, sender, seconds)
    return run, worst_slowdown(run, simulate(profile, chats, NoBatch(), seconds))


def test_priority_alone_breaks_the_bound():
    _, slowdown = slowed(H100, chat_workload("steady", 60), Fixed(LARGE_BATCH, 256), 60)
    assert slowdown > 3


@pytest.mark.parametrize("how", [{}, {"gateway": True}], ids=str)
def test_chat_that_never_stops(full, how):
    run, slowdown = slowed(H100, chat_workload("steady", 90), Limited(LARGE_BATCH, **how), 90)
    assert slowdown <= BOUND
    assert run.batch_rate / full > 0.13


@pytest.mark.parametrize("gateway", [False, True])
def test_chat_in_bursts(full, gateway):
    sender = Limited(LARGE_BATCH, gateway=gateway)
    run, slowdown = slowed(H100, chat_workload("bursty", 150), sender, 150)
    assert slowdown <= BOUND
    assert run.batch_rate / full > 0.25
    assert sender.governor.status().sight is Sight.METRICS


def test_a_new_governor_that_has_seen_only_full_steps_gives_way_to_the_first_chats():
    chats = chat_workload("bursty", 15)
    senders = Limited(LARGE_BATCH, gateway=True), NoBatch()
    run, alone = (simulate(H100, chats, sender, 15) for sender in senders)
    assert run.latency("tpot", 50) <= BOUND * alone.latency("tpot", 50)


def test_an_engine_without_chat_is_filled_but_for_the_reserve():
    sender = Limited(SMALL_BATCH)
    world = World(SMALL_GPU, [], sender, 60)
    seen = watch(world, sender)
    run = world.run()
    assert run.batch_rate / full_rate(SMALL_GPU, SMALL_BATCH, 60) > 0.85
    settled = seen.between(20, 60)
    assert max(moment.running for moment in settled) < SMALL_GPU.max_sequences
    assert not any(moment.waiting for moment in settled)


def test_kv_is_kept_in_reserve():
    profile = replace(H100, kv_tokens=40_000)
    sender = Limited(LARGE_BATCH)
    world = World(profile, [], sender, 40)
    seen = watch(world, sender)
    world.run()
    assert 0.7 < max(moment.kv_usage for moment in seen) < 0.93
    assert world.engine.counters.preemptions == 0


def test_an_absolute_bound_is_held_and_used(full):
    policy = Policy(slowdown=None, tpot_seconds=0.025)
    run = simulate(H100, chat_workload("steady", 60), Limited(LARGE_BATCH, policy), 60)
    assert 0.017 < run.latency("tpot", 95) <= 0.025
    assert run.batch_rate / full > 0.4


@pytest.mark.parametrize("bound", [{"tpot_seconds": 0.006}, {"ttft_seconds": 0.02}], ids=str)
def test_nothing_is_sent_when_chat_alone_breaks_an_absolute_bound(bound):
    sender = Limited(LARGE_BATCH, Policy(slowdown=None, **bound))
    world = World(H100, chat_workload("steady", 30), sender, 30)
    seen = watch(world, sender)
    world.run()
    statuses = [moment.status for moment in seen.between(10, 29)]
    assert {(s.reason, s.open_sequences) for s in statuses} == {(Reason.CHAT_OVER_BOUND, 0)}


def test_it_gives_way_within_5_seconds_and_is_back_within_30():
    chats = [replace(chat, at=chat.at + 20) for chat in chat_workload("light", 20, rate=4)]
    sender = Limited(SMALL_BATCH)
    world = World(SMALL_GPU, chats, sender, 70)
    seen = watch(world, sender)
    world.run()
    before = seen.mean_open(15, 20)
    assert before > 40
    assert max(moment.status.open_sequences for moment in seen.between(25, 38)) <= before * 0.65
    assert seen.mean_open(25, 38) <= before / 2
    assert seen.mean_open(65, 70) > 0.9 * before


def test_it_backs_off_when_chat_slows_at_the_same_rate_and_then_follows_the_new_speed():
    chats = chat_workload("steady", 200, rate=3)
    sender = Limited(LARGE_BATCH)
    world = World(H100, chats, sender, 200)
    world.clock.at(40, setattr, world.engine, "slowness", 2.0)
    seen = watch(world, sender)
    run = world.run()
    assert seen.mean_open(45, 50) < seen.mean_open(20, 40) / 2
    assert Reason.CHAT_SLOW in {moment.status.reason for moment in seen.between(40, 45)}
    assert seen.mean_open(150, 200) > seen.mean_open(20, 40) / 2

    alone = World(H100, chats, NoBatch(), 200)
    alone.clock.at(40, setattr, alone.engine, "slowness", 2.0)
    assert worst_slowdown(run.between(100, 200), alone.run().between(100, 200)) <= BOUND


def test_an_hour_of_chat_brings_no_creep_and_no_oscillation():
    # An H100 in slow motion, so that an hour has few steps.
    chats = chat_workload("steady", 3600, rate=0.4)
    sender = Limited(LARGE_BATCH)
    worlds = [World(H100, chats, arm, 3600) for arm in (sender, NoBatch())]
    for world in worlds:
        world.engine.slowness = 12
    seen = watch(worlds[0], sender, every=5)
    run, alone = (world.run() for world in worlds)
    for start in (0, 1200, 2400):
        assert worst_slowdown(*(r.between(start, start + 1200) for r in (run, alone))) <= BOUND
    assert seen.mean_open(2400, 3600) == pytest.approx(seen.mean_open(300, 1500), rel=0.15)
    counts = [moment.status.open_sequences for moment in seen.between(300, 3600)]
    assert pstdev(counts) < 0.4 * mean(counts)


def test_long_answers_end_between_bursts():
    batch = replace(LARGE_BATCH, output_scale=4)
    run, slowdown = slowed(H100, chat_workload("bursty", 150), Limited(batch), 150)
    assert slowdown <= BOUND
    assert len(run.finished) > 100


def test_long_conversations_keep_their_cached_prefixes():
    chats, sender = chat_workload("multi-turn", 300), Limited(LARGE_BATCH)
    seen = watch(world := World(H100, chats, sender, 300), sender)
    assert worst_slowdown(world.run(), simulate(H100, chats, NoBatch(), 300)) <= BOUND
    assert mode(moment.status.reason for moment in seen.between(150, 300)) is Reason.CHAT_PREFIXES


# A table of labels is answered in a few tokens, so many requests end between two readings.
LABELS = BatchShape(lambda rng: (2000, rng.randint(1, 9)))


def test_the_first_chats_are_spared_while_the_cost_of_short_answers_is_unknown():
    chats = [ChatRequest(at, 500, 150) for at in range(0, 30, 2)]
    run, alone = (simulate(H100, chats, sender, 32) for sender in (Limited(LABELS), NoBatch()))
    assert run.latency("tpot", 50) <= BOUND * alone.latency("tpot", 50)


@pytest.mark.parametrize("seed", range(3))
def test_short_requests_in_transit_do_not_hide_the_chats_that_end_a_lull(seed):
    lengths = BatchShape(lambda rng: (lognormal(rng, 6.7, 0.8, 8000), rng.randint(1, 9)))
    chats = chat_workload("bursty", 900, seed)
    run, slowdown = slowed(H100, chats, Limited(lengths, seed=seed), 900)
    assert slowdown <= BOUND
    assert run.batch_rate / full_rate(H100, lengths, 20) > 0.35


@pytest.mark.parametrize("sequence_s", [0.009, 0.013])
def test_where_one_request_is_too_many_few_chats_meet_one(sequence_s):
    profile = replace(QUICK_CPU, decode_sequence_seconds=sequence_s)
    chats = chat_workload("light", 900, 0, 0.5)
    run, slowdown = slowed(profile, chats, Limited(SMALL_BATCH), 900)
    assert slowdown <= BOUND
    assert run.batch_rate / full_rate(profile, SMALL_BATCH, 60) > 0.03


@pytest.mark.parametrize("seed", range(2))
def test_few_chats_wait_behind_prompts_that_outlast_their_own(seed):
    profile = replace(QUICK_CPU, decode_sequence_seconds=0.003)
    batch = BatchShape(lambda _: (256, 5))
    run, slowdown = slowed(profile, chat_workload("light", 1800, seed, 0.5), Limited(batch), 1800)
    assert slowdown <= BOUND
    assert run.batch_rate / full_rate(profile, batch, 60) > 0.02
