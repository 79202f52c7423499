import json
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from slackwater._cli import main
from slackwater._cli.registry import COMMANDS
from slackwater._jobs import progress
from tests.support.stack import chat_lines, jsonl, wait_until

POISON = {"custom_id": "bad", "body": {"messages": [{"role": "user", "content": "poison"}]}}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLACKWATER_URL", raising=False)


def run(command, code=0, stdin=None):
    result = CliRunner().invoke(main, command, input=stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def custom_ids(text):
    return [json.loads(line)["custom_id"] for line in text.splitlines()]


def test_every_command_in_the_help_exists():
    listed = run("--help").stdout
    for name in COMMANDS:
        assert f"\n  {name} " in listed
        assert main.get_command(click.Context(main), name).name == name


def test_the_sdk_and_its_commands_load_no_server_code():
    script = "import sys, slackwater._cli.jobs, slackwater._cli.check; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "slackwater._jobs.job" in loaded
    assert not loaded & {"app", "workers", "bench", "celery", "sqlalchemy", "fastapi", "openai"}


def test_a_file_goes_from_submit_to_results(stack, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl(chat_lines(3)))
    submitted = run("submit in.jsonl --name cli --queue-class review --metadata a=b=c -o out.jsonl")

    batch = json.loads(run("status cli --json").stdout)
    assert submitted.stdout == f"{batch['id']}\n"
    assert (batch["metadata"]["a"], batch["slackwater"]["queue_class"]) == ("b=c", "review")
    assert "3/3" in run("status cli").stdout
    assert run("list --limit 1").stdout.splitlines()[1].split()[:3] == [
        batch["id"],
        "cli",
        "completed",
    ]
    assert json.loads(run("list --json").stdout)[0] == batch
    assert run("results cli").stdout == (tmp_path / "out.jsonl").read_text()
    assert custom_ids(run("results cli --start 1").stdout) == ["r1", "r2"]


def test_some_failures_exit_with_3_and_a_retry_mends_them(stack, engine, tmp_path):
    lines = jsonl([*chat_lines(1), POISON])
    assert "Poisoned." in run("submit - --name some -o out.jsonl", 3, stdin=lines).stderr
    assert custom_ids((tmp_path / "out.jsonl").read_text()) == ["r0", "bad"]

    engine.intercept = None
    retry = json.loads(run("retry some --wait --json").stdout)
    assert retry["request_counts"] == {"total": 1, "completed": 1, "failed": 0}
    assert custom_ids(run(f"results {retry['id']} --merged").stdout) == ["r0", "bad"]
    run("submit - --name some -o out.jsonl", stdin=lines)
    assert "Poisoned." not in (tmp_path / "out.jsonl").read_text()


def test_a_total_loss_exits_with_1_and_is_loud(stack):
    lines = jsonl([{**POISON, "url": "/v1/chat/completions"}])
    assert "EVERY request failed" in run("submit - --name lost --wait", 1, stdin=lines).stderr
    assert "EVERY request failed" in run("status lost", 1).stderr
    results = run("results lost", 1)
    assert custom_ids(results.stdout) == ["bad"]
    assert results.stderr.count("EVERY request failed") == 1


def test_an_invalid_file_writes_no_results(stack, tmp_path):
    result = run("submit - -o out.jsonl", 1, stdin=jsonl(chat_lines(1)) + b"{oops\n")
    assert "line 2: " in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_batch_is_steered_by_name(stack, engine):
    engine.hang = True
    run("submit - --name steered --window 1h", stdin=jsonl(chat_lines(2)))
    wait_until(lambda: engine.open)
    assert "paused" in run("pause steered").stdout
    assert "in_progress" in run("resume steered").stdout
    assert json.loads(run("extend steered 2h --json").stdout)["completion_window"] == "2h"
    run("cancel steered")
    assert "cancelled" in run("status steered --wait", 3).stdout
    assert "No batch has the id or name 'other'" in run("cancel other", 1).stderr


def test_an_operator_cancels_a_batch_and_its_owner_deletes_it(stack, engine, monkeypatch):
    monkeypatch.setattr(engine, "hang", True)
    batch_id = stack.submit(chat_lines(2))
    assert "cancel it" in run(f"delete {batch_id} --url {stack.url}", 1).stderr
    assert "paused by operator" in run(f"tenants pause {batch_id} --url {stack.url}").stdout
    assert batch_id in run(f"tenants list --url {stack.url}").stdout
    run(f"tenants cancel {batch_id} --url {stack.url}")
    file_id = stack.wait(batch_id)["input_file_id"]
    run(f"delete {batch_id} --with-input --url {stack.url}")
    for path in (f"batches/{batch_id}", f"files/{file_id}"):
        assert stack.http.get(f"/v1/{path}").status_code == 404


def test_a_terminal_gets_a_bar(stack, monkeypatch):
    monkeypatch.setattr(progress, "_is_watched", lambda: True)
    assert "\rcompleted 100%|" in run("submit - --wait", stdin=jsonl(chat_lines(2))).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o in.jsonl", "would overwrite"),
        ("-o missing/out.jsonl", "cannot write"),
        ("--metadata a", "KEY=VALUE"),
    ],
)
def test_a_mistake_is_caught_before_anything_is_submitted(stack, tmp_path, flags, message):
    (tmp_path / "in.jsonl").write_bytes(jsonl(chat_lines(1)))
    assert message in run(f"submit in.jsonl {flags}", 2).stderr


def test_check_needs_no_service_to_name_every_bad_line(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl(chat_lines(1)) + b"oops\n" + jsonl(chat_lines(1)))
    places = [line.split(": ")[0] for line in run("check in.jsonl", 1).stdout.splitlines()]
    assert places[:2] == ["in.jsonl:2", "in.jsonl:3"]
    assert json.loads(run("check - --json", stdin=jsonl(chat_lines(2))).stdout)["requests"] == 2


def test_check_with_a_service_counts_tokens_and_leaves_no_file(stack):
    files = {file.id for file in stack.openai.files.list(purpose="batch")}
    report = run("check -", stdin=jsonl(chat_lines(2))).stdout
    assert "OK: 2 requests for /v1/chat/completions" in report
    assert "at most 16 out" in report
    assert {file.id for file in stack.openai.files.list(purpose="batch")} == files
