"""What a user hands to `submit_batch`, and the file that the service gets for it."""

import gzip
import io
import json
import os
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from slackwater import submit_batch
from slackwater._shared.requests.inputs import Template, request_file
from slackwater._shared.requests.source import filename
from tests.reading.test_forms import LAYOUTS
from tests.support.batch_files import read
from tests.support.batch_files import row as request_line

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def uploaded(source, endpoint=None, **shared):
    with request_file(source, Template(shared, endpoint), None) as made:
        return made.file.read()


def lines(source, endpoint=None, **shared):
    return [json.loads(line) for line in uploaded(source, endpoint, **shared).split(b"\n") if line]


@pytest.mark.parametrize(
    "row",
    [
        "Hello",
        HELLO,
        {"messages": HELLO},
        {"body": {"messages": HELLO}},
        {"custom_id": None, "method": "POST", "url": CHAT, "body": {"messages": HELLO}},
    ],
)
def test_every_form_of_row_gives_the_same_line(row):
    body = {"model": "m", "messages": HELLO}
    assert lines([row], model="m") == [
        {"custom_id": "0", "method": "POST", "url": CHAT, "body": body}
    ]


@pytest.mark.parametrize(
    ("endpoint", "field"),
    [("/v1/completions", "prompt"), ("/v1/embeddings", "input"), ("/v1/responses", "input")],
)
def test_a_prompt_goes_in_the_field_of_its_route(endpoint, field):
    (line,) = lines(["Hello"], endpoint)
    assert (line["url"], line["body"]) == (endpoint, {field: "Hello"})


@pytest.mark.parametrize(
    ("row", "endpoint"),
    [
        ({"prompt": "a"}, "/v1/completions"),
        ({"query": "a", "documents": ["b"]}, "/v1/rerank"),
        ({"text_1": "a", "text_2": "b"}, "/v1/score"),
        ({"url": "/v1/embeddings", "body": {"input": "a"}}, "/v1/embeddings"),
    ],
)
def test_the_first_row_decides_the_route(row, endpoint):
    assert lines([row])[0]["url"] == endpoint


def test_rows_keep_their_own_ids_and_parameters_and_are_not_changed():
    own = {"custom_id": 0, "messages": HELLO, "max_tokens": 1}
    first, second = lines([own, "Hello"], max_tokens=9)
    assert (first["custom_id"], first["body"]) == (0, {"messages": HELLO, "max_tokens": 1})
    assert (second["custom_id"], second["body"]["max_tokens"]) == ("1", 9)
    assert own == {"custom_id": 0, "messages": HELLO, "max_tokens": 1}


def test_numpy_values_and_a_column_of_prompts_are_taken():
    (line,) = lines(pd.Series(["Hello"]), max_tokens=np.int64(3), stop_token_ids=np.array([1, 2]))
    assert line["body"] == {"messages": HELLO, "max_tokens": 3, "stop_token_ids": [1, 2]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no requests"),
        (["a", None], "Row 1 .*not None"),
        (["a", float("nan")], "Row 1 .*not nan"),
        ([{"messages": HELLO, "temperature": float("nan")}], "Row 0 .*float"),
        ([{"messages": HELLO, "stop": {"a"}}], "Row 0 .*a set cannot"),
        ([{"input": "a"}], "Row 0 .*endpoint="),
        ([{"url": CHAT, "body": "text"}], "Row 0 .*`body` must be a dict"),
        ([{"query": "a"}, "b"], "Row 1 .*/v1/rerank needs a dict"),
    ],
)
def test_a_bad_row_is_named(rows, message):
    with pytest.raises(ValueError, match=message):
        lines(rows)


@pytest.mark.parametrize("source", [{"messages": HELLO}, pd.DataFrame({"prompt": ["a"]})])
def test_keys_and_column_names_are_not_taken_for_prompts(source):
    with pytest.raises(TypeError):
        lines(source)


def test_a_file_goes_as_it_is(tmp_path):
    content = gzip.compress(b"{}")
    path = tmp_path / "requests.gz"
    path.write_bytes(content)
    read_end, write_end = os.pipe()
    os.write(write_end, content)
    os.close(write_end)

    for source in [path, str(path), io.BytesIO(content), f"/dev/fd/{read_end}"]:
        assert uploaded(source) == content
    assert uploaded(io.StringIO("é")) == "é".encode()
    assert (filename(path), filename(io.BytesIO())) == ("requests.gz", "requests.jsonl")
    os.close(read_end)


def test_shared_parameters_reach_the_rows_of_a_file():
    file = io.BytesIO(b'\xef\xbb\xbf"Hello"\r\n\n' + json.dumps({"messages": HELLO}).encode())
    assert [line["body"] for line in lines(file, model="m")] == [
        {"model": "m", "messages": HELLO}
    ] * 2
    with pytest.raises(ValueError, match="Line 3"):
        lines(io.BytesIO(b'"a"\n\n{'), model="m")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_in_any_form_takes_a_model_and_keeps_its_line_numbers(layout):
    rows = [request_line(name, model=None) for name in "abc"]
    content = gzip.compress(LAYOUTS[layout](rows).encode("utf-8-sig"))
    before, _ = read(content)
    after, problems = read(uploaded(io.BytesIO(content), model="m"))
    assert (len(after), problems) == (3, [])
    assert [(r.line, r.custom_id, r.body) for r in after] == [
        (r.line, r.custom_id, r.body | {"model": "m"}) for r in before
    ]


def test_a_shared_parameter_never_replaces_a_row_s_own_wherever_that_stands():
    body = {"messages": HELLO, "extra_body": {"top_k": 1}, "seed": None}
    content = uploaded([{"model": "own", "body": json.dumps(body)}], model="m", top_k=2, seed=3)
    [request], _ = read(content)
    assert request.body == {"messages": HELLO, "model": "own", "top_k": 1, "seed": 3}


def test_a_generator_is_not_held_in_memory():
    tracemalloc.start()
    with request_file(("x" * 10_000 for _ in range(500)), Template({}), None) as made:
        size = made.file.seek(0, os.SEEK_END)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < size / 10


@pytest.mark.parametrize("option", ["queue_clas", "baseurl", "url"])
def test_a_misspelt_option_is_not_sent_to_the_model(option):
    with pytest.raises(TypeError, match="Did you mean"):
        submit_batch([], **{option: "x"})
