"""A harmful contract, from its failed validation to its rollback in the middle of a batch."""

import json

import pytest
from click.testing import CliRunner

from bench.engine import CPU
from slackwater._cli import main
from tests.support.engine import SimEngine, chatting
from tests.support.policy import CONTRACT, ok
from tests.support.stack import Stack, chat_lines, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(500)]

# Nothing is measured in a control window, and two can come in a row.
PAST_CONTROL_S = 150

HARMFUL = """
bound: {slowdown: 50}
evidence: {max_slowdown: 2, workload: {chats: 20}}
"""


def test_it_fails_validation_warns_when_forced_in_and_is_rolled_back(tmp_path):
    path = tmp_path / "harmful.yaml"
    path.write_text(HARMFUL)
    with (
        SimEngine(CPU) as engine,
        Stack(tmp_path, f"sim={engine.url}") as stack,
        chatting(engine.url, tokens=30),
    ):

        def run(*words, code=0):
            result = CliRunner().invoke(main, ["contract", *map(str, words), "--url", stack.url])
            assert result.exit_code == code, result.output
            return result

        def live():
            return ok(stack.http.get(CONTRACT))

        def chat_tpot():
            return wait_until(
                lambda: live()["measured"].get("sim", {}).get("chat_tpot"), PAST_CONTROL_S
            )

        # Short answers make for short control windows.
        batch = stack.submit(chat_lines(3000, max_tokens=25, ignore_eos=True))
        before = chat_tpot()
        costs = f"{CONTRACT}/validate"
        wait_until(lambda: ok(stack.http.get(costs))["backends"]["sim"]["step_costs"])

        report = json.loads(run("validate", path, "--json", code=1).stdout)
        assert "learned costs of sim" in report["engine"]
        tpot = next(check for check in report["checks"] if check["name"].startswith("TPOT p50"))
        assert tpot["live"] < tpot["bound"] < tpot["candidate"]
        assert "failed its latest validation" in run("apply", path, code=1).output

        run("apply", path, "--force")
        (warning,) = wait_until(lambda: live()["regressions"], PAST_CONTROL_S)
        assert warning.endswith("slackwater contract rollback --to 0")
        wait_until(lambda: "looks like a regression" in stack.log())
        during = chat_tpot()

        run("rollback", "--to", 0)
        wait_until(lambda: chat_tpot() < (before + during) / 2, PAST_CONTROL_S)
        assert live()["regressions"] == []

        running = stack.batch(batch)
        assert (running["status"], running["request_counts"]["failed"]) == ("in_progress", 0)
        assert running["slackwater"]["contract_versions"] == [0, 1, 2]
        undone = json.loads(run("history", "--json").stdout)["data"][1]
        assert (undone["forced"], undone["report"]) == (True, report)
        assert undone["regressions"]
