"""Tables through the whole service. The engine's answer to each row repeats its prompt."""

import asyncio
import csv
import json
import pickle
import re
from typing import Literal

import numpy
import pandas
import polars
import pyarrow
import pyarrow.parquet
import pytest
from aiohttp import web
from openai.lib._parsing import type_to_response_format_param
from pydantic import BaseModel

from slackwater import (
    SlackwaterError,
    estimate_batch,
    get_batch,
    list_batches,
    submit_batch,
    submit_table,
    submit_table_async,
)
from slackwater._shared.tables.kinds import kind_of
from tests.sdk.test_cli import run
from tests.support.engine import error


class Author(BaseModel):
    name: str
    age: int | None = None


class Ticket(BaseModel):
    said: str
    kind: Literal["bug", "question"]
    length: int
    urgent: bool = False
    authors: list[Author] = []


USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
TEXTS = ["a {text} b", "poison", "nonsense", "=1+1"]
RECORDS = [{"id": f"00{n}", "text": text} for n, text in enumerate(TEXTS)]
COLUMNS = ["id", "text", "said", "kind", "length", "urgent", "authors", "error"]
LABELLED = RECORDS[0] | {
    "said": "Read: a {text} b",
    "kind": "bug",
    "length": 16,
    "urgent": False,
    "authors": [{"name": "x", "age": None}],
    "error": None,
}


@pytest.fixture(autouse=True)
def asked(stack, engine, tmp_path, monkeypatch):
    """The bodies that reached the engine with a schema."""
    bodies = []

    def answer(seen):
        if "response_format" not in seen.body:
            return error(400, "Poisoned.") if b"poison" in seen.raw else None
        bodies.append(seen.body)
        prompt = seen.body["messages"][-1]["content"]
        if "poison" in prompt:
            return error(400, "Poisoned.")
        kind = "other" if "nonsense" in prompt else "bug"
        ticket = {"said": prompt, "kind": kind, "length": len(prompt)}
        if "skip" not in prompt:
            ticket |= {"urgent": False, "authors": [{"name": "x", "age": None}]}
        cut = seen.body.get("max_tokens") == 1
        message = {"role": "assistant", "content": json.dumps(ticket)[: 5 if cut else None]}
        choice = {"index": 0, "message": message, "finish_reason": "length" if cut else "stop"}
        reply = {"id": "1", "created": 1, "model": engine.model, "usage": USAGE}
        if not seen.body.get("stream"):
            return web.json_response(reply | {"object": "chat.completion", "choices": [choice]})
        choice["delta"] = choice.pop("message")
        chunk = json.dumps(reply | {"object": "chat.completion.chunk", "choices": [choice]})
        return web.Response(
            text=f"data: {chunk}\n\ndata: [DONE]\n\n", content_type="text/event-stream"
        )

    engine.intercept = answer
    monkeypatch.chdir(tmp_path)
    return bodies


def prompts(bodies):
    found = sorted({body["messages"][-1]["content"] for body in bodies})
    bodies.clear()
    return found


def label(table, **options):
    return submit_table(table, "Read: {text}", response_format=Ticket, **options)


def assert_labelled(rows):
    assert [list(row) for row in rows] == [COLUMNS] * 4
    assert rows[0] == LABELLED
    assert [row["text"] for row in rows] == TEXTS
    assert [row["length"] for row in rows] == [16, None, None, 10]
    assert rows[1]["error"] == "Poisoned."
    assert rows[2]["error"].startswith("The answer does not match the schema: kind: ")


def test_each_kind_of_table_comes_back_as_it_went_in(asked, tmp_path):
    frame = pandas.DataFrame(RECORDS, index=pandas.Index([7, 7, 3, 1], name="key"))
    job = label(frame, system="Be brief.", name="kinds")
    frame.loc[3, "text"] = "edited meanwhile"
    labelled = job.to_table()
    assert asked[0]["messages"][0] == {"role": "system", "content": "Be brief."}
    assert asked[0]["response_format"] == type_to_response_format_param(Ticket)
    assert labelled.index.equals(frame.index) and list(frame) == ["id", "text"]
    assert [str(labelled[name].dtype) for name in ("length", "urgent")] == ["Int64", "boolean"]
    assert_labelled(labelled.astype(object).where(labelled.notna(), None).to_dict("records"))
    assert next(job.results()).parsed == Ticket.model_validate(LABELLED)

    # This job has neither the class nor the table, as in another process.
    later = get_batch("kinds")
    arrow = pyarrow.Table.from_pylist(RECORDS)
    pyarrow.parquet.write_table(arrow, "in.parquet")
    pandas.DataFrame(RECORDS).to_csv("in.csv", sep=";", index=False)
    assert_labelled(later.to_table(RECORDS))
    assert_labelled(later.to_table(polars.DataFrame(RECORDS)).to_dicts())
    for table in (arrow, "in.parquet", tmp_path / "in.csv"):
        assert_labelled(later.to_table(table).to_pylist())
        assert label(table, system="Be brief.", name="kinds").id == job.id
    assert next(get_batch("kinds", response_format=Ticket).results()).parsed.length == 16

    job.save("out.parquet")
    assert pandas.read_parquet("out.parquet").index.equals(frame.index)
    later.save("out.jsonl", table=RECORDS)
    assert_labelled(
        [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().split("\n")[:-1]]
    )
    later.save("bare.parquet")
    assert pyarrow.parquet.read_table("bare.parquet").column_names == ["custom_id", *COLUMNS[2:]]
    later.save("out.tsv", table=RECORDS)
    assert pandas.read_csv("out.tsv", sep="\t")["text"][3] == "'=1+1"
    with pytest.raises(ValueError, match=r"cannot go to \.ods"):
        job.save("out.ods")

    for other, message in [
        (RECORDS[::-1], "not in the same order"),
        (RECORDS[1:], "has 3 rows, and the batch has 4"),
        ([{"id": 1}] * 4, "lacks 'text'"),
    ]:
        with pytest.raises(ValueError, match=message):
            later.to_table(other)
    with pytest.raises(TypeError, match="Pass it"):
        later.to_table()


