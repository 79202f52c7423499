"""The real dispatcher, in front of a simulated engine that has the plugin."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import httpx2
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from app.backends.pacing import Reason
from app.contract.document import RequestRules
from app.contract.guard import guard_body
from app.contract.policy import Policy
from app.http.errors import InvalidRequest
from bench.engine import H100, INSTANT, Engine, PluginEngine
from bench.throughput.router import vllm_router
from slackwater_vllm.report import BUCKET_SECONDS, METRIC_PREFIX, Mode
from slackwater_vllm.settings import KEY_VARIABLE, PluginSettings
from tests.doctor.test_doctor import examine
from tests.support.calls import chat
from tests.support.dispatching import Rig, chats, said
from tests.support.engine import SimEngine, chatting, error
from tests.support.servers import find_program
from tests.support.stack import free_port
from workers.engines.vllm.client import Client
from workers.engines.vllm.plugin_metrics import parse_plugin
from workers.engines.vllm.replicas import Replicas
from workers.governor.signals import EngineSample, Load, PluginSample
from workers.governor.work import Ending, Work
from workers.pacing import Pacing
from workers.pacing.choice import PLUGIN_STRICTER, PLUGIN_UNCONFIGURED

QUICK, SMALL = replace(INSTANT, plugin=True), replace(H100, plugin=True, max_sequences=4)
CHAT = "/v1/chat/completions"


@pytest.fixture
def key(monkeypatch):
    """The simulated engine and the dispatcher share this process, and so the key."""
    monkeypatch.setenv(KEY_VARIABLE, "the operator's key")


def sight(rig):
    return rig.status.get("figures", {}).get("sight")


def test_each_request_goes_once_and_as_it_was_written(services):
    bodies = chats(12, max_tokens=20) + chats(12, "seeded " * 200, seed=3)
    with SimEngine(SMALL, tokenize=False) as engine, Rig(services, engine) as rig:
        with chatting(engine.url, tokens=8):
            lines = rig.run(bodies)
        rig.assert_answered(lines, bodies)
        # Each has a connection of its own, so they can pass each other on the way.
        salt = rig.sent[0].body["cache_salt"]
        expected = [body | {"priority": 10, "cache_salt": salt} for body in bodies]
        assert sorted((seen.body for seen in rig.sent), key=expected.index) == expected
        others = {seen.headers["x-request-id"].split("-")[1] for seen in engine.requests}
        assert others <= {"batch", "settings"}
        assert (sight(rig), rig.status["warnings"]) == ("plugin", [])


@pytest.mark.parametrize("generates", [True, False])
def test_the_plugin_is_given_the_live_contract(services, generates, key):
    def refuse(seen):
        return error(404, "Not Found") if seen.path == "/v1/completions" and not generates else None

    with SimEngine(SMALL, intercept=refuse) as engine, Rig(services, engine) as rig:
        rig.seed(chats(200, max_tokens=200, ignore_eos=True))
        rig.start()
        rig.until(lambda: rig.open)
        rig.apply("bound: {slowdown: 1.1, tpot_seconds: 0.05}\nprefill: {slice_tokens: 64}")
        rig.until(lambda: engine.live.core.pacer.settings == PluginSettings(8, 1.1, None, 0.05, 64))
        assert not any(seen.disconnected for seen in rig.sent)


def test_time_held_in_the_engine_is_no_hang_and_no_timeout(services, key):
    bodies = chats(3, max_tokens=4)
    with SimEngine(SMALL) as engine, Rig(services, engine) as rig:
        rig.apply(
            "bound: {tpot_seconds: 0.001}\n"
            "classes: {batch: {priority: 10, limits: {timeout_seconds: 1.5}}}"
        )
        batch_id = rig.seed(bodies)
        engine.answer(CHAT, chat("hello", max_tokens=8, ignore_eos=True))
        with chatting(engine.url, tokens=8):
            rig.start(hang_s=2, reply_timeout_s=1.5)
            rig.until(lambda: rig.open and rig.status["reason"] == "chat_over_bound")
        # For longer than each of those deadlines, the engine steps and computes nothing.
        core = engine.live.core
        held_until = core.sample().plugin.schedules + 3000
        rig.until(lambda: core.sample().plugin.schedules > held_until)
        rig.apply("classes: {batch: {priority: 10}}")
        rig.assert_answered(rig.finish(batch_id), bodies)
        assert len(rig.sent) == len(bodies)
        assert rig.attempts(batch_id) == [0, 0, 0]


def test_a_request_that_runs_still_meets_its_timeout(services):
    with SimEngine(SMALL) as engine, Rig(services, engine) as rig:
        rig.apply("classes: {batch: {priority: 10, limits: {timeout_seconds: 0.5}}}")
        (line,) = rig.run(chats(1, max_tokens=5000, ignore_eos=True))
        assert line["error"]["code"] == "request_timeout"


def test_a_plugin_that_stops_leaves_the_batch_to_be_paced_from_outside(services, monkeypatch):
    bodies = chats(16, max_tokens=100, ignore_eos=True)
    with SimEngine(SMALL) as engine, Rig(services, engine) as rig:
        batch_id = rig.seed(bodies)
        rig.start()
        rig.until(lambda: rig.open)
        stopped = PluginSample(active=False, release="9.0.0", reason='it lacks "this"')
        monkeypatch.setattr(PluginEngine, "_plugin_sample", lambda _: stopped)
        rig.until(
            lambda: 'off in vLLM 9.0.0, because it lacks "this"' in "".join(rig.status["warnings"])
        )
        engine.slowness = 0.2
        rig.assert_answered(rig.finish(batch_id), bodies)
        assert rig.status["figures"]["sight"] == "metrics"
        assert set(rig.attempts(batch_id)) == {0}


def test_an_urgent_class_goes_ahead_and_the_other_keeps_its_share(services):
    long = {"max_tokens": 20, "ignore_eos": True}
    with SimEngine(SMALL) as engine, Rig(services, engine) as rig:
        rig.apply("classes: {batch: {priority: 10}, background: {priority: 20, min_share: 0.25}}")
        rig.seed(chats(300, "later", **long), queue_class="background")
        rig.seed(chats(300, "sooner", **long), queue_class="batch")
        rig.start()
        rig.until(lambda: len(rig.sent) - len(rig.open) >= 80)
        answered = [said(seen).split()[0] for seen in rig.sent if seen.ended_at]
        assert 0.12 < answered.count("later") / len(answered) < 0.35


def test_a_cancel_frees_the_engine(services):
    with SimEngine(SMALL) as engine, Rig(services, engine) as rig:
        batch_id = rig.seed(chats(50, max_tokens=5000, ignore_eos=True))
        rig.start()
        rig.until(lambda: len(rig.open) > SMALL.max_sequences)
        rig.change(batch_id, status="cancelling")
        rig.until(lambda: engine.live.core.sample().plugin.batch_requests == 0)


def test_users_cannot_send_settings():
    with pytest.raises(InvalidRequest, match="reserved"):
        guard_body(
            RequestRules(), "tenant", {"cache_salt": PluginSettings(slowdown=9).to_salt("key", 0)}
        )


def reading(**plugin):
    return EngineSample(
        0, 0, plugin=PluginSample(**{"active": True, "settings": PluginSettings(), **plugin})
    )


def works(count, precedence=10):
    return [Work(10, precedence=precedence, priority=precedence) for _ in range(count)]


def test_only_a_short_queue_is_kept_in_the_engine():
    pacing = Pacing(Policy())
    pacing.saw_metrics(0, reading(batch_served=100, batch_requests=120), 0)
    assert len(pacing.decide(0, works(500))) == 150
    assert pacing.status().reason is Reason.ENGINE_FULL
    assert len(pacing.decide(0, works(500, precedence=8))) == 150
    assert not pacing.decide(0, works(500, precedence=20))


@pytest.mark.parametrize(("counts", "most"), [((0, 0), 36), ((200, 0), 36), ((60, 2), 78)])
def test_behind_a_router_the_supply_grows_only_to_fill_a_replica(counts, most):
    pacing, sent = Pacing(Policy()), 0
    for second in range(10):
        load = Load(sum(counts), by_replica=counts)
        pacing.saw_metrics(second, reading(batch_served=10, batch_requests=100), second, load)
        sent += len(pacing.decide(second, works(500)))
    assert sent == most


def test_a_503_halves_the_supply():
    pacing, sent = Pacing(Policy()), works(8)
    pacing.saw_metrics(0, reading(mode=Mode.NO_CHAT), 0)
    pacing.decide(0, sent)
    pacing.ended(1, sent[0], Ending.OVERLOADED)
    assert not pacing.decide(2, works(8))
    assert (pacing.status().reason, pacing.status().limit) == (Reason.OVERLOADED, 4)


def test_nothing_is_sent_under_another_bound_and_in_the_end_it_paces_from_outside():
    pacing = Pacing(Policy(slowdown=1.1))
    pacing.saw_metrics(0, reading(), 0)
    assert pacing.by_plugin and not pacing.decide(0, works(1))
    assert pacing.settings_to_send == PluginSettings(slowdown=1.1)
    pacing.saw_metrics(11, reading(), 11)
    assert (pacing.by_plugin, pacing.warning) == (False, PLUGIN_UNCONFIGURED)
    pacing.saw_metrics(12, reading(settings=PluginSettings(slowdown=1.1)), 12)
    assert (pacing.by_plugin, pacing.warning) == (True, None)


def test_a_plugin_that_is_stricter_than_the_contract_is_used_with_a_warning():
    pacing = Pacing(Policy(slowdown=2.0, batch_priority=10))
    pacing.saw_metrics(0, reading(), 0)
    assert pacing.decide(0, works(1)) and pacing.warning is None
    pacing.saw_metrics(11, reading(), 11)
    assert (pacing.by_plugin, pacing.warning) == (True, PLUGIN_STRICTER)


def test_admission_only_is_a_warning_with_its_reason():
    pacing = Pacing(Policy())
    pacing.saw_metrics(0, reading(admission_only=True, release="9.0.0", reason="so"), 0)
    assert pacing.by_plugin and pacing.warning.endswith("start in vLLM 9.0.0, because so")


@pytest.mark.parametrize("limit", [{"max_queued_requests": 8}, {"max_queued_tokens": 80}], ids=str)
def test_requests_that_the_plugin_has_yet_to_report_leave_a_queue_limit_to_chat(limit):
    pacing = Pacing(Policy())
    pacing.saw_metrics(0, reading(**limit), 0)
    assert [len(pacing.decide(now, works(8))) for now in (0, 0.1, 0.3)] == [2, 0, 2]


@pytest.mark.scaled_out
def test_behind_a_router_a_replica_without_the_plugin_is_not_flooded(services, tmp_path):
    with (
        SimEngine(SMALL) as first,
        SimEngine(SMALL) as second,
        vllm_router(find_program("vllm-router"), [first.url, second.url], tmp_path) as url,
        Rig(services, SimpleNamespace(url=url)) as rig,
    ):
        # The router shows the page of one replica, and the other loses its plugin.
        hidden = (
            second if f"{first.live.started_at}" in httpx2.get(f"{url}/metrics").text else first
        )
        hidden.live.core = Engine(replace(SMALL, plugin=False))
        rig.start()
        rig.until(
            lambda: f"{hidden.url} does not have it" in "".join(rig.status.get("warnings", ()))
        )
        assert sight(rig) != "plugin"
        code, said = examine(url)
        assert code == 1 and "does not have it" in said


async def plugin_behind(url, shown, declared):
    async with Client(url) as client:
        (replicas := Replicas()).follow([client])
        return await replicas.plugin(shown, declared)


@pytest.mark.parametrize("declared", [False, True])
def test_a_replica_that_cannot_be_asked_has_the_plugin_only_if_that_is_declared(declared):
    shown, url = reading().plugin, f"http://127.0.0.1:{free_port()}"
    plugin = asyncio.run(plugin_behind(url, shown, declared))
    assert plugin == shown if declared else (plugin.active, url in plugin.reason) == (False, True)


def test_every_replica_that_can_be_asked_has_to_have_the_settings():
    with SimEngine(SMALL, api_key="secret") as engine:
        for slowdown, agree in ((1.25, True), (1.1, False)):
            shown = reading(settings=PluginSettings(slowdown=slowdown)).plugin
            plugin = asyncio.run(plugin_behind(engine.url, shown, False))
            assert (plugin.active, plugin.settings is not None) == (True, agree)


def test_replicas_with_and_without_the_plugin_do_not_make_it_flap():
    pacing, ways = Pacing(Policy()), []
    for second in range(60):
        pacing.saw_metrics(second, reading() if second % 2 else EngineSample(0, 0), second)
        ways.append(pacing.by_plugin)
    assert not any(ways)


def test_requests_without_a_priority_are_never_left_to_the_plugin():
    pacing = Pacing(Policy(batch_priority=None))
    pacing.saw_metrics(0, reading(), 0)
    assert not pacing.by_plugin


@pytest.mark.parametrize(("second", "active"), [(1, True), (0, False), (-1, None)])
def test_every_rank_has_to_pace(second, active):
    page = "".join(
        f'slackwater_plugin_active{{engine="{rank}"}} {state}\n'
        f'slackwater_plugin_batch_served{{engine="{rank}"}} 5\n'
        for rank, state in enumerate((1, second))
    )
    plugin = parse_plugin(page)
    assert (plugin.active, plugin.batch_served) == (active, 10 if active else 0)


def test_the_page_of_the_released_plugin_is_read():
    """It has fewer gauges and no `info`, and counters that have gone since."""
    made = {"labelnames": ["engine"], "registry": CollectorRegistry()}
    for name, value in {"active": 1, "batch_priority": 8, "slowdown": 1.25, "mode": 2}.items():
        Gauge(METRIC_PREFIX + name, "", **made).labels("0").set(value)
    stem = f"{METRIC_PREFIX}chat_ttft"
    Histogram(f"{stem}_seconds", "", buckets=BUCKET_SECONDS, **made).labels("0").observe(0.5)
    Counter(f"{stem}_alone_seconds", "", **made).labels("0").inc(0.25)
    plugin = parse_plugin(generate_latest(made["registry"]).decode())
    assert (plugin.mode, plugin.ttft.count, plugin.ttft.seconds) == (Mode.BESIDE_CHAT, 1, 0.5)
    pacing = Pacing(Policy())
    pacing.saw_metrics(0, EngineSample(0, 0, plugin=plugin), 0)
    assert pacing.by_plugin and pacing.decide(0, works(1))
