"""One batch on several engines that come and go, with real processes and the real commands."""

import json
from collections import Counter

import pytest
from click.testing import CliRunner

from tests.support.engine import SimEngine
from tests.support.stack import Stack, chat_lines, wait_until
from workers.cli.backends import backends
from workers.cli.controls import hold, release

pytestmark = [pytest.mark.scaled_out, pytest.mark.timeout(240)]


def run(stack, command, *words):
    env = {"SLACKWATER_URL": stack.url, "SLACKWATER_DATA_DIR": str(stack.settings.data_dir)}
    result = CliRunner().invoke(command, words, env=env)
    assert result.exit_code == 0, result.output
    return result.stdout


def listed(stack):
    return {
        backend["name"]: backend for backend in json.loads(run(stack, backends, "--json"))["data"]
    }


def answered_by(stack, batch_id, count):
    assert stack.wait(batch_id)["request_counts"]["completed"] == count
    lines = stack.lines(batch_id)
    assert [line["custom_id"] for line in lines] == [f"r{n}" for n in range(count)]
    return Counter(line["slackwater"]["backend"] for line in lines)


def of_batches(requests):
    return [seen for seen in requests if b"Say something" in seen.raw]


def stall_batches(engine):
    """Probes pass, and all that follow a batch's first request wait."""

    def intercept(_):
        engine.hang = bool(of_batches(engine.requests))

    engine.requests.clear()
    engine.intercept = intercept


def let_go(engine):
    engine.intercept, engine.hang = None, False


def test_a_fleet_is_changed_while_it_runs(tmp_path, state):
    (tmp_path / "key").write_text("b-secret")
    with SimEngine() as a, SimEngine(api_key="b-secret") as b:
        group = f"a=dns+http://localhost:{a.port}"
        with Stack(tmp_path, group, "--suspect-wait", "1", env=state) as stack:
            # A hold closes what is open, and outlasts a restart.
            stall_batches(a)
            shared = stack.submit(chat_lines(300))
            wait_until(lambda: a.hang and a.open, describe=stack.log)
            assert "on hold everywhere" in run(stack, hold)
            wait_until(lambda: not a.open, describe=stack.log)
            assert stack.stop() == 0
            stall_batches(a)
            stack.start()

            # A backend that is added is held too, and yet watched, with a key of its own.
            run(stack, backends, "add", f"b={b.url}", "--key", f"file:{tmp_path}/key")
            wait_until(lambda: listed(stack)["b"]["models"], describe=stack.log)
            assert stack.batch(shared)["slackwater"]["waiting"]["code"] == "held"
            assert a.requests == b.requests == []

            # One that is drained finishes what it has, and the other does the rest.
            stall_batches(b)
            run(stack, release)
            wait_until(lambda: a.hang and a.open and b.hang and b.open, describe=stack.log)
            run(stack, backends, "drain", "a")
            let_go(a)
            run(stack, backends, "drain", "a", "--wait")
            assert not any(seen.disconnected for seen in of_batches(a.requests))
            assert listed(stack)["a@127.0.0.1"]["state"] == "drained"
            finished_by_a = len(of_batches(a.requests))
            let_go(b)
            shares = answered_by(stack, shared, 300)
            assert shares.keys() == {"backend-1", "b"}
            assert shares["backend-1"] >= len(of_batches(a.requests)) == finished_by_a

            # When one dies, its work moves.
            stall_batches(b)
            moved = stack.submit(chat_lines(20))
            wait_until(lambda: b.hang and b.open, describe=stack.log)
            b.stop()
            run(stack, release, "a")
            assert answered_by(stack, moved, 20)["backend-1"] >= 19
            run(stack, backends, "remove", "b")
            assert list(listed(stack)) == ["a@127.0.0.1"]
