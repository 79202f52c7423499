"""Prometheus's own `promtool` judges the metrics and the example rules."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from app.fleet.registry import register
from tests.support.servers import find_program

pytestmark = pytest.mark.scaled_out

RULES = Path(__file__).parents[2] / "examples" / "alerts.yaml"
A = 'backend="a"'
TAIL = f'{A},figure="tpot_p95"'
HEALTHY = {
    "up{}": "1x120",
    f"slackwater_chat_slowdown_bound{{{TAIL}}}": "1.25x120",
    f"slackwater_chat_slowdown_low{{{TAIL}}}": "1.2x120",
    'slackwater_part_up{part="workers"}': "1x120",
    "slackwater_held_batches{}": "0x120",
    f"slackwater_backend_up{{{A}}}": "1x120",
    f"slackwater_backend_active{{{A}}}": "1x120",
    'slackwater_backend_up{backend="b"}': "1x120",
    'slackwater_backend_active{backend="b"}': "1x120",
    'slackwater_backend_up{backend="drained"}': "0x120",
    'slackwater_backend_active{backend="drained"}': "0x120",
    "slackwater_dispatcher_slots{}": "2x120",
    'slackwater_queued_requests{queue_class="batch"}': "500x120",
    f"slackwater_answers_total{{{A}}}": "0+5x120",
    "slackwater_stuck_batches{}": "0x120",
    'slackwater_tenant_batches{tenant="a",outlook="on_time"}': "3x120",
    "slackwater_contract_regressions{}": "0x120",
}
TROUBLES = {
    "ChatOverBound": (f"slackwater_chat_slowdown_low{{{TAIL}}}", "1.3x120"),
    "Down": ("up{}", "0x120"),
    "PartDown": ('slackwater_part_up{part="workers"}', "0x120"),
    "BatchMayCrashEngine": ("slackwater_held_batches{}", "1x120"),
    "BackendDown": (f"slackwater_backend_up{{{A}}}", "0x120"),
    "TooFewDispatchers": ("slackwater_dispatcher_slots{}", "1x120"),
    "NoProgress": (f"slackwater_answers_total{{{A}}}", "7x120"),
    "BatchLate": ('slackwater_tenant_batches{tenant="a",outlook="late"}', "1x120"),
    "BatchStuck": ("slackwater_stuck_batches{}", "1x120"),
    "ContractRegression": ("slackwater_contract_regressions{}", "1x120"),
}


def promtool(*words, stdin=None):
    command = [find_program("promtool"), *words]
    ran = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_the_page_is_sound_and_has_every_metric_that_a_rule_uses(http, services):
    register(services.db, "a=http://a.invalid")
    page = http.get("/metrics").text
    promtool("check", "metrics", stdin=page)
    promtool("check", "rules", RULES)
    served = set(re.findall(r"^# TYPE (\w+)", page, re.M))
    assert set(re.findall(r"slackwater_\w+", RULES.read_text())) <= served


def test_each_trouble_raises_its_own_alert_once_though_two_processes_report_it(tmp_path):
    def case(series, alerts):
        scraped = [
            {"series": name.replace("{", f'{{job="slackwater",instance="{n}",'), "values": values}
            for name, values in series.items()
            for n in (1, 2)
        ]
        expected = [
            {"labels": f'{{alertname="Slackwater{alert}"}}', "value": 1} for alert in alerts
        ]
        firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
        check = {"expr": firing, "eval_time": "100m", "exp_samples": expected}
        return {"interval": "1m", "input_series": scraped, "promql_expr_test": [check]}

    rules = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    assert {rule["alert"] for rule in rules} == {f"Slackwater{name}" for name in TROUBLES}
    cases = [case(HEALTHY | dict([fault]), [name]) for name, fault in TROUBLES.items()]
    suite = {"rule_files": [str(RULES)], "tests": [case(HEALTHY, []), *cases]}
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite))
    promtool("test", "rules", tmp_path / "suite.yaml")
