"""The examples, and each kind of route, with a real vLLM behind the service."""

import contextlib
import json
import re
import runpy
import sqlite3
import sys
from functools import partial
from pathlib import Path

import openai
import pytest

from slackwater import submit_batch
from tests.sdk.conformance import CHAT, check_route
from tests.support.stack import Stack, wait_until

pytestmark = pytest.mark.real_vllm
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def chat(tmp_path_factory, vllm_url):
    with Stack(tmp_path_factory.mktemp("chat"), vllm_url) as stack:
        yield stack


@pytest.fixture
def example(monkeypatch, tmp_path, capsys):
    def run(stack, name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("SLACKWATER_URL", stack.url)
        monkeypatch.delenv("SLACKWATER_API_KEY", raising=False)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize("endpoint", [CHAT, "/v1/completions", "/v1/responses"])
def test_real_answers_have_openai_s_types(chat, endpoint):
    check_route(chat, endpoint)


def test_flex_gives_the_engines_own_answers_streamed_or_not(chat, vllm_url):
    asked = {"model": "test-model", "temperature": 0}
    messages = [{"role": "user", "content": "Name three fish."}]

    def answers(client):
        talk = partial(client.chat.completions.create, messages=messages, max_tokens=8, **asked)
        complete = partial(client.completions.create, prompt="The tide", **asked)
        events = client.responses.create(input="Hi", max_output_tokens=8, stream=True, **asked)
        with pytest.raises(openai.BadRequestError) as refusal:
            talk(top_p=2)
        return [
            talk().choices[0].message.content,
            "".join(chunk.choices[0].delta.content or "" for chunk in talk(stream=True)),
            complete(max_tokens=0, echo=True).choices[0].text,
            [(event.type, getattr(event, "delta", None)) for event in events],
            refusal.value.body,
        ]

    wait_until(lambda: chat.openai.models.list().data)
    with openai.OpenAI(base_url=f"{vllm_url}/v1", api_key="unused") as direct:
        assert answers(chat.openai) == answers(direct)


def test_the_eval(chat, example):
    assert re.fullmatch(r"[1-9]\d? of 20 correct", example(chat, "eval.py")[-1])


def test_the_official_client(chat, example):
    assert len(example(chat, "clients/with_openai.py", f"{chat.url}/v1", "test-model")) == 3


def test_the_backfill_stores_the_right_vectors_and_can_be_run_again(
    vllm_embed_url, example, tmp_path
):
    with Stack(tmp_path, vllm_embed_url) as stack:
        for _ in range(2):
            assert example(stack, "embedding_backfill.py") == ["100 notes have a vector"]
        assert len(stack.openai.batches.list().data) == 1
        check_route(stack, "/v1/embeddings")

        with contextlib.closing(sqlite3.connect(tmp_path / "notes.db")) as db:
            text, stored = db.execute("SELECT text, embedding FROM notes WHERE id = 57").fetchone()
        (alone,) = submit_batch(
            [text], endpoint="/v1/embeddings", encoding_format="base64"
        ).results()
    assert len(alone.embedding) == 384
    assert json.loads(stored) == pytest.approx(alone.embedding, abs=1e-4)


def test_reranking_and_scoring_prefer_the_relevant_document(vllm_rerank_url, tmp_path):
    query = "What causes the tides?"
    documents = ["Bread needs yeast to rise.", "Tides are caused by the moon's gravity."]
    rerank, score = {"query": query, "documents": documents}, {"text_1": query, "text_2": documents}
    with Stack(tmp_path, vllm_rerank_url) as stack:
        (ranked,) = submit_batch([rerank], base_url=stack.url).results()
        (scored,) = submit_batch([score], base_url=stack.url).results()
    assert [result["index"] for result in ranked.body["results"]] == [1, 0]
    assert scored.body["data"][1]["score"] > scored.body["data"][0]["score"]
