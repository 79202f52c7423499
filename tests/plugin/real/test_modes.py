"""Which engines are paced in full, by admission only, or not at all, and how that is told."""

from dataclasses import replace

import pytest
import vllm
from prometheus_client import REGISTRY
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import IterationStats, SchedulerStats

from slackwater_vllm.engine import needs
from slackwater_vllm.engine.metrics import StatLogger
from slackwater_vllm.engine.pieces import CUT_METHOD
from slackwater_vllm.engine.tracker import Tracker
from slackwater_vllm.report import VERSION
from tests.plugin.real.building import (
    HAS_OLD_RUNNER,
    HAS_QUEUE_LIMITS,
    RELEASE,
    Setup,
    build,
    config_for,
    stock_class,
)
from tests.plugin.real.engine import Engine
from tests.plugin.real.test_cases import both_schedulers, flood, planted
from tests.plugin.real.workloads import KINDS, RECURRENT


def published(name, **labels):
    return REGISTRY.get_sample_value(f"slackwater_plugin_{name}", {"engine": "0", **labels})


def is_published(reason):
    return published("info", version=VERSION, release=vllm.__version__, reason=reason) == 1


def is_stock(scheduler, setup):
    queue = scheduler.kv_cache_manager.block_pool.free_block_queue
    patched = any(map(callable, vars(queue).values()))
    return type(scheduler) is stock_class(setup) and not patched


@both_schedulers
def test_the_base_is_the_class_that_vllm_would_have_chosen(setup):
    assert type(build(setup)).__bases__[-1] is stock_class(setup)


@pytest.mark.parametrize("version", ["0.99.0+cpu", "0.1.dev1"])
def test_the_number_of_a_release_does_not_turn_it_off(version, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    assert Engine(Setup(), flood(3, answer_tokens=3)).run().in_full


@pytest.mark.parametrize(
    "kind", sorted(KINDS.keys() - {"connector", "unknown", "recurrent_drafts"})
)
def test_common_engines_are_paced_in_full(kind):
    assert not build(replace(Setup(), **KINDS[kind])).reason


@pytest.mark.parametrize("new_runner", [False, True][not HAS_OLD_RUNNER :])
def test_speculation_on_recurrent_state_needs_a_recent_new_runner(new_runner):
    engine = Engine(Setup(drafts=2, new_runner=new_runner, **RECURRENT), [])
    assert engine.in_full == (new_runner and RELEASE >= (0, 32))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"unknown_setting": True}, "from_a_later_release"),
        ({"connector": True}, "kv_transfer_config"),
        ({"groups": ("full", "local")}, "ChunkedLocalAttentionManager"),
        ({"drafts": 2, "drafter": "a_later_method"}, "speculation by a_later_method"),
        ({"drafts": 2, "drafter": "eagle", "whole_images": True}, "whole images"),
    ],
)
def test_any_other_engine_gets_admission_only_and_says_why(change, named):
    engine = Engine(Setup(**change), flood(3, answer_tokens=3)).run()
    assert engine.paces and not engine.in_full
    assert named in engine.scheduler.reason
    assert published("admission_only") == 1 and is_published(engine.scheduler.reason)


def test_a_scheduler_that_cannot_be_told_a_piece_gets_admission_only(monkeypatch):
    monkeypatch.delattr(Scheduler, CUT_METHOD)
    assert CUT_METHOD in Engine(Setup(), flood(3, answer_tokens=3)).run().scheduler.reason


@both_schedulers
@pytest.mark.parametrize(
    ("parallel", "reason"),
    [({"data_parallel_size": 2}, "step together"), ({"pipeline_parallel_size": 2}, "pipeline")],
)
def test_an_engine_that_cannot_be_paced_is_stock_and_says_so(setup, parallel, reason, log):
    config = config_for(setup)
    vars(config.parallel_config).update(parallel)
    assert is_stock(build(setup, config=config), setup)
    assert reason in log.text and vllm.__version__ in log.text


def test_the_api_server_does_not_take_independent_ranks_for_an_obstacle():
    config = config_for(Setup())
    vars(config.parallel_config).update(data_parallel_size=2)
    StatLogger(config)
    assert published("active") == -1


@pytest.mark.skipif(not HAS_QUEUE_LIMITS, reason="This release has no queue limits.")
def test_a_queue_limit_that_cannot_be_lifted_leaves_the_stock_scheduler():
    config = config_for(setup := Setup(queued_tokens=100))
    vars(config.parallel_config).update(_api_process_count=2)
    assert is_stock(build(setup, config=config), setup)


@both_schedulers
def test_what_is_missing_is_named_in_the_log_and_on_the_metrics_page(setup, monkeypatch, log):
    monkeypatch.delattr(Scheduler, "_preempt_request")
    assert is_stock(Engine(setup, flood(3, answer_tokens=3)).run().scheduler, setup)
    reason = f"it lacks {stock_class(setup).__name__}._preempt_request"
    assert reason in log.text and vllm.__version__ in log.text
    assert published("active") == 0 and is_published(reason)


def test_a_fault_at_the_start_leaves_the_stock_scheduler(monkeypatch, log):
    monkeypatch.setattr(Tracker, "__init__", planted)
    assert is_stock(Engine(Setup(), flood(8)).run().scheduler, Setup())
    assert "stock scheduler" in log.text
    assert published("active") == 0 and is_published("it failed to start")


def test_one_of_several_api_servers_does_not_take_silence_for_a_fault(monkeypatch):
    monkeypatch.setattr(needs, "api_servers", lambda _: 2)
    StatLogger(config_for(Setup())).record(SchedulerStats(), IterationStats())
    assert published("active") == -1
