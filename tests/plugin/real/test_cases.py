"""What random traffic cannot show, or meets too seldom."""

from dataclasses import replace
from itertools import pairwise
from statistics import median, quantiles

import pytest

from slackwater_vllm.policy import Pacer
from slackwater_vllm.settings import SALT_PREFIX, PluginSettings
from tests.plugin.real.building import HAS_PAUSE, HAS_QUEUE_LIMITS, KEY, RELEASE, Ask, Setup
from tests.plugin.real.engine import Engine

both_schedulers = pytest.mark.parametrize("setup", [Setup(), Setup(True)], ids=["sync", "async"])

GROUPS = [("full",), ("full", "window", "window"), ("full", "recurrent")]


def flood(count, prompt_tokens=40, answer_tokens=60, **more):
    return [Ask(f"b{n}", (n,) * prompt_tokens, answer_tokens, 10, **more) for n in range(count)]


def told(**settings):
    return Ask("settings", (1,), 1, 10, settings=PluginSettings(**settings))


def pieces(engine, name):
    return [s.num_scheduled_tokens[name] for s in engine.steps if name in s.num_scheduled_tokens]


def cached_tokens(engine):
    return {n.req_id: n.num_computed_tokens for s in engine.steps for n in s.scheduled_new_reqs}


def planted(*_):
    raise RuntimeError("planted")


@both_schedulers
@pytest.mark.parametrize("change", [{"slots": 2}, {"blocks": 12}, {"adapters": 1}], ids=str)
def test_a_chat_starts_in_the_first_step_after_it_arrives(setup, change):
    adapters = change.get("adapters", 0)
    chat = Ask("chat", (99,) * 120, at=0.4, adapter=2 * adapters)
    engine = Engine(replace(setup, **change), [*flood(12, adapter=adapters), chat])
    while "chat" not in engine.scheduler.requests:
        engine.step()
    assert "chat" in engine.steps[-1].num_scheduled_tokens
    assert engine.steps[-1].preempted_req_ids
    engine.run()


@both_schedulers
def test_batch_work_sits_steps_out_and_keeps_its_kv(setup):
    asks = [*flood(4), Ask("chat", (99,) * 40, 30, at=0.4)]
    steps = Engine(setup, asks).run().steps
    beside = [step.num_scheduled_tokens for step in steps if "chat" in step.num_scheduled_tokens]
    assert list(beside[0]) == ["chat"]
    assert any(len(step) > 1 for step in beside)
    assert not any(step.preempted_req_ids for step in steps)


@both_schedulers
def test_a_request_that_sat_a_step_out_comes_back_without_drafts(setup):
    asks = [*flood(4), Ask("chat", (99,) * 40, 60, at=0.2)]
    steps = Engine(replace(setup, drafts=3), asks).run().steps
    pairs = list(pairwise(step for step in steps if step.num_scheduled_tokens))
    assert any(step.scheduled_spec_decode_tokens for step in steps)
    for before, step in pairs:
        returning = set(step.scheduled_cached_reqs.req_ids) - set(before.num_scheduled_tokens)
        assert not returning & set(step.scheduled_spec_decode_tokens)


@both_schedulers
@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("groups", GROUPS, ids="+".join)
def test_batch_work_leaves_the_prefix_cache_before_chat(setup, stock, groups):
    turn, reply = Ask("turn", (99,) * 100), Ask("reply", (99,) * 110, at=500.0)
    asks = [turn, *flood(30, 200, answer_tokens=4, at=100.0), reply]
    setup = replace(setup, groups=groups, blocks=40 * len(groups))
    assert cached_tokens(Engine(setup, asks, stock=stock).run())["reply"] == (0 if stock else 96)


def test_between_chats_only_one_step_is_in_flight():
    engine = Engine(Setup(asynchronous=True), [Ask("chat", (99,)), *flood(6, at=1.0)])
    while engine.now < 1.0 or engine.scheduler.requests:
        engine.step()
        busy = [step for step, *_ in engine.in_flight if step.total_num_scheduled_tokens]
        assert engine.now < 1.0 or engine.now > 10.0 or len(busy) < 2
        assert not (1.0 < engine.now < 10.0 and busy and engine.scheduler.has_requests())


@pytest.mark.parametrize("cause", ["fault", "settings"])
def test_held_adapters_do_not_overfill_a_step_when_holding_ends(cause, monkeypatch):
    asks = [*flood(3, adapter=1), Ask("chat", (99,) * 20, 60, at=0.3, adapter=2)]
    if cause == "settings":
        asks.append(Ask("settings", (1,), 1, at=0.5, settings=PluginSettings(100)))
    engine = Engine(Setup(adapters=1), asks)
    while engine.now < 0.45:
        engine.step()
    if cause == "fault":
        monkeypatch.setattr(Pacer, "plan", planted)
    engine.run()