def test_a_rerun_sends_only_what_changed_and_a_trial_counts_towards_it(asked):
    rows = [{"text": f"row {n}"} for n in range(6)]
    trial = label(rows, first=2, queue_class="background", temperature=0, seed=1)
    assert [row["said"] for row in trial.to_table()] == ["Read: row 0", "Read: row 1"]
    assert len(get_batch(trial.id).to_table(rows)) == 2
    asked.clear()
    whole = pickle.loads(pickle.dumps(trial)).rerun(rows)
    assert whole.wait().reused == 2 and whole.status().queue_class == "background"
    assert prompts(asked) == [f"Read: row {n}" for n in range(2, 6)]

    edited = [{"text": "new"}, *rows[:0:-1]]
    again = get_batch(whole.id).rerun(
        edited, "Read: {text}", seed=1, response_format=Ticket, temperature=0
    )
    assert [row["said"] for row in again.to_table()] == [f"Read: {row['text']}" for row in edited]
    assert [result.reused for result in again.results()] == [False, *[True] * 5]
    assert prompts(asked) == ["Read: new"]
    with pytest.raises(TypeError, match="does not have the prompt"):
        get_batch(whole.id).rerun(edited)


def test_a_retry_raises_the_limit_and_its_table_has_every_row():
    job = label([{"text": "a"}, {"text": "b"}], max_tokens=1)
    assert all("larger max_tokens" in row["error"] for row in job.to_table())
    retry = job.retry(max_tokens=50)
    assert [row["said"] for row in retry.to_table()] == ["Read: a", "Read: b"]

    rerun = retry.rerun([{"text": "b"}, {"text": "c"}])
    assert [row["said"] for row in rerun.to_table()] == ["Read: b", "Read: c"]
    assert [result.reused for result in rerun.results()] == [True, False]
    assert rerun.rerun([{"text": "c"}]).wait().reused == 1
    assert "larger max_tokens" in rerun.rerun([{"text": "c"}], max_tokens=1).to_table()[0]["error"]


def test_a_default_is_never_passed_off_as_the_model_s_answer():
    [row] = label([{"text": "skip"}]).to_table()
    assert row["urgent"] is None and "'urgent' is a required property" in row["error"]


async def test_a_function_makes_the_prompt_and_no_column_is_overwritten():
    frame = pandas.DataFrame({"said": ["x", None], "n": pandas.array([1, None]), "error": [0, 1]})
    job = await submit_table_async(frame, lambda row: repr(row), response_format=Ticket)
    labelled = await job.to_table()
    assert labelled[list(frame)].equals(frame) and labelled["error_2"].isna().all()
    assert labelled["said_2"][1] == "{'said': None, 'n': None, 'error': 1}"
    assert (await asyncio.wait_for((await job.rerun(frame)).wait(), 60)).reused == 2


