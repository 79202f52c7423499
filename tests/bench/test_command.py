import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from bench.commands.bench import bench
from bench.engine import INSTANT
from bench.throughput.__main__ import service
from tests.support.engine import SimEngine
from tests.support.stack import free_port

pytestmark = pytest.mark.slow


def run(folder, *arguments):
    result = CliRunner().invoke(bench, [*arguments, "-o", str(folder / "out.json")])
    assert result.exit_code == 0, result.output
    figures = json.loads((folder / "out.json").read_text())
    return result.output, figures, {row["arm"]: row for row in figures["arms"]}


@pytest.mark.simulation
def test_in_virtual_time_every_arm_is_measured_and_marked_as_simulated(tmp_path):
    output, figures, arms = run(tmp_path, "--profile", "cpu", "--seconds", "60", "--fixed", "2")
    assert "SIMULATED" in output
    assert figures["simulated"] is True
    assert len(arms) == 8
    assert arms["Slackwater with plugin"]["harvest"] > arms["Slackwater"]["harvest"]
    assert arms["batch alone"]["harvest"] == 1
    assert arms["priority only"]["worst_slowdown"] > 2 * arms["Slackwater"]["worst_slowdown"]
    assert 0 < arms["Slackwater"]["harvest"] < arms["priority only"]["harvest"]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_on_a_server_it_drives_the_whole_service_with_the_same_chats(tmp_path):
    with SimEngine() as engine:
        arguments = ["--backend", engine.url, "--arm", "slackwater", "--flood", "2", "--rate", "3"]
        _, figures, arms = run(tmp_path, *arguments, "--seconds", "2", "--output-scale", "0.05")
    assert figures["simulated"] is False
    assert arms["Slackwater"]["chats"] == arms["chat alone"]["chats"] > 0
    assert arms["batch alone"]["batch_tokens_per_second"] > 0
    assert len(figures["chats"]["Slackwater"]) == arms["Slackwater"]["chats"]


def test_the_plugins_arm_needs_a_server_on_which_the_plugin_paces(tmp_path):
    brief = [
        "--arm",
        "plugin-schema",
        "--flood",
        "2",
        "--chat",
        "none",
        "--seconds",
        "6",
        "--output-scale",
        "0.05",
    ]
    with SimEngine() as stock, SimEngine(replace(INSTANT, plugin=True)) as paced:
        brief += ["--backend", stock.url]
        _, _, arms = run(tmp_path, *brief, "--plugin-backend", paced.url)
        assert arms["Slackwater with plugin, schemas"]["batch_tokens_per_second"] > 0
        assert any("response_format" in seen.body for seen in paced.requests)
        assert "need --plugin-backend" in CliRunner().invoke(bench, brief).output


def test_a_server_that_is_not_there_is_named(tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    result = CliRunner().invoke(bench, ["--backend", url, "-o", str(tmp_path / "out.json")])
    assert result.exit_code == 1
    assert f"Error: {url} failed" in result.output


def test_the_service_is_measured_against_the_script():
    result = CliRunner().invoke(service, ["rate", "--size", "0.002", "--json"])
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    script, ours, *_, ratio = report["figures"]["rate"]
    assert report["simulated"] is True
    assert ours["name"] == "Slackwater, 100 lines"
    assert ratio["value"] == pytest.approx(ours["value"] / script["value"])
    assert ratio["met"] == (ratio["value"] >= 3)