@both_schedulers
@pytest.mark.parametrize("priority", [0, 8], ids=["chat", "batch"])
def test_an_image_does_not_wait_for_ever_behind_one_that_is_half_read(setup, priority):
    held = Ask("held", (1,) * 300, priority=12, images=((0, 290),))
    urgent = Ask("urgent", (2,) * 300, priority=priority, at=0.05, images=((5, 290),))
    Engine(replace(setup, image_tokens=300, tokens=32, blocks=80), [held, urgent]).run()


@both_schedulers
@pytest.mark.parametrize("groups", GROUPS, ids="+".join)
def test_beside_conversations_batch_work_holds_a_quarter_of_all_groups(setup, groups):
    turns = [Ask(f"c{n}", (99,) * (64 + 32 * n), 2, at=0.3 * n) for n in range(12)]
    setup = replace(setup, groups=groups, blocks=200, slots=32)
    engine = Engine(setup, [*turns, *flood(20, 100, 30, at=3.0)])
    pool, most = engine.scheduler.kv_cache_manager.block_pool, 0
    while engine.now < 12:
        engine.step()
        if not engine.scheduler.tracker.chats:
            most = max(most, setup.blocks - pool.get_num_free_blocks())
        if engine.now > 4 and not engine.scheduler.requests:
            break
    assert 0.05 < most / setup.blocks < 0.3


@both_schedulers
def test_beside_chat_no_image_is_cut_that_has_to_be_read_whole(setup):
    asks = [Ask(f"b{n}", (n,) * 120, 1, 10, 0.2, images=((n, 50), (n + 50, 50))) for n in range(10)]
    setup = replace(setup, image_tokens=100, whole_images=True)
    engine = Engine(setup, [Ask("chat", (99,), 200), *asks]).run()
    assert engine.in_full
    # The runner checks the cuts. This shows that there were some to check.
    assert all(len(pieces(engine, ask.name)) > 1 for ask in asks)


@both_schedulers
def test_a_cached_prompt_with_one_token_left_runs_under_speculation(setup):
    asks = [Ask(f"b{n}", (1,) * 33, 2, 10, at=n) for n in range(2)]
    assert cached_tokens(Engine(replace(setup, drafts=3), asks).run())["b1"] == 32


@both_schedulers
@pytest.mark.parametrize("policy", ["fcfs", "priority"] if RELEASE >= (0, 32) else ["fcfs"])
def test_a_batch_prompt_that_is_loading_does_not_keep_a_chat_out(setup, policy):
    """By priority, an older stock scheduler hangs on this too."""
    asks = [Ask("b", (1,) * 2400, 2, 10, offloaded=2384), Ask("chat", (2,) * 2000, 2, at=0.002)]
    setup = replace(setup, connector=True, policy=policy, blocks=256, tokens=2048)
    assert Engine(setup, asks).run().token_times["chat"][0] < 1


@both_schedulers
def test_with_a_connector_a_chat_preempts_only_what_it_needs(setup):
    # The bound is so loose that only the blocks are a reason to preempt.
    asks = [told(slowdown=100.0), *flood(30, 33, 14), Ask("chat", (99,) * 200, 1, at=0.3)]
    engine = Engine(replace(setup, connector=True, slots=32, blocks=96, tokens=2048), asks).run()
    assert 0 < sum(len(step.preempted_req_ids) for step in engine.steps) <= 5


@both_schedulers
@pytest.mark.skipif(not HAS_PAUSE, reason="This release cannot pause its scheduler.")
@pytest.mark.parametrize("more", [{}, {"connector": True}], ids=str)
def test_a_pause_drains_batch_work_though_a_chat_is_queued(setup, more):
    asks = [*flood(12), Ask("chat", (99,), at=0.31)]
    engine = Engine(replace(setup, blocks=80, **more), asks, [(0.3, "PAUSED_NEW", 0.1)]).run()
    assert engine.token_times["b0"][-1] < engine.token_times["chat"][0] < 3


