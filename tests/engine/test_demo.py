import pytest
from click.testing import CliRunner

from bench.commands.demo import demo
from tests.support.engine import SimEngine

pytestmark = pytest.mark.slow


def test_the_demo_finishes_a_batch_and_says_that_it_is_simulated(tmp_path):
    untouched = tmp_path / "theirs.db"
    environment = {"SLACKWATER_DATABASE_URL": f"sqlite:///{untouched}"}
    result = CliRunner().invoke(demo, ["--requests", "2"], env=environment, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert result.output.startswith("SIMULATED") and "2 answers and 0 failures" in result.output
    assert "The dashboard is at http://127.0.0.1:" in result.output
    assert not untouched.exists()


def test_a_backend_that_is_down_is_not_replaced_by_the_simulated_one():
    with SimEngine() as engine:
        pass
    result = CliRunner().invoke(demo, ["--backend", engine.url])
    assert result.exit_code == 1 and "does not answer" in result.output
    assert "SIMULATED" not in result.output
