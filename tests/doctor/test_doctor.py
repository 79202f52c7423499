from dataclasses import replace

import pytest
from click.testing import CliRunner

from bench.engine import CPU
from tests.support.engine import SimEngine
from tests.support.stack import wait_until
from workers.cli.doctor import doctor
from workers.governor.signals import PluginSample

SMALL = replace(CPU, max_sequences=6, step_seconds=0.02, decode_sequence_seconds=0)


def examine(url, *flags, key=None):
    environment = {"SLACKWATER_BACKEND_API_KEY": key}
    result = CliRunner().invoke(
        doctor, ["--backend", url, *flags], env=environment, catch_exceptions=False
    )
    return result.exit_code, " ".join(result.output.split())


def test_a_healthy_backend_passes_without_running_the_model():
    with SimEngine() as engine:
        code, said = examine(f"{engine.url}/v1")
    assert (code, engine.requests) == (0, [])
    assert "serves test-model" in said and "Prefix caching is on" in said
    assert "warning" not in said


def test_an_absent_plugin_is_a_note_with_the_way_to_add_it():
    with SimEngine() as engine:
        said = examine(engine.url)[1]
    assert "note Slackwater's plugin is absent" in said
    assert "pip install ./plugin" in said and "--scheduler-cls slackwater_vllm.Scheduler" in said


def test_with_the_plugin_nothing_is_asked_for_that_only_pacing_from_outside_needs():
    profile = replace(SMALL, plugin=True, priority_scheduling=False, prefix_caching=False)
    with SimEngine(profile) as engine:
        before = examine(engine.url)[1]
        assert "note Slackwater's plugin is loaded" in before and engine.requests == []
        code, probed = examine(engine.url, "--probe")
        after = examine(engine.url)[1]
    assert (code, [seen.body["max_tokens"] for seen in engine.requests]) == (0, [1])
    assert "did not fill the engine" in probed and "fills every slot" not in probed
    for said in (probed, after):
        assert "ok Slackwater's plugin is active" in said and "Fix:" not in said
    for advice in ("warning", "--probe", "--scheduling-policy"):
        assert advice not in before + probed + after


def test_a_plugin_that_has_stopped_is_a_problem_and_the_other_advice_is_back(monkeypatch):
    with SimEngine(replace(SMALL, plugin=True), tokenize=False) as engine:
        stopped = PluginSample(active=False, release="9.0.0", reason="it lacks a part")
        monkeypatch.setattr(engine.live.core, "_plugin_sample", lambda: stopped)
        code, said = examine(engine.url)
    assert code == 1
    assert "problem Slackwater's plugin is off in vLLM 9.0.0, because it lacks a part" in said
    assert "Let it through" in said


def test_a_backend_that_is_down_is_a_problem():
    with SimEngine() as engine:
        assert "lists no model (HTTP 404)" in examine(f"{engine.url}/wrong")[1]
    code, said = examine(engine.url)
    assert code == 1 and "does not answer" in said


def test_a_backend_s_words_cannot_steer_the_terminal():
    with SimEngine(model="bell\a\x1b]0;title") as engine:
        assert "serves bell\\x07\\x1b]0;title" in examine(engine.url)[1]


def test_a_missing_key_is_told_from_a_wrong_one():
    with SimEngine(api_key="secret") as engine:
        assert "wants an API key" in examine(engine.url)[1]
        assert "refuses the API key" in examine(engine.url, key="wrong")[1]
        assert examine(engine.url, key="secret")[0] == 0


@pytest.mark.parametrize(
    ("fault", "warnings", "fix"),
    [
        ({"metrics": False}, 1, "--disable-log-stats"),
        ({"metrics": False, "absent_status": 502}, 1, "--disable-log-stats"),
        ({"tokenize": False}, 0, "Let it through"),
        ({"profile": replace(CPU, prefix_caching=False)}, 0, "--enable-prefix-caching"),
    ],
)
def test_each_lack_is_named_with_its_fix(fault, warnings, fix):
    with SimEngine(**fault) as engine:
        code, said = examine(engine.url)
    assert (code, said.count("warning")) == (0, warnings)
    assert fix in said


def test_replicas_are_noticed_and_not_loaded():
    with SimEngine(replicas=2) as engine:
        said = examine(engine.url, "--probe")[1]
    assert "hides several replicas" in said
    assert [seen.body["max_tokens"] for seen in engine.requests] == [1]


@pytest.mark.parametrize(
    ("setup", "verdict"),
    [
        ({"profile": SMALL}, "Priority works"),
        ({"profile": replace(SMALL, priority_scheduling=False)}, "ignores priority"),
    ],
)
def test_the_probe_counts_slots_tests_priority_and_leaves(setup, verdict):
    with SimEngine(**setup) as engine:
        code, said = examine(engine.url, "--probe")
        wait_until(lambda: not engine.open)
    assert code == 0 and said.startswith("The probe fills every slot")
    assert "has 6 slots" in said and verdict in said
    assert ("--scheduling-policy priority" in said) == (verdict != "Priority works")
    assert all(priority >= 10 for priority in engine.priorities)


def test_the_probe_claims_nothing_about_an_engine_that_it_cannot_fill():
    with SimEngine(max_new_tokens=2) as engine:
        said = examine(engine.url, "--probe")[1]
    assert "ended before the engine was full" in said and "The engine has" not in said


def test_a_false_declaration_is_a_problem(tmp_path):
    contract = tmp_path / "contract.yaml"
    contract.write_text("backends:\n  gpu: {enable_prefix_caching: false, quantization: fp8}\n")
    with SimEngine() as engine:
        code, said = examine(f"gpu={engine.url}", "--contract", contract)
        assert code == 1
        assert "declares enable_prefix_caching: false, but the backend shows true" in said
        assert "not seen from here: quantization" in said

        contract.write_text("backends: 3\n")
        code, said = examine(engine.url, "--contract", contract)
        assert code == 1 and "line 1" in said


@pytest.mark.real_vllm
def test_the_probe_finds_the_flags_of_a_real_vllm(vllm_url):
    code, said = examine(vllm_url, "--probe")
    assert code == 0 and "warning" not in said
    assert "has 32 slots" in said and "Priority works" in said
