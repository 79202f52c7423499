"""Every row ends valid, or says why not. The engine answers with a number from its prompt."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web
from pydantic import BaseModel, Field, field_validator

from app.batches.retries import asked_again
from app.ledger.validity import fault_of
from slackwater import get_batch, submit_batch, submit_table
from slackwater._shared.results.result import prompt_of
from slackwater._shared.results.validity import is_bounded
from tests.sdk.test_cli import run
from tests.support.engine import error
from tests.support.manual import blocks
from tests.support.stack import jsonl

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 50}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}


class Even(BaseModel):
    n: int = Field(le=50)

    @field_validator("n")
    @classmethod
    def is_even(cls, n):
        if n % 2:
            raise ValueError("it must be even")
        return n


@pytest.fixture
def asked(stack, engine, tmp_path, monkeypatch):
    """For `3 5 8` the answer is 3 at temperature 0, 5 at 0.5, and 8 at 1."""
    bodies = []

    def answer(seen):
        if "response_format" not in seen.body:
            return None
        bodies.append(seen.body)
        words = seen.body["messages"][-1]["content"].partition("\n")[0].split()
        word = words[min(int(2 * seen.body.get("temperature", 0)), len(words) - 1)]
        if word == "poison":
            return error(400, "Poisoned.")
        text = '{"n":' + " \n" * 40 if word == "blank" else f'{{"n": {word}}}'
        choice = {"index": 0, "finish_reason": "length" if word == "blank" else "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        reply = {"id": "1", "created": 1, "model": engine.model, "usage": usage}
        message = {"role": "assistant", "content": text}
        if not seen.body.get("stream"):
            return web.json_response(reply | {"choices": [choice | {"message": message}]})
        chunk = json.dumps(reply | {"choices": [choice | {"delta": message}]})
        events = f"data: {chunk}\n\ndata: [DONE]\n\n"
        return web.Response(text=events, content_type="text/event-stream")

    engine.intercept = answer
    monkeypatch.chdir(tmp_path)
    return bodies


def ask(*texts, **options):
    options = {"response_format": Even, "temperature": 0, **options}
    return submit_table([{"x": text} for text in texts], "{x}", **options)


def sent(bodies):
    found = sorted({prompt_of(body).partition("\n")[0] for body in bodies})
    bodies.clear()
    return found


def test_a_retry_repeats_the_invalid_rows_and_no_others(asked, stack):
    rows = ["99 4", "2", "3 6", "blank 8"]
    job = ask(*rows)
    status = job.wait()
    assert (status.completed, status.failed, status.invalid) == (1, 3, 3)
    batch = stack.openai.batches.retrieve(job.id)
    assert (batch.request_counts.failed, batch.usage.output_tokens) == (3, 4)
    results = list(get_batch(job.id).results())
    assert [result.prompt for result in results] == rows and results[2].text == '{"n": 3}'
    assert "n: the value is greater than the maximum" in results[0].error.message
    assert "it must be even" in results[2].error.message
    assert results[3].error.code == "endless_whitespace"
    assert "max_tokens" not in results[3].error.message

    asked.clear()
    retry = job.retry()
    assert [(row["n"], row["error"]) for row in job.to_table()] == [(n, None) for n in (4, 2, 6, 8)]
    assert any("it must be even" in prompt_of(body) for body in asked)
    assert sent(asked) == ["3 6", "99 4", "blank 8"]
    assert [result.prompt for result in retry.results(merged=True)] == rows
    assert job.retry().id == retry.id

    again = job.rerun([{"x": text} for text in rows])
    assert [row["n"] for row in again.to_table()] == [4, 2, 6, 8] and not asked


def test_an_invalid_answer_is_never_reused(asked):
    # Grouping sends the last row second, so a place in the file is not a place in the queue.
    rows = [f"2\n{'a' * 600}1", "3", "99", f"2\n{'a' * 600}2"]
    job = ask(*rows, group_prefixes=True)
    job.wait()
    results = list(get_batch(job.id).results())
    assert [(result.prompt, bool(result.error)) for result in results] == [
        (row, len(row) < 3) for row in rows
    ]
    asked.clear()
    status = job.rerun([{"x": text} for text in rows]).wait()
    assert (status.reused, status.invalid, sent(asked)) == (2, 2, ["3", "99"])


def test_until_valid_stops_when_all_are_or_at_its_limit(asked):
    job = ask("2", "3 4", "99 5 6", "poison", until_valid=9)
    assert [row["n"] for row in job.to_table()] == [2, 4, 6, None]
    status = job.wait()
    assert (status.total, status.completed, status.failed, status.invalid) == (4, 3, 1, 0)
    assert len(job._follower.chain(job.id)) == 3

    stubborn = ask("7", until_valid=2)
    assert stubborn.wait().invalid == 1 and len(stubborn._follower.chain(stubborn.id)) == 3
    assert "must be even" in next(stubborn.results()).error.message


def test_a_class_judges_only_the_batch_that_was_asked_in_its_shape(asked):
    class Other(BaseModel):
        word: str

    job = ask("3 4", "99 2")
    later = get_batch(job.id)
    assert later.wait().failed == 1
    assert get_batch(job.id, response_format=Other).status().failed == 1
    later.retry().wait()
    # The class refuses one more, which that retry knew nothing of.
    assert [row["n"] for row in job.retry().to_table()] == [4, 2]


def test_a_plain_batch_keeps_openai_s_meaning(asked):
    options = {"response_format": FORMAT, "temperature": 0}
    plain = submit_batch(["99 2", "4"], **options)
    assert (plain.wait().completed, plain.status().failed) == (2, 0)
    checked = plain.rerun(["99 2", "4"], until_valid=1)
    assert [(result.text, result.reused) for result in checked.results()] == [
        ('{"n": 2}', False),
        ('{"n": 4}', True),
    ]


def test_the_commands_show_a_trial_and_mend_a_table(asked):
    Path("in.csv").write_text("x\n99 4\n2\n99 99 6\n")
    Path("n.json").write_text(json.dumps(SCHEMA))
    submit = "submit in.csv --prompt {x} --schema n.json --param temperature=0"

    def column(name):
        return [row[name] for row in csv.DictReader(Path("out.csv").read_text().splitlines())]

    said = run(f"{submit} --first 2 -o out.csv", 3).stderr
    assert '0  99 4\n  -> {"n": 99}\n  -> error: ' in said and "1 failed (1 invalid)" in said
    assert column("prompt") == ["99 4", "2"]

    run(f"{submit} --name mended --wait", 3)
    run("retry mended --wait", 3)
    run("retry mended --until-valid 2")
    run("results mended --table in.csv -o out.csv")
    assert column("n") == ["4", "2", "6"]
    assert re.search(r"with retries +3/3$", run("status mended").stdout, re.MULTILINE)
    lines = map(json.loads, run("results mended --merged --prompts").stdout.splitlines())
    assert [line["slackwater"]["prompt"] for line in lines] == column("x")


def test_the_manual_s_recurring_job_works_night_after_night(asked, stack, monkeypatch):
    (recipe,) = (code for _, code in blocks("docs/clients.md") if "--name nightly" in code)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def night(*texts):
        body = {"response_format": FORMAT, "temperature": 0}
        lines = [
            {"custom_id": text, "body": body | {"messages": [{"role": "user", "content": text}]}}
            for text in texts
        ]
        Path("requests.jsonl").write_bytes(jsonl(lines))
        subprocess.run(["bash", "-ec", recipe], check=True)
        results = map(json.loads, Path("results.jsonl").read_text().splitlines())
        assert [(line["custom_id"], line["error"]) for line in results] == [
            (text, None) for text in texts
        ]
        return sent(asked)

    Path("requests.jsonl").write_text('{"custom_id": "a", "body": {"prompt": "a"}}\n{oops')
    run("submit requests.jsonl --name nightly --wait", 1)
    assert night("2", "99 4") == ["2", "99 4"]
    assert night("2", "99 4") == []
    assert night("99 4", "99 6") == ["99 6"]


def test_a_name_passes_on_once_its_batch_has_ended(asked, stack, engine):
    for texts in (["99 2"], ["99 4"]):
        job = ask(*texts, name="daily")
        job.wait()
        assert job.retry(name="daily again").wait().completed == 1
    stack.openai.files.delete(job.status().batch["error_file_id"])
    assert ask("99 4", name="daily").wait().id != job.id

    engine.hang = True
    lines = jsonl([{"custom_id": "a", "body": {"prompt": "a"}}])
    run("submit - --name daily", stdin=lines)
    refusal = run("submit - --name daily", 1, stdin=lines.replace(b'"a"', b'"b"')).stderr
    assert "Wait for it to end, cancel it" in refusal
    run("cancel daily")


def fault(schema, text, finish_reason="stop"):
    request = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    reply = {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}
    return (found := fault_of(request, reply)) and found.code


def test_the_service_s_check_is_right_and_always_ends():
    assert fault({"uniqueItems": True}, '[{"a": 1, "b": 2}, {"b": 2, "a": 1}]') == "invalid_answer"
    assert fault({"uniqueItems": True}, "[1, true]") is None
    assert fault({}, '{"a": "long', "length") == "truncated"
    assert fault({}, '{"a": 1}' + " " * 99, "length") is None
    assert fault({}, None) == "invalid_answer"
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    slow = draft | {"pattern": "^(a+)+$", "items": {"$ref": "#"}}
    assert fault(slow, json.dumps(["a" * 99 + "b"])) == "invalid_answer"
    assert fault(slow, '["aa"]') is None

    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    assert fault({"$defs": doubling | {"d60": {}}, "$ref": "#/$defs/d0"}, "1") is None
    for undecided in ({"$ref": "#"}, {"$ref": "#/nowhere"}, {"type": 7}):
        assert fault(undecided, "1") is None
    for left_to_the_sdk in ({"pattern": "a(?!b)"}, {"patternProperties": {"a": False}}):
        assert not is_bounded(left_to_the_sdk)


def test_asking_again_changes_a_greedy_request_and_keeps_its_images():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    content = [{"type": "text", "text": "What is "}, image]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "top_k": 1}
    why = {"code": "invalid_answer", "message": "Too big."}
    once = asked_again(body | {"seed": 7}, why)
    twice = asked_again(once, why)
    assert [(sent["temperature"], sent["seed"]) for sent in (once, twice)] == [(0.5, 8), (1, 9)]
    assert "top_k" not in once and twice["messages"] == body["messages"]
    assert re.fullmatch(r"What is \[image\]\n\n.*Too big\.\n", prompt_of(once))
    assert asked_again({"prompt": "1, 2,"}, why) == {"prompt": "1, 2,", "temperature": 1}
