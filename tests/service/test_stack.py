"""The embedded stack as real processes, on the simulated engine and on real vLLM."""

import json
import os
import signal
import subprocess
import sys

import pytest
import redis
from openai.types import Batch
from openai.types.chat import ChatCompletion

from tests.support.dispatching import is_line
from tests.support.engine import SimEngine
from tests.support.stack import (
    Stack,
    chat_lines,
    clean_environment,
    descendants,
    is_running,
    jsonl,
    wait_until,
)
from workers.cli.startup import prepared
from workers.runtime import embedded

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]


def ids(lines):
    return [line["custom_id"] for line in lines]


def through_openai(stack, lines):
    client = stack.openai
    file = client.files.create(file=jsonl(lines), purpose="batch")
    made = client.batches.create(
        input_file_id=file.id, endpoint=lines[0]["url"], completion_window="24h"
    )
    batch = Batch.model_validate(stack.wait(made.id))
    assert (batch.status, batch.error_file_id) == ("completed", None), stack.lines(batch.id)[-1]
    answers = [json.loads(s) for s in client.files.content(batch.output_file_id).text.splitlines()]
    assert ids(answers) == ids(lines)
    return [answer["response"]["body"] for answer in answers]


@pytest.fixture(scope="module")
def engine():
    with SimEngine() as engine:
        yield engine


@pytest.fixture(scope="module")
def stack(request, tmp_path_factory, engine, scaled_out):
    state = request.getfixturevalue("servers").new_state() if scaled_out else {}
    with Stack(tmp_path_factory.mktemp("serve"), engine.url, env=state) as stack:
        yield stack


@pytest.mark.both_stacks
def test_the_openai_client_runs_a_batch(stack, engine):
    lines = chat_lines(20)
    for line, body in zip(lines, through_openai(stack, lines), strict=True):
        expected = engine.answer(line["url"], line["body"])["choices"][0]["message"]["content"]
        assert ChatCompletion.model_validate(body).choices[0].message.content == expected
    [backend] = stack.http.get("/slackwater/v1/backends").json()["data"]
    assert (backend["models"], backend["reachable"]) == (["test-model"], True)


def test_a_second_service_is_refused_the_data_folder(stack, monkeypatch):
    monkeypatch.setattr("workers.cli.startup._LOCK_WAIT_SECONDS", 0)
    with pytest.raises(Exception, match="already running"), prepared(stack.settings, [], None):
        pass


@pytest.mark.both_stacks
def test_every_part_is_restarted_when_it_dies(stack):
    if embedded.find_redis():
        url = stack.settings.redis_url or embedded.redis_url(stack.settings.data_dir)
        with redis.Redis.from_url(url) as broker:
            broker.flushdb()
    children = descendants(stack.process.pid)
    for pid in reversed(children):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, children)))
    assert stack.wait(stack.submit(chat_lines(3)))["request_counts"]["completed"] == 3


def test_without_redis_ctrl_c_ends_everything_and_the_next_start_carries_on(tmp_path):
    with SimEngine(hang=True) as engine, Stack(tmp_path, engine.url, redis=False) as stack:
        batch_id = stack.submit(chat_lines(10))
        wait_until(lambda: engine.open, describe=stack.log)
        assert descendants(stack.process.pid)
        assert stack.stop() == 0
        assert "Traceback" not in stack.log()
        engine.hang = False
        stack.start().wait(batch_id)
        assert ids(stack.lines(batch_id)) == ids(chat_lines(10))


def test_an_interrupted_run_is_carried_on_by_the_same_command(tmp_path):
    def start():
        command = [sys.executable, "-m", "slackwater", "run", "in.jsonl", "-o", "out.jsonl"]
        command += ["--backend", engine.url, "--data-dir", "data"]
        return subprocess.Popen(command, cwd=tmp_path, env=clean_environment(), text=True, **pipes)

    def hang_after_the_first_line(seen):
        engine.hang = is_line(seen)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    (tmp_path / "in.jsonl").write_bytes(jsonl(chat_lines(12)))
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__init__.py").write_text("raise RuntimeError('the user\\'s own app')")
    with SimEngine(intercept=hang_after_the_first_line) as engine:
        with start() as first:
            try:
                wait_until(
                    lambda: any(map(is_line, engine.requests)) or first.poll() is not None, 90
                )
                children = descendants(first.pid)
            finally:
                first.send_signal(signal.SIGINT)
            assert "The same command carries on" in first.communicate()[1]
        assert children
        assert not any(map(is_running, children))

        engine.intercept, engine.hang = None, False
        engine.requests.clear()
        with start() as second:
            try:
                printed, messages = second.communicate(timeout=120)
            finally:
                second.kill()
        asked = {
            seen.body["messages"][0]["content"]
            for seen in engine.requests
            if "messages" in seen.body
        }
    assert (second.returncode, printed) == (0, ""), messages
    assert "Say something about 0." not in asked
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert ids(lines) == ids(chat_lines(12))
    assert list((tmp_path / "data" / "runs").iterdir()) == []


@pytest.mark.real_vllm
def test_real_vllm_answers_each_generating_route_through_an_alias(tmp_path, vllm_url):
    # A sampled answer may be empty.
    greedy = {"model": "gpt-4o-mini", "temperature": 0}

    def lines(url, **body):
        body |= greedy
        return [
            {"custom_id": f"r{n}", "method": "POST", "url": url, "body": body} for n in range(3)
        ]

    with Stack(tmp_path, f"{vllm_url}/v1", "--alias", "gpt-4o-mini=test-model") as stack:
        chats = through_openai(stack, chat_lines(8, **greedy))
        texts = through_openai(stack, lines("/v1/completions", prompt="One, two,", max_tokens=4))
        replies = through_openai(stack, lines("/v1/responses", input="Hi", max_output_tokens=16))
        usages = [batch.usage for batch in stack.openai.batches.list()]
    assert all(ChatCompletion.model_validate(body).choices[0].message.content for body in chats)
    assert all(body["choices"][0]["text"] for body in texts)
    assert all(body["output"] for body in replies)
    assert all(usage.input_tokens and usage.output_tokens for usage in usages)


SLOW_POOL = """
import os, pathlib, time, celery.platforms
from slackwater._cli import main

def once_orphaned(name, bind=celery.platforms.set_pdeathsig):
    parent = os.getppid()
    pathlib.Path("forked").touch()
    while os.getppid() == parent:
        time.sleep(0.05)
    bind(name)

celery.platforms.set_pdeathsig = once_orphaned
main()
"""


def test_no_process_outlives_a_kill_while_the_workers_start(tmp_path):
    with SimEngine() as engine:
        stack = Stack(tmp_path, engine.url)
        stack.command[1:3] = ["-c", SLOW_POOL]
        with stack:
            wait_until((tmp_path / "forked").exists)
            children = descendants(stack.process.pid)
        assert children and not any(map(is_running, children))
