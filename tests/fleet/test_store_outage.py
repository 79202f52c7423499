"""A worker that cannot reach the file store."""

import socket
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

from app.backends import slots
from bench.engine import CPU
from tests.support.engine import SimEngine
from tests.support.stack import Stack, chat_lines, clean_environment, spawn, wait_until
from workers.runtime.store_watch import StoreWatch


def test_it_stands_down_only_while_another_has_the_store(services, monkeypatch):
    def fail():
        raise OSError("gone")

    def cut_off_after(looks):
        for _ in range(looks):
            watch.look(services)
            slots.announce(services.db, "this", 4, has_store=watch.has_store)
        with services.db.read() as session:
            return watch.cut_off, slots.live_slots(session)

    watch = StoreWatch("this")
    slots.announce(services.db, "other", 2)
    with monkeypatch.context() as broken:
        broken.setattr(services.storage, "check", fail)
        assert (cut_off_after(2), cut_off_after(1)) == ((False, 2), (True, 2))
        slots.announce(services.db, "other", 2, has_store=False)
        assert cut_off_after(1) == (False, 6)
    assert cut_off_after(1) == (False, 4)


@pytest.mark.scaled_out
def test_its_backend_goes_to_a_worker_that_can(state, tmp_path):
    def worker(name, **variables):
        command = [sys.executable, "-m", "slackwater", "worker", "--data-dir", tmp_path / name]
        log = running.enter_context((tmp_path / f"{name}.log").open("ab"))
        process = spawn(command, env=clean_environment(**state | variables), stderr=log)
        running.callback(process.wait)
        running.callback(process.kill)

    with SimEngine(replace(CPU, step_seconds=0.005)) as engine, ExitStack() as running:
        with Stack(tmp_path, engine.url, "--hold", env=state) as stack:
            batch_id = stack.submit(chat_lines(20))
            stack.wait(batch_id, lambda batch: batch["status"] == "in_progress")
            assert stack.batch(batch_id)["slackwater"]["waiting"]["code"] == "held"
            assert (stack.stop(), engine.requests) == (0, [])
        api = Stack(tmp_path, engine.url, env=state)
        api.command[3:6] = ["api"]
        running.enter_context(api)
        closed = running.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        worker("blind", AWS_ENDPOINT_URL=f"http://127.0.0.1:{closed.getsockname()[1]}")
        api.http.post("/slackwater/v1/release").raise_for_status()
        api.wait(batch_id, lambda b: b["slackwater"]["waiting"]["code"] == "input_unreadable")
        worker("sound")
        assert api.wait(batch_id)["request_counts"]["completed"] == 20
        wait_until(lambda: "gives up its work" in (tmp_path / "blind.log").read_text())
