import json

import pytest
from click.testing import CliRunner

from bench.engine import H100
from slackwater._cli import main
from tests.support.engine import SimEngine
from tests.support.policy import CONTRACT, As, ok
from tests.support.stack import Stack

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

BRIEF = """
backends: {"*": {max_num_seqs: 4}}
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


def test_validation_measures_a_server_by_control_windows(stack, engine, tmp_path):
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