@both_schedulers
@pytest.mark.skipif(not HAS_QUEUE_LIMITS, reason="This release has no queue limits.")
@pytest.mark.parametrize("limit", [{"queued_requests": 8}, {"queued_tokens": 3000}], ids=str)
def test_held_batch_work_gets_no_chat_refused(setup, limit):
    chats = [Ask(f"c{n}", (99,) * 9, 20, at=0.1 + 0.2 * n) for n in range(10)]
    engine = Engine(replace(setup, blocks=200, **limit), [*flood(8, 400, 4), *chats]).run()
    assert not engine.api.refused
    assert engine.token_times["b7"][0] > chats[3].at


@both_schedulers
@pytest.mark.parametrize(("longest_short", "most"), [(None, 24), (200, 100)])
def test_the_contract_sets_the_largest_piece_of_a_long_prompt(setup, longest_short, most):
    asks = [told(slice_tokens=24, long_prompt_tokens=longest_short), *flood(6, 100, 2)]
    engine = Engine(setup, asks).run()
    assert max(max(pieces(engine, f"b{n}")) for n in range(6)) == most


@pytest.mark.parametrize("more", [{}, {"unknown_setting": True}], ids=str)
@pytest.mark.parametrize(("seconds", "least", "most"), [(0, 0, 0), (0.1, 1, 35), (100, 40, 40)])
def test_short_prompts_pass_a_long_one_for_the_contract_s_time(more, seconds, least, most):
    long, short = Ask("long", (99,) * 600, 1, 10), flood(40, 60, 1, at=1e-6)
    asks = [
        replace(told(passing_seconds=seconds), priority=8),
        long,
        *short,
    ]
    times = Engine(Setup(blocks=200, **more), asks).run().token_times
    assert least <= sum(times[ask.name][0] < times["long"][0] for ask in short) <= most


def test_a_short_prompt_does_not_pass_a_more_urgent_one():
    engine = Engine(Setup(blocks=200), [Ask("long", (99,) * 600, 1, 8), *flood(5, 9, 1)]).run()
    assert engine.token_times["long"][0] <= engine.token_times["b0"][0]


@pytest.mark.parametrize(
    "salt",
    [
        PluginSettings(100, 50.0).to_salt("a guess", 0.0),
        PluginSettings(100, 50.0).to_salt("", 0.0),
        PluginSettings(1, 1.0, 1e-6, 1e-6, 1).to_salt("a guess", 0.0),
        PluginSettings(100, 50.0).to_salt(KEY, -1.0),
        SALT_PREFIX + "100,50.0,0,0",
    ],
)
def test_a_caller_cannot_change_the_settings(salt):
    engine = Engine(Setup(), [told(slowdown=1.1), Ask("caller", (1,), at=0.1, salt=salt)]).run()
    assert engine.scheduler.tracker.pacer.settings == PluginSettings(slowdown=1.1)


@both_schedulers
@pytest.mark.parametrize(("admission_only", "answers"), [(False, 150), (True, 30)])
def test_chat_keeps_its_bound_in_either_mode(setup, admission_only, answers):
    """The steps are vLLM's, and their times are made up."""
    chats = [Ask(f"c{n}", (99, n) * 50, 30, at=0.6 * n + n % 7 / 20) for n in range(40)]
    setup = replace(setup, slots=64, blocks=600, tokens=512, unknown_setting=admission_only)

    def latencies(engine):
        while not {chat.name for chat in chats} <= engine.ended:
            engine.step()
        times = [(chat.at, engine.token_times[chat.name]) for chat in chats]
        ttft, tpot = [t[0] - at for at, t in times], [t[-1] - t[0] for _, t in times]
        return [median(ttft), median(tpot), quantiles(tpot, n=20)[-1]]

    ours = Engine(setup, [*chats, *flood(2 * answers + 100, 60, 20, at=1.0)])
    for beside, alone in zip(
        latencies(ours), latencies(Engine(setup, chats, stock=True)), strict=True
    ):
        assert beside / alone <= 1.25
    assert len(ours.ended) > len(chats) + answers


@both_schedulers
def test_the_last_report_is_current(setup):
    asks = [told(batch_priority=9, slowdown=1.5), *flood(3), Ask("chat", (99,) * 9, at=0.3)]
    reports = Engine(setup, asks).run().api.reports
    expected = {"active": 1, "batch_priority": 9, "slowdown": 1.5, "batch_requests": 0}
    assert reports[-1]["gauges"].items() >= expected.items()
    assert sum(len(report["latencies"]["ttft"]) for report in reports) == 1


def test_a_fault_is_reported(monkeypatch):
    monkeypatch.setattr(Pacer, "plan", planted)
    report = Engine(Setup(), flood(3)).run().api.reports[-1]
    assert (report["gauges"], report["reason"]) == ({"active": 0}, "it failed (RuntimeError)")
