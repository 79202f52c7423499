"""The fields of one request."""

import io
import json

import pytest

from app.inputs.reading import ServedModels, canonical_endpoint, engine_path, read_requests
from slackwater._shared.reading.problems import Refusal
from tests.support.batch_files import CHAT, jsonl, read, row


def accepted(value, **options):
    [request], problems = read(jsonl(value), **options)
    assert problems == []
    assert json.loads(request.body_json) == request.body
    return request


def refused(value, **options):
    requests, [problem] = read(jsonl(value), **options)
    assert requests == []
    return problem


@pytest.mark.parametrize(
    ("written", "meant"),
    [(0, "0"), (-3, "-3"), (2**70, str(2**70)), (7.0, "7"), (1.5, "1.5"), (" 07 ", " 07 ")],
)
def test_ids(written, meant):
    assert accepted(row(written)).custom_id == meant


def test_an_id_has_a_limit():
    assert accepted(row("x" * 65_536)).custom_id
    assert "65,536" in refused(row("x" * 65_537)).message


def test_a_model_with_two_names_is_still_the_only_one():
    names = {"llama": "/weights", "gpt-4o": "/weights"}
    assert ServedModels(names, roots=names).resolve(None) in names
    names["tuned"] = "/adapter"
    with pytest.raises(Refusal, match="no single one"):
        ServedModels(names, roots=names).resolve(None)


@pytest.mark.parametrize("written", [None, "", True, [1], {"id": 1}, 1.2345678901234568e18])
def test_what_is_no_id(written):
    assert refused(row(written)).param == "custom_id"


@pytest.mark.parametrize(
    "url",
    [
        None,
        "/chat/completions",
        "v1/chat/completions",
        " /V1/Chat/Completions/ ",
        "//v1//chat/completions",
        "https://api.example.com/v1/chat/completions",
        "/openai/v1/chat/completions",
        "/openai/deployments/mine/chat/completions?api-version=2024-10-21",
    ],
)
def test_spellings_of_the_url(url):
    assert accepted(row("a") | {"url": url}).endpoint == CHAT


@pytest.mark.parametrize("url", ["/v4/chat/completions", "/v1/completions", "/v1/chat", 5])
def test_another_url(url):
    problem = refused(row("a") | {"url": url})
    assert problem.code == "url_mismatch"
    assert CHAT in problem.message


def test_without_an_endpoint_the_first_request_sets_it():
    embedding = {"custom_id": "e", "url": "/embeddings", "body": {"input": "x"}}
    [request], [problem] = read(jsonl(embedding, row("a")), endpoint=None)
    assert (request.endpoint, problem.line) == ("/v1/embeddings", 2)
    assert accepted(row("a") | {"url": None}, endpoint=None).endpoint == CHAT
    assert refused(embedding | {"url": None}, endpoint=None).param == "url"


def test_routes_that_only_vllm_has():
    assert canonical_endpoint("/v2/rerank") == "/v1/rerank"
    assert engine_path(canonical_endpoint("/classify"), {}) == "/classify"
    assert engine_path("/v1/score", {"text_1": "a", "text_2": "b"}) == "/v1/score"
    assert engine_path("/v1/score", {"query": "a", "documents": ["b"]}) == "/v1/rerank"


def test_method():
    assert accepted(row("a") | {"method": "post"}) == accepted(row("a") | {"method": None})
    assert refused(row("a") | {"method": "GET"}).param == "method"


def test_a_missing_body_is_named_with_what_is_there():
    problem = refused({"custom_id": "a", "params": {}})
    assert problem.param == "body"
    assert '"params"' in problem.message


def test_a_body_exported_as_text():
    assert accepted(row("a") | {"body": json.dumps(row("a")["body"])}).body == row("a")["body"]
    assert refused(row("a") | {"body": "Name a tide."}).param == "body"


def test_streaming_and_nulls_go():
    copied = row("a", stream=True, stream_options={}, stop=None, metadata={"x": None}, seed=2**70)
    assert accepted(copied).body == row("a", metadata={"x": None}, seed=2**70)["body"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"system": "Be brief."}, "ignore 'system' on /v1/chat/completions. Put the system prompt"),
        ({"stop_sequences": ["."]}, "Use stop."),
        ({"temprature": 0}, "Did you mean temperature?"),
        ({"max_output_tokens": 5}, "Use max_tokens."),
        ({"extra_body": {"guided_choice": ["a"]}}, "Use structured_outputs."),
        ({"structured_outputs": {"choices": ["a"]}}, "'choices' in structured_outputs. Did you"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "'schema' in a response_f"),
        ({"messages": [{"role": "user", "content": "?", "images": ["AA"]}]}, "'images' in a mess"),
    ],
)
def test_a_key_that_the_engine_would_ignore_is_refused(body, message):
    *_, problem = read_requests(io.BytesIO(jsonl(row("a"), row("b", **body))))
    assert (problem.code, problem.line) == ("unknown_parameter", 2) and message in problem.message


def test_empty_cells_go_from_messages_but_a_null_content_stays():
    messages = [
        {"role": "user", "name": None, "content": [{"text": "Hi", "image_url": None}]},
        {"role": "assistant", "content": None},
    ]
    assert accepted(row("a", messages=messages)).body["messages"] == [
        {"role": "user", "content": [{"text": "Hi"}]},
        {"role": "assistant", "content": None},
    ]


def test_extra_body_is_merged_as_the_openai_sdk_does():
    assert accepted(row("a", extra_body={"top_k": 5})).body == row("a", top_k=5)["body"]
    assert refused(row("a", top_k=1, extra_body={"top_k": 5})).param == "body.extra_body"


def test_models_by_name_alias_or_default():
    models = ServedModels(["small"], aliases={"gpt-4o-mini": "small", "small": "other"})
    for name in ("small", "gpt-4o-mini", None, ""):
        request = accepted(row("a", model=name), models=models)
        assert request.model == request.body["model"] == "small"


@pytest.mark.parametrize(
    ("name", "code"),
    [("smal", "model_not_found"), ("stale", "model_not_found"), (None, "invalid_request")],
)
def test_an_unknown_model_lists_the_served_ones(name, code):
    models = ServedModels(["small", "large"], aliases={"stale": "gone"})
    problem = refused(row("a", model=name), models=models)
    assert problem.code == code
    assert "Served: large, small." in problem.message


def test_a_key_sees_and_uses_only_its_own_models():
    models = ServedModels(["small", "large"], aliases={"big": "large"}, allowed=["small"])
    assert accepted(row("a", model=None), models=models).model == "small"
    assert refused(row("a", model="big"), models=models).code == "model_not_allowed"
    assert refused(row("a", model="smal"), models=models).message.endswith("Served: small.")


@pytest.mark.parametrize("name", [7, ["small"], "a\x1b[2J", "x" * 2000], ids=lambda n: repr(n)[:9])
def test_what_is_no_model_name(name):
    assert refused(row("a", model=name)).param == "body.model"


def test_counts_that_a_table_turned_into_floats_or_text():
    request = accepted(row("a", max_tokens=8.0, n="2", priority="1.5", user="7"))
    assert request.body_json.endswith(b'"max_tokens":8,"n":2,"priority":"1.5","user":"7"}')
