"""What random traffic cannot show, or meets too seldom."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
import vllm

from slackwater_vllm.engine.scheduler import REPORT_PREFIX
from slackwater_vllm.engine.tracker import Tracker
from slackwater_vllm.policy import Pacer
from slackwater_vllm.settings import Settings
from tests.plugin.real.building import Ask, Setup, build, config_for, stock_class
from tests.plugin.real.engine import Engine

both_schedulers = pytest.mark.parametrize("setup", [Setup(), Setup(True)], ids=["sync", "async"])


def flood(count, prompt_tokens=40, answer_tokens=60, **more):
    return [Ask(f"b{n}", (n,) * prompt_tokens, answer_tokens, 10, **more) for n in range(count)]


def reports(engine):
    return [
        json.loads(key.removeprefix(REPORT_PREFIX))
        for stats in engine.stats
        for key in stats.waiting_lora_adapters
    ]


def planted(*_):
    raise RuntimeError("planted")


@both_schedulers
def test_the_base_is_the_class_that_vllm_would_have_chosen(setup):
    assert type(build(setup)).__bases__[-1] is stock_class(setup)


@both_schedulers
@pytest.mark.parametrize(
    ("version", "parallel", "reason"),
    [
        ("0.15.1", {}, "this is 0.15.1"),
        ("0.99.0+cpu", {}, "this is 0.99.0"),
        ("dev", {}, "this is dev"),
        (vllm.__version__, {"data_parallel_size": 2}, "ranks step together"),
        (vllm.__version__, {"pipeline_parallel_size": 2}, "pipeline"),
    ],
)
def test_an_engine_that_cannot_be_paced_is_stock_and_says_so(
    setup, version, parallel, reason, monkeypatch, log
):
    monkeypatch.setattr(vllm, "__version__", version)
    config = config_for(setup)
    vars(config.parallel_config).update(parallel)
    engine = Engine(setup, flood(8, answer_tokens=3), config=config).run()
    assert not engine.paces
    assert reason in log.text
    assert engine.steps[0].total_num_scheduled_tokens == setup.tokens


def test_a_fault_at_the_start_leaves_the_stock_scheduler(monkeypatch, log):
    monkeypatch.setattr(Tracker, "__init__", planted)
    assert not Engine(Setup(), flood(8)).run().paces
    assert "stock scheduler" in log.text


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
def test_batch_work_leaves_the_prefix_cache_before_chat(setup, stock):
    turn, reply = Ask("turn", (99,) * 100), Ask("reply", (99,) * 110, at=500.0)
    asks = [turn, *flood(30, answer_tokens=4, at=100.0), reply]
    steps = Engine(setup, asks, stock).run().steps
    cached = {new.req_id: new.num_computed_tokens for s in steps for new in s.scheduled_new_reqs}
    assert cached["reply"] == (0 if stock else 96)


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
        asks.append(Ask("settings", (1,), 1, at=0.5, salt=Settings(100).to_salt()))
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
def test_the_last_report_is_current(setup):
    settings = Ask("settings", (1,), 1, 10, salt=Settings(9, 1.5).to_salt())
    told = reports(Engine(setup, [settings, *flood(3), Ask("chat", (99,) * 9, at=0.3)]).run())
    expected = {"active": 1, "batch_priority": 9, "slowdown": 1.5, "batch_requests": 0}
    assert told[-1]["gauges"].items() >= expected.items()
    assert sum(len(report["latencies"]["ttft"]) for report in told) == 1


def test_a_fault_is_reported(monkeypatch):
    monkeypatch.setattr(Pacer, "plan", planted)
    assert reports(Engine(Setup(), flood(3)).run())[-1]["gauges"] == {"active": 0}
