import json

import pytest
from click.testing import CliRunner

from app.contract.parsing import parse_contract
from bench import validation
from bench.engine import H100
from bench.live import comparison
from bench.results import Run
from slackwater._cli import main
from tests.support.engine import SimEngine
from tests.support.policy import CONTRACT, As, ok
from tests.support.stack import Stack

DECLARED = 'backends: {"*": {max_num_seqs: 4}}'
BRIEF = f"""
{DECLARED}
evidence:
  max_slowdown: 1000
  min_harvest: 0
  workload:
    chats: 10
    chat_prompt_tokens: 48
    chat_output_tokens: 4
    batch_prompt_tokens: 48
    batch_output_tokens: 4
"""


@pytest.fixture
def engine():
    with SimEngine(H100) as running:
        yield running


@pytest.fixture
def stack(tmp_path):
    with SimEngine() as other, Stack(tmp_path, other.url) as running:
        yield running


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_validation_measures_a_server_by_control_windows(stack, engine, tmp_path, monkeypatch):
    # The control windows take their whole time. Only what comes before them is shortened.
    monkeypatch.setattr(validation, "_LONGEST_WARM_UP_SECONDS", 3.0)
    monkeypatch.setattr(comparison, "_RATE_SECONDS", 2.0)
    ok(As(stack.http).apply(DECLARED))
    path = tmp_path / "brief.yaml"
    path.write_text(BRIEF)
    words = [
        "contract",
        "validate",
        str(path),
        "--backend",
        engine.url,
        "--url",
        stack.url,
        "--json",
    ]
    result = CliRunner().invoke(main, words)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["engine"] == f"the server at {engine.url}"
    assert all(check["candidate"] > 0 and check["live"] > 0 for check in report["checks"][:4])

    ok(As(stack.http).apply(BRIEF))
    assert ok(stack.http.get(CONTRACT))["report"] == report


async def test_a_server_has_one_run_for_each_way_of_pacing(engine, monkeypatch):
    async def compare(url, arms, plan, say, known):
        """Each run's tokens name the bound that its service was given."""
        assert arms[1] not in known
        bounds.append(parse_contract(plan.contract.read_text()).bound.slowdown)
        return {arms[0]: Run(1.0, batch_tokens=10), arms[1]: Run(1.0, batch_tokens=bounds[-1])}

    bounds = []
    monkeypatch.setattr(validation, "compare", compare)
    monkeypatch.setattr(validation, "_figures", lambda run, alone, most: run.batch_rate / most)
    texts = [
        "bound: {slowdown: 2}",
        "bound: {slowdown: 3}",
        "{bound: {slowdown: 2}, default_class: review}",
    ]
    harvests = await validation.run_real([*map(parse_contract, texts)], "a", engine.url, print)
    assert (bounds, harvests) == ([2, 3], [0.2, 0.3, 0.2])