@pytest.mark.parametrize(
    ("table", "prompt", "options", "message"),
    [
        (RECORDS, "{txt}", {}, "no column 'txt'. Did you mean 'text'? Its columns are 'id'"),
        (RECORDS, '{text} as {"a": 1}', {}, "For a brace itself, write {{ or }}"),
        (RECORDS, "Classify", {}, "names no column"),
        (RECORDS, "{text}", {"system": "For {id}"}, "{id} would not be filled in"),
        (RECORDS, lambda row: row["body"], {}, "Row 0 (counting from 0) has no column 'body'"),
        ([*RECORDS, {"id": 1}], "{text}", {}, "Row 4 (counting from 0) has no column 'text'"),
        (RECORDS, "{text}", {"response_format": {"type": "text!"}}, "schema is wrong at $.type"),
        (RECORDS, "{text}", {"limit": 1}, "vLLM would ignore it. To try a few rows, pass first="),
        (RECORDS, "{text}", {"temprature": 0}, "Did you mean temperature?"),
        (
            RECORDS,
            "{text}",
            {"endpoint": "/v1/responses", "max_tokens": 5},
            "Use max_output_tokens",
        ),
        (RECORDS, "{text}", {"dimensions": 8}, "ignore 'dimensions' on /v1/chat/completions"),
        (["a prompt"], "{text}", {}, "Row 0 (counting from 0) is not a dict"),
        ([], "{text}", {}, "no rows"),
        (__file__, "{text}", {}, "Save it as .parquet, .csv"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(stack, table, prompt, options, message):
    before = stack.http.get("/v1/files").json()
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        submit_table(table, prompt, **options)
    assert stack.http.get("/v1/files").json() == before


def test_embeddings_come_as_a_column_and_as_a_matrix(engine):
    job = submit_table(polars.DataFrame(RECORDS), "{text}", endpoint="/v1/embeddings")
    vectors, failed = job.to_numpy()
    alone = engine.answer("/v1/embeddings", {"input": TEXTS[3], "model": engine.model})
    assert failed.tolist() == [False, True, False, False] and numpy.isnan(vectors[1]).all()
    assert vectors[3].tolist() == pytest.approx(alone["data"][0]["embedding"])
    assert job.to_table()["embedding"].to_list()[1::2] == [None, vectors[3].tolist()]


def test_the_commands_take_a_table(asked, tmp_path):
    pandas.DataFrame(RECORDS).to_csv("in.csv", index=False)
    (tmp_path / "ticket.json").write_text(json.dumps(Ticket.model_json_schema()))
    how = "--prompt 'Read: {text}' --schema ticket.json --param temperature=0 --max-tokens 9"
    assert "needs a prompt" in run("submit in.csv", 2).stderr
    assert "OK: 2 requests" in run(f"check in.csv {how} --first 2").stdout
    assert "2 without an answer" in run(f"submit in.csv {how} --name cli -o out.parquet", 3).stderr
    assert_labelled(pyarrow.parquet.read_table("out.parquet").to_pylist())
    assert (asked[0]["temperature"], asked[0]["max_tokens"]) == (0, 9)

    asked.clear()
    run(f"submit in.csv {how} --reuse cli --wait", 3)
    assert prompts(asked) == ["Read: nonsense", "Read: poison"]
    run("results cli --table in.csv -o out.csv")
    with (tmp_path / "out.csv").open() as file:
        assert [row["id"] for row in csv.DictReader(file)] == ["000", "001", "002", "003"]


def test_an_estimate_runs_nothing_and_a_notebook_shows_names_as_text(asked):
    estimate = estimate_batch(RECORDS, "{text}", response_format=Ticket, max_tokens=5, name="x")
    assert (estimate.requests, estimate.max_output_tokens, estimate.errors) == (4, 20, ())
    assert estimate.input_tokens > 4 and not asked
    job = submit_batch(["a"], name="<img src=x>", max_tokens=1)
    job.wait()
    assert list_batches(1)[0].id == job.id
    assert "&lt;img src=x&gt;" in job._repr_html_() and "completed, 1/1" in job._repr_html_()


def test_a_name_attaches_in_any_order_of_keywords():
    job = submit_batch(["a"], name="ordered", max_tokens=1, seed=2)
    assert submit_batch(["a"], name="ordered", seed=2, max_tokens=1).id == job.id


def test_a_cancelled_or_failed_batch_gives_its_name_to_the_next(stack, engine):
    engine.stalls = lambda seen: b"slow" in seen.raw
    first = submit_batch(["quick", "slow"], name="again", max_tokens=1, seed=1)
    next(first.results())
    first.cancel()
    first.wait()
    engine.stalls = None
    second = submit_batch(["quick", "slow"], name="again", max_tokens=1, seed=1)
    assert [(item.error, item.reused) for item in second.results()] == [(None, True), (None, False)]
    assert get_batch("again").id == second.id and first.status().name is None

    with pytest.raises(SlackwaterError, match="No backend serves"):
        submit_table(RECORDS, "{text}", name="mended", model="misspelt").to_table()
    assert submit_batch(["a"], name="mended", max_tokens=1).wait().completed == 1


def test_what_has_no_single_shape_is_a_column_of_json():
    class Tree(BaseModel):
        children: list["Tree"]
        either: int | str
        counts: dict[str, int]
        pair: tuple[int, str]
        score: float | None

    schema = Tree.model_json_schema()
    kinds = {"children": ["json"], "either": "json", "counts": "json", "pair": "json"}
    assert kind_of(schema, schema) == kinds | {"score": "number"}
