import json

import pytest
from click.testing import CliRunner

from app.backends.repository import save_idle
from app.backends.status import BackendStatus
from app.fleet.registry import register
from app.history.schemas import ImpactReport
from slackwater._cli.output import echo
from tests.support.engine import SimEngine
from tests.support.history import chat, measured, record
from tests.support.policy import ok, refused
from tests.support.stack import Stack, chat_lines, wait_until
from workers.cli.report import describe_report, report

REPORT = "/slackwater/v1/report"


@pytest.mark.both_stacks
def test_a_report_covers_its_span_for_each_backend_and_for_all(http, services):
    record(services.db, "a", ago=3 * 86400, output_tokens=1000)
    record(services.db, "a", ago=7200, output_tokens=100, pauses=9)
    record(services.db, "a", ago=100, output_tokens=10, **chat(30, 0.3, 0.03))
    record(services.db, "b", loaded=False, **chat(10, 0.1, 0.01))
    spans = {since: ok(http.get(REPORT, params={"since": since})) for since in ("1h", "1d1s", "7d")}
    assert [span["total"]["output_tokens"] for span in spans.values()] == [10, 110, 1110]

    day = ok(http.get(REPORT))
    assert 86400 <= day["end"] - day["start"] <= 86400 + 60
    assert (day["total"]["pauses"], day["total"]["batch_seconds"]) == (9, 40)
    a, _ = day["backends"]
    assert (a["backend"], a["chat_without_batch"]["ttft_seconds"]) == ("a", None)


@pytest.mark.parametrize("since", ["", "24", "0h", "-1h", "401d", "yesterday", "1h\n"])
def test_a_bad_span_is_refused_with_an_example(http, since):
    assert "'24h'" in refused(http.get(REPORT, params={"since": since}), 400, None)


def test_the_printed_report_keeps_a_name_harmless(http, services, capsys):
    echo(*describe_report(ImpactReport(**ok(http.get(REPORT)))))
    assert "Nothing was recorded" in capsys.readouterr().out

    name = "gpu\x1b[2J"
    record(services.db, name, ago=50, loaded=False, **chat(10, 0.1, 0.02))
    record(services.db, name, timed={"ttft": [0.128] * 9 + [99]}, **chat(10, 0.12, 0.022))
    echo(*describe_report(ImpactReport(**ok(http.get(REPORT)))))
    printed = " ".join(capsys.readouterr().out.split())
    assert "without batch load 100.0 ms - - 20.0 ms - - 10s" in printed
    assert "with batch load 120.0 ms 118.7 ms 32,800.0 ms 22.0 ms - - 10s" in printed
    assert "\x1b" not in printed and "No verdict" in printed

    measured(services.db, 1.5, name)
    echo(*describe_report(ImpactReport(**ok(http.get(REPORT)))))
    printed = " ".join(capsys.readouterr().out.split())
    assert "Beyond the bound." in printed and "Timed at the gateway" in printed


def test_engine_hours_are_estimated_from_the_learned_costs_and_shown_in_metrics(http, services):
    backend, learned = register(services.db, "a=http://a.invalid"), {"slots": 10}
    learned["step_costs"] = [0.01, 0.001, 0.002]
    save_idle(services.db, backend, BackendStatus(True, "no_work", ""), learned=learned)
    record(services.db, input_tokens=3_600_000, output_tokens=1_200_000, spare_seconds=9)
    measured(services.db, 1.5)
    total = ok(http.get(REPORT))["total"]
    assert (total["used_hours"], total["spare_hours"]) == pytest.approx((2, 9 / 3600))
    # The clock draws the control windows, and so moves the interval by a few bins.
    low = ok(http.get(REPORT))["backends"][0]["slowdown"]["tpot_p50"]["low"]
    assert low == pytest.approx(1.5, rel=0.05)
    series = 'slackwater_chat_slowdown_low{backend="a",clock="gateway",figure="tpot_p50"}'
    assert f"{series} {low}\n" in http.get("/metrics").text


def test_report_metrics_and_logs_agree_with_a_real_batch_and_hold_no_prompt_or_key(tmp_path):
    key = "an-operator-key-that-is-secret"
    env = {"SLACKWATER_OPERATOR_KEY": key, "SLACKWATER_LOG_FORMAT": "json"}
    with SimEngine() as engine, Stack(tmp_path, f"a={engine.url}", env=env) as stack:
        batch = stack.wait(stack.submit(chat_lines(20)))

        def reported():
            words = ["--since", "1h", "--url", stack.url, "--json"]
            ran = CliRunner().invoke(report, words, env={"SLACKWATER_API_KEY": key})
            total = json.loads(ran.output)["total"]
            return total["answers"] == 20 and total

        total, usage = wait_until(reported), batch["usage"]
        assert total["input_tokens"] == usage["input_tokens"]
        assert total["output_tokens"] == usage["output_tokens"] > 0
        metrics = stack.http.get("/metrics").text.splitlines()
        assert (
            f'slackwater_output_tokens_total{{backend="a"}} {usage["output_tokens"]}.0' in metrics
        )
        assert stack.http.get("/readyz").json() == {"status": "ready", "down": []}
        assert stack.stop() == 0

    entries = [json.loads(line) for line in stack.log().splitlines()]
    assert len({entry["pid"] for entry in entries}) > 2
    assert any(entry.get("batch_id") == batch["id"] for entry in entries)
    assert any("/v1/batches" in entry["message"] and entry["request_id"] for entry in entries)
    assert key not in stack.log() and "Say something" not in stack.log()
