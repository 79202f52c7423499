"""The request that is made of a row is the one that its user would write by hand."""

import io
import json
import re
from datetime import date, datetime
from decimal import Decimal
from typing import Literal

import datasets
import numpy
import pandas
import PIL.Image
import polars
import pyarrow
import pyarrow.parquet
import pytest
from openai.lib._parsing import type_to_response_format_param
from pydantic import BaseModel, Field

from slackwater._shared.requests.inputs import Template, write_requests
from slackwater._shared.tables.opening import open_table


def bodies(table, prompt="{x}", **options):
    lines = []
    write_requests(open_table(table), Template.of(options, prompt), None, lines.append)
    return [json.loads(line)["body"] for line in lines]


def prompts(table, prompt="{x}"):
    return [body["messages"][-1]["content"] for body in bodies(table, prompt)]


def in_parquet(table, folder):
    pyarrow.parquet.write_table(table, folder / "t.parquet")
    return folder / "t.parquet"


HOLDERS = {
    "arrow": lambda table, _: table,
    "parquet": in_parquet,
    "pandas": lambda table, _: table.to_pandas(),
    "pandas on arrow": lambda table, _: table.to_pandas(types_mapper=pandas.ArrowDtype),
    "polars": lambda table, _: polars.from_arrow(table),
    "datasets": lambda table, _: datasets.Dataset(table),
}
FLOAT = pyarrow.float32()
CELLS = {
    "float32": ([4.7, float("nan"), None], FLOAT, ["4.7", "", ""]),
    "a list": ([[4.7, None], [], None], pyarrow.list_(FLOAT), ["[4.7, null]", "[]", ""]),
    "a struct": (
        [{"b": ["é"], "a": [0.1]}, None],
        pyarrow.struct({"b": pyarrow.list_(pyarrow.string()), "a": pyarrow.list_(FLOAT)}),
        ['{"b": ["é"], "a": [0.1]}', ""],
    ),
    "a date": ([date(2026, 3, 1), None], None, ["2026-03-01", ""]),
    "times": (
        [[datetime(2026, 3, 1, 9)], None],
        pyarrow.list_(pyarrow.timestamp("ns")),
        ['["2026-03-01 09:00:00"]', ""],
    ),
    "a time": ([datetime(2026, 3, 1, 9), None], None, ["2026-03-01 09:00:00", ""]),
    "a decimal": ([Decimal("1.50"), None], None, ["1.50", ""]),
    "a long integer": ([2**62 + 1], None, [str(2**62 + 1)]),
    "text": (["NA", None], None, ["NA", ""]),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("cell", CELLS)
def test_a_cell_reads_the_same_from_every_library(cell, holder, tmp_path):
    values, kind, expected = CELLS[cell]
    table = HOLDERS[holder](pyarrow.table({"x": pyarrow.array(values, kind)}), tmp_path)
    assert prompts(table) == expected


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_function_gets_python_s_own_values(holder, tmp_path):
    turns = [{"role": "user", "content": "Hi"}]
    columns = {"turns": [turns], "heat": pyarrow.array([0.7], FLOAT), "gap": [float("nan")]}
    table = HOLDERS[holder](pyarrow.table(columns), tmp_path)
    system = [{"role": "system", "content": "Be brief."}]

    def request(row):
        return {"messages": system + row["turns"], "temperature": row["heat"], "seed": row["gap"]}

    assert bodies(table, request) == [
        {"messages": system + turns, "temperature": 0.7, "seed": None}
    ]


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_trial_s_answers_join_only_the_first_rows(holder, tmp_path):
    texts = [str(n) for n in range(600)]
    head = open_table(HOLDERS[holder](pyarrow.table({"x": texts}), tmp_path)).head(515)
    assert prompts(head) == texts[:515]
    kinds, answers = {"n": "integer"}, [{"n": n} for n in range(515)]
    saved = pyarrow.Table.from_batches(head.joined_batches(kinds, iter(answers)))
    for joined in (head.joined(kinds, iter(answers)), saved):
        assert prompts(joined, "{x} {n}") == [f"{n} {n}" for n in range(515)]


def test_types_that_only_one_library_has():
    pairs = pyarrow.array([[("k", 4.7)]], pyarrow.map_(pyarrow.string(), FLOAT))
    assert prompts(pyarrow.table({"x": pairs})) == ['{"k": 4.7}']
    for dtype in ("Float32", "category"):
        series = pandas.Series([4.7, None], dtype="float32").astype(dtype)
        assert prompts(series.to_frame("x")) == ["4.7", ""]
    cells = [pandas.NA, pandas.NaT, numpy.float32(4.7), numpy.eye(2, dtype="float32") / 10]
    assert prompts([{"x": cell} for cell in cells]) == ["", "", "4.7", "[[0.1, 0.0], [0.0, 0.1]]"]


@pytest.mark.parametrize(
    "cell", [PIL.Image.new("L", (1, 1)), b"\x89PNG", {"bytes": b"a"}, {1, 2}, io.StringIO("a")]
)
def test_a_cell_that_is_not_text_is_refused_by_name(cell):
    with pytest.raises(
        ValueError, match=re.escape("Row 1 (counting from 0), column 'x': it holds")
    ):
        prompts([{"x": "a"}, {"x": cell}])


def test_large_cells_of_a_parquet_file_are_not_read_together(tmp_path):
    path = in_parquet(pyarrow.table({"x": ["a" * 2**20] * 40}), tmp_path)
    sizes = [len(batch) for batch in open_table(path).arrow_batches()]
    assert sum(sizes) == 40 and max(sizes) <= 8


class Line(BaseModel):
    item: str
    count: int = 1


class Order(BaseModel):
    reason: str | None = None
    kind: Literal["a", "b"] = "a"
    lines: list[Line] = []


class Described(BaseModel):
    lost: bool = Field(False, description="True when money was lost.")


ROW = [{"x": "Hi"}]
HI = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize("given", [Order, Order.model_json_schema()])
def test_every_field_is_asked_for_as_openai_s_parse_does(given):
    [body] = bodies(ROW, response_format=given)
    assert body == {"messages": [HI], "response_format": type_to_response_format_param(Order)}
    schema = body["response_format"]["json_schema"]["schema"]
    assert list(schema["properties"]) == schema["required"] == ["reason", "kind", "lines"]
    assert "required" not in Order.model_json_schema()


def test_a_wrapped_schema_keeps_its_name_and_description_and_may_be_lax():
    wrapper = {"name": "mine", "description": "An order.", "strict": False}
    given = {"type": "json_schema", "json_schema": wrapper | {"schema": Order.model_json_schema()}}
    [body] = bodies(ROW, response_format=given)
    assert body["response_format"] == given and "An order." in body["messages"][0]["content"]


@pytest.mark.parametrize(
    ("options", "read"),
    [
        ({}, lambda body: body["messages"][0]["content"]),
        ({"system": "Be brief."}, lambda body: body["messages"][0]["content"]),
        ({"system": "Be brief.", "endpoint": "/v1/responses"}, lambda body: body["instructions"]),
        ({"endpoint": "/v1/completions"}, lambda body: body["prompt"]),
    ],
)
def test_the_model_reads_the_descriptions_on_every_route(options, read):
    for body in bodies(ROW * 2, response_format=Described, **options):
        assert read(body).startswith(options.get("system", "Answer in JSON"))
        assert read(body).count("True when money was lost.") == 1
        assert body.get("messages", [None, HI])[1:] == [HI]


def test_no_option_displaces_another():
    options = {"endpoint": "/v1/responses", "text": {"verbosity": "low"}, "system": "Be brief."}
    own = {"input": "Hi", "instructions": "In French."}
    [body] = bodies(ROW, lambda _: own, response_format=Order, **options)
    assert (body["text"]["verbosity"], body["text"]["format"]["name"]) == ("low", "Order")
    assert body["instructions"] == "Be brief.\n\nIn French."
    with pytest.raises(ValueError, match="a response format of its own"):
        own = {"messages": [HI], "response_format": {"type": "json_object"}}
        bodies(ROW, lambda _: own, response_format=Order)
