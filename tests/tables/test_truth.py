"""Through the whole service: each row has its own, current answer, or says why not."""

import bz2
import csv
import gzip
import json
import stat
from datetime import date
from pathlib import Path

import pandas
import PIL.Image
import pyarrow.parquet
import pytest
from aiohttp import web

from slackwater import get_batch, submit_batch, submit_table
from slackwater._jobs import creation
from tests.support.engine import SimEngine, error
from tests.support.stack import Stack, wait_until

SCHEMA = {"properties": {"verdict": {"type": "string"}, "reason": {"type": "string"}}}


@pytest.fixture(autouse=True)
def asked(stack, engine, tmp_path, monkeypatch):
    """The prompts that were answered. With `tools` a request is sent whole, and so is its reply."""
    seen_prompts = []

    def answer(seen):
        if "tools" not in seen.body:
            return None
        seen_prompts.append(prompt := seen.body["messages"][-1]["content"])
        if "poison" in prompt:
            return error(400, "Poisoned.")
        text = "" if "silent" in prompt else f"Re: {prompt}"
        if shape := seen.body.get("response_format"):
            fields = shape["json_schema"]["schema"]["properties"]
            text = json.dumps({name: str(n) for n, name in enumerate(fields)})
        reason = next((item for item in ("length", "content_filter") if item in prompt), "stop")
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": reason}
        if seen.body.get("logprobs") and "stingy" not in prompt:
            choice["logprobs"] = {"content": [{"logprob": -1.5}]}
        choices = [choice] * (1 if "stingy" in prompt else seen.body.get("n", 1))
        return web.json_response({"object": "chat.completion", "choices": choices})

    engine.intercept = answer
    monkeypatch.chdir(tmp_path)
    yield seen_prompts
    engine.card = {}


def ask(table, prompt="{x}", **options):
    return submit_table(table, prompt, tools=[], **options)


def rows_of(*texts):
    return [{"x": text} for text in texts]


def test_a_table_in_another_order_is_refused_however_its_batch_was_made():
    frame = pandas.DataFrame({f"a_long_column_name_{n}": [0, 0] for n in range(20)})
    frame = frame.assign(x=["a", "b"], tags=[["a"], ["b"]], day=[date(2026, 1, n) for n in (1, 2)])
    jobs = [ask(frame, prompt) for prompt in ("{tags}", "{day}", lambda row: row["x"])]
    for job in [*jobs, submit_batch(list(frame.x), tools=[])]:
        later = get_batch(job.id)
        assert list(later.to_table(frame)["answer"]) == [item.text for item in job.results()]
        with pytest.raises(ValueError, match="not in the same order"):
            later.to_table(frame[::-1])


def test_a_name_attaches_with_a_table_that_gives_the_same_requests():
    first = ask([{"x": "a", "note": 1}], lambda row: row["x"], name="notes")
    again = ask([{"x": "a", "note": 2}], lambda row: row["x"], name="notes")
    assert again.id == first.id and again.to_table()[0]["answer"] == "Re: a"


def test_a_rerun_asks_again_when_the_order_of_fields_or_the_weights_change(engine, caplog):
    job = ask(rows_of("a"), response_format=SCHEMA, name="weights")
    assert job.to_table()[0]["verdict"] == "0"
    flipped = {"properties": dict(reversed(SCHEMA["properties"].items()))}
    assert job.rerun(rows_of("a"), response_format=flipped).to_table()[0]["verdict"] == "1"

    engine.card = {"root": "/models/newer"}
    assert ask(rows_of("a"), response_format=SCHEMA, name="weights").wait().id != job.id
    assert "'test-model' has other weights now" in caplog.text
    newer = job.rerun(rows_of("a"))
    assert newer.wait().reused == 0 and newer.rerun(rows_of("a")).wait().reused == 1
    engine.card = {}
    assert newer.rerun(rows_of("a")).wait().reused == 0


def test_a_token_limit_that_the_contract_adds_is_part_of_the_key(stack):
    def apply(text):
        version = stack.http.get("/slackwater/v1/contract").json()["version"]
        wanted = {"text": text, "base_version": version}
        stack.http.post("/slackwater/v1/contract/apply", json=wanted).raise_for_status()

    short = "short: {priority: 11, limits: {default_max_tokens: 3}}"
    apply(f"classes: {{batch: {{priority: 10}}, {short}}}")
    wait_until(lambda: "short" in stack.http.get("/dashboard/viewer").json()["classes"])
    job = submit_batch(["a"], queue_class="short")
    assert job.wait().truncated and job.rerun(["a"]).wait().reused
    longer = job.rerun(["a"], queue_class="batch").wait()
    assert not (longer.reused or longer.truncated)
    apply("{}")
    wait_until(lambda: "short" not in stack.http.get("/dashboard/viewer").json()["classes"])


def test_a_name_does_not_attach_after_its_alias_or_endpoint_changed(tmp_path, caplog):
    def submit(service, endpoint="/v1/embeddings"):
        return submit_batch(path, base_url=service.url, name="n", endpoint=endpoint)

    path = Path("in.jsonl")
    path.write_text('{"custom_id": "a", "body": {"model": "gpt", "input": "a"}}')
    with SimEngine(alias="second") as engine:
        with Stack(tmp_path, engine.url, "--alias", "gpt=test-model") as service:
            job = submit(service)
            assert job.wait().completed and submit(service).id == job.id
            other = submit(service, "/v1/classify")
            assert "ran /v1/embeddings and not /v1/classify" in caplog.text
            wait_until(lambda: other.status().done)
            job = submit(service)
            job.wait()
        with Stack(tmp_path, engine.url, "--alias", "gpt=second") as service:
            assert submit(service).id != job.id
            assert "'gpt' stood for the model 'test-model', not 's" in caplog.text


