"""The real dispatcher before engines that only count their requests, and the real `vllm-router`."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from bench.engine import H100
from bench.throughput.router import vllm_router
from slackwater_vllm.settings import KEY_VARIABLE, PluginSettings
from tests.doctor.test_doctor import examine
from tests.support.dispatching import Rig, chats, is_line
from tests.support.engine import SimEngine, chatting, error
from tests.support.servers import find_program

SMALL = replace(H100, max_sequences=8, step_seconds=0.02)
LONG = {"max_tokens": 1000, "ignore_eos": True}


def figure(rig, name):
    return rig.status.get("figures", {}).get(name)


def lines_at(*engines):
    return [sum(map(is_line, engine.open)) for engine in engines]


@pytest.mark.parametrize("name", ["sglang", "tgi"])
def test_work_fills_another_engine_without_a_priority_and_gives_way_to_chat(services, name):
    with SimEngine(SMALL, poses_as=name) as engine, Rig(services, engine) as rig:
        rig.apply("backends: {main: {max_num_seqs: 4}}")
        rig.seed(chats(2) + chats(50, **LONG))
        rig.start()
        rig.until(lambda: len(rig.open) == 3 and rig.status["reason"] == "engine_full")
        with chatting(engine.url, tokens=150):
            rig.until(lambda: rig.status["reason"] == "chat_active" and len(rig.open) <= 1)
        rig.until(lambda: len(rig.open) == 3, skip_s=0.5)
        assert (figure(rig, "sight"), rig.status["warnings"]) == ("load", [])
        assert (engine.priorities, rig.sent) == ({None}, engine.requests)
        said = examine(engine.url)[1]
    assert "counts its requests" in said and "vLLM" not in said


def test_an_unknown_server_has_as_many_requests_as_the_operator_states(services):
    with SimEngine(SMALL, poses_as="acme") as engine, Rig(services, engine) as rig:
        rig.seed(chats(50, **LONG))
        rig.start()
        rig.until(lambda: rig.open and rig.status["reason"] == "chat_unseen")
        assert "only in a header" in rig.status["warnings"][-1]
        rig.apply("backends: {main: {engine: other, open_requests: 5}}")
        rig.until(lambda: len(rig.open) == 5 and rig.status["reason"] == "stated_limit")
        assert (engine.priorities, rig.status["warnings"]) == ({10}, [])
        assert not any("priority" in seen.body for seen in engine.requests)


@pytest.mark.parametrize(
    ("card", "metrics"),
    [
        ({"owned_by": "proxy", "permission": None}, True),
        ({"owned_by": "test-model", "permission": None}, True),
        ({"owned_by": None, "permission": [{"id": "modelperm-1"}]}, False),
    ],
)
def test_vllm_is_known_by_its_other_signs_so_embeddings_get_a_priority_too(services, card, metrics):
    with SimEngine(card=card, metrics=metrics) as engine, Rig(services, engine) as rig:
        rig.run([{"model": "test-model", "input": "a"}], endpoint="/v1/embeddings")
        assert [seen.body["priority"] for seen in rig.sent] == [10]
        assert "OpenAI-compatible" not in examine(engine.url)[1]


def test_a_server_that_refuses_the_salt_is_asked_without(services):
    def strict(seen):
        return error(400, "Unrecognized argument: cache_salt") if b"salt" in seen.raw else None

    with SimEngine(poses_as="acme", intercept=strict) as engine, Rig(services, engine) as rig:
        rig.assert_answered(rig.run(bodies := chats(1)), bodies)
        assert ["cache_salt" in seen.body for seen in rig.sent] == [True, False]


def test_llamacpp_has_no_salt_so_it_is_told_not_to_use_its_cache(services):
    with SimEngine(poses_as="llamacpp") as engine, Rig(services, engine) as rig:
        rig.run(chats(1))
        assert [seen.body["cache_prompt"] for seen in rig.sent] == [False]


@contextmanager
def routed(services, folder, profile, *flags):
    with ExitStack() as stack:
        engines = [stack.enter_context(SimEngine(profile)) for _ in range(2)]
        urls, program = [engine.url for engine in engines], find_program("vllm-router")
        url = stack.enter_context(vllm_router(program, urls, folder, *flags))
        yield stack.enter_context(Rig(services, SimpleNamespace(url=url))), engines


@pytest.mark.scaled_out
def test_behind_the_router_work_fills_both_replicas_and_gives_way_to_chat(services, tmp_path):
    with routed(services, tmp_path, SMALL) as (rig, engines):
        rig.seed(chats(1000, max_tokens=40))
        rig.start()
        rig.until(lambda: min(lines_at(*engines)) >= 6)
        with chatting(rig.engine.url, tokens=150):
            rig.until(lambda: rig.status["reason"] == "chat_active" and sum(lines_at(*engines)) < 8)
        assert figure(rig, "sight") == "metrics"
        assert "This is a router, with 2 replicas" in examine(rig.engine.url)[1]


@pytest.mark.scaled_out
def test_a_router_that_counts_nothing_is_seen_through_to_its_replicas(services, tmp_path):
    with routed(services, tmp_path, SMALL, "--policy", "round_robin") as (rig, engines):
        rig.seed(chats(100, **LONG))
        rig.start()
        rig.until(lambda: min(lines_at(*engines)) >= 7)
        with chatting(rig.engine.url, tokens=150):
            rig.until(lambda: figure(rig, "chat_sequences") and sum(lines_at(*engines)) <= 2)
        assert (figure(rig, "sight"), rig.status["warnings"]) == ("metrics", [])


@pytest.mark.scaled_out
def test_with_the_plugin_every_replica_gets_the_bound_and_is_filled(
    services, tmp_path, monkeypatch
):
    monkeypatch.setenv(KEY_VARIABLE, "the operator's key")
    with routed(services, tmp_path, replace(SMALL, plugin=True)) as (rig, engines):
        rig.apply("bound: {slowdown: 1.1}")
        rig.seed(chats(200, **LONG))
        rig.start()
        rig.until(lambda: min(lines_at(*engines)) >= SMALL.max_sequences)
        assert {engine.live.core.pacer.settings for engine in engines} == {
            PluginSettings(slowdown=1.1)
        }


@pytest.mark.scaled_out
def test_embeddings_lose_their_priority_at_the_router_and_so_go_one_at_a_time(services, tmp_path):
    with routed(services, tmp_path, replace(SMALL, plugin=True)) as (rig, engines):
        for engine in engines:
            engine.stalls = is_line
        rig.seed([{"model": "test-model", "input": "a"}] * 20, endpoint="/v1/embeddings")
        rig.start()
        rig.until(lambda: rig.status["reason"] == "priority_dropped" and any(lines_at(*engines)))
        assert [seen.priority for replica in engines for seen in replica.open if is_line(seen)] == [
            None
        ]