@pytest.mark.parametrize("meanwhile", ["submit", "delete", "cancel"])
def test_two_submits_under_one_name_both_attach(meanwhile, engine, stack, monkeypatch):
    def submit():
        return submit_batch(["a", "slow"], name=f"race to {meanwhile}", tools=[])

    def interleaved(*arguments, find=creation.find_named):
        found = find(*arguments)
        monkeypatch.setattr(creation, "find_named", find)
        if meanwhile == "delete":
            earlier.delete()
        others.append(submit())
        return found

    others = []
    monkeypatch.setattr(
        engine, "stalls", lambda seen: meanwhile == "cancel" and b"slow" in seen.raw
    )
    if meanwhile != "submit":
        next((earlier := submit()).results())
        earlier.cancel() if meanwhile == "cancel" else earlier.wait()
    monkeypatch.setattr(creation, "find_named", interleaved)
    job = submit()
    engine.stalls = None
    assert job.id == others[0].id and job.wait().completed == 2
    newest = stack.http.get("/v1/files", params={"purpose": "batch"}).json()["data"][:2]
    assert job.status().batch["input_file_id"] == newest[0]["id"], "the unused upload is gone"


def test_a_row_that_got_less_than_it_asked_for_says_so():
    table = ask(rows_of("a", "length", "content_filter", "silent")).to_table()
    assert [row["answer"] for row in table] == ["Re: a", "Re: length", "Re: content_filter", ""]
    assert table[0]["error"] is None and "cut short at its token limit" in table[1]["error"]
    assert "'content_filter'" in table[2]["error"] and "empty" in table[3]["error"]

    whole, short = ask(rows_of("a", "stingy"), n=3, response_format=SCHEMA).to_table()
    assert len(json.loads(whole["answer"])) == 3 and whole["error"] is None
    assert "left out 2 of 3 choices" in short["error"]
    whole, short = ask(rows_of("a", "stingy"), logprobs=True).to_table()
    assert json.loads(whole["logprobs"])["content"] and "left out the logprobs" in short["error"]


@pytest.mark.parametrize("between", [None, "one.csv", "one.parquet"])
def test_a_row_that_failed_in_an_earlier_stage_stays_failed_and_is_not_sent(between, asked):
    first = ask(pandas.DataFrame(rows_of("poison", "a", "length")))
    first.save(between or "unused.jsonl")
    asked.clear()
    for prompt in ("Rate {answer}", lambda row: f"Rate {row['answer'].strip()}"):
        second = ask(between or first.to_table(), prompt, response_format=SCHEMA)
        table = pyarrow.table(second.to_table()).to_pydict()
        assert list(table) == ["x", "answer", "verdict", "reason", "error"]
        assert table["verdict"] == [None, "0", None] and second.status().failed == 2
        assert table["error"][:2] == ["Poisoned.", None] and "cut short" in table["error"][2]
    assert asked == ["Rate Re: a"] * 2


def test_a_user_s_own_errors_are_data_like_any_other(asked):
    logs = [{"x": "a", "error": "Disk full"}, {"x": "b", "error": None}]
    assert [row["error_2"] for row in ask(logs).to_table()] == [None, None]
    [row] = ask([{"x": None, "error": "Disk full"}], "{x}{error}").to_table()
    assert (row["answer"], row["error"], row["error_2"]) == ("Re: Disk full", "Disk full", None)


def test_what_is_saved_has_every_id_and_value_in_the_format_of_its_name():
    cells = {"x": ["a", "b"], "blob": [b"\xff", None], "size": [float("inf"), float("nan")]}
    job = ask(pandas.DataFrame(cells, index=pandas.RangeIndex(7, 9, name="id")))
    for name in ("o.csv", "o.csv.gz", "o.jsonl.bz2", "o.json", "o.parquet"):
        job.save(name)
        assert stat.S_IMODE(Path(name).stat().st_mode) == 0o600
    assert gzip.decompress(Path("o.csv.gz").read_bytes()) == Path("o.csv").read_bytes()
    assert list(csv.reader(Path("o.csv").read_text().splitlines())) == [
        ["id", "x", "blob", "size", "answer", "error"],
        ["7", "a", "/w==", "inf", "Re: a", ""],
        ["8", "b", "", "", "Re: b", ""],
    ]
    rows = json.loads(Path("o.json").read_text(), parse_constant=pytest.fail)
    assert [(row["id"], row["size"]) for row in rows] == [(7, "inf"), (8, None)]
    lines = bz2.decompress(Path("o.jsonl.bz2").read_bytes()).splitlines()
    assert list(map(json.loads, lines)) == rows
    assert pyarrow.parquet.read_table("o.parquet")["id"].to_pylist() == [7, 8]

    pandas.DataFrame({"x": ["a", "b"]}, pandas.RangeIndex(7, 9, name="id")).to_parquet("in.parquet")
    job.save("again.csv", table="in.parquet")
    assert pandas.read_csv("again.csv")["id"].tolist() == [7, 8]
    with pytest.raises(ValueError, match=r"cannot go to \.zip"):
        job.save("o.csv.zip")
    with pytest.raises(ValueError, match="column 'image' cannot be saved: it holds Image"):
        job.save("o.csv", table=[row | {"image": PIL.Image.new("L", (1, 1))} for row in rows])
    assert Path("o.csv").read_text().startswith("id,x,blob")
