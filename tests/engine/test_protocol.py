"""What Slackwater relies on in vLLM. Each test runs on the simulated engine and on a real one."""

import json
import re
import time
import uuid
from contextlib import ExitStack

import httpx2
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

from bench.engine import CPU
from tests.support.engine import SimEngine
from workers.engines.vllm.metrics import parse_metrics

ENGINES = ["simulated", pytest.param("real", marks=pytest.mark.real_vllm)]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
QUESTION = {"messages": [{"role": "user", "content": "Name a river."}], "temperature": 0}
ENDLESS = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True}


class Server:
    def __init__(self, url):
        self.http = httpx2.Client(base_url=url, timeout=100, trust_env=False)

    def post(self, path, **body):
        return self.http.post(path, json={"model": "test-model", **body})

    def ask(self, path, **body):
        return self.post(path, **body).raise_for_status().json()

    def open(self, path, headers=None, **body):
        body = {"model": "test-model", "stream": True, **body}
        return self.http.stream("POST", path, json=body, headers=headers)

    def chunks(self, path, **body):
        with self.open(path, **body) as reply:
            *chunks, last = events(reply)
        assert last == "[DONE]"
        return chunks

    def sample(self):
        return parse_metrics(self.http.get("/metrics").text)

    def sample_when(self, **gauges):
        deadline = time.monotonic() + 60
        while (sample := self.sample()) and any(getattr(sample, k) != v for k, v in gauges.items()):
            assert time.monotonic() < deadline, f"{gauges} never came: {sample}"
            time.sleep(0.02)
        return sample

    def total(self, name):
        page = self.http.get("/metrics").text
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", page, re.M)))


def events(reply):
    for line in reply.iter_lines():
        if line.startswith("data: "):
            yield "[DONE]" if line == "data: [DONE]" else json.loads(line[6:])


def connect(request, real_fixture):
    with ExitStack() as stack:
        if request.param == "real":
            server = Server(request.getfixturevalue(real_fixture))
        else:
            server = Server(
                stack.enter_context(SimEngine(CPU, slowness=0.2, max_model_len=4096)).url
            )
        with server.http:
            yield server


@pytest.fixture(scope="module", params=ENGINES)
def server(request):
    yield from connect(request, "vllm_url")


@pytest.fixture(scope="module", params=ENGINES)
def embedder(request):
    yield from connect(request, "vllm_embed_url")


@pytest.fixture(scope="module", params=ENGINES)
def reranker(request):
    yield from connect(request, "vllm_rerank_url")


def test_it_describes_itself(server):
    [model] = server.http.get("/v1/models").json()["data"]
    assert (model["id"], model["owned_by"], model["max_model_len"]) == ("test-model", "vllm", 4096)
    sample = server.sample()
    assert (sample.block_size, sample.kv_tokens % 32, sample.prefix_caching) == (32, 0, True)
    assert None not in (sample.started_at, sample.steps, sample.computed_tokens)


def test_a_stream_adds_up_to_the_whole_reply(server):
    body = {**QUESTION, "max_tokens": 4, "return_token_ids": True, "priority": 10}
    whole = server.ask(CHAT, **body)
    first, *middle, last = server.chunks(CHAT, **body, stream_options={"include_usage": True})
    ChatCompletion.model_validate(whole)
    for chunk in (first, *middle, last):
        ChatCompletionChunk.model_validate(chunk)

    [choice], parts = whole["choices"], [chunk["choices"][0] for chunk in middle]
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert first["prompt_token_ids"] == whole["prompt_token_ids"]
    assert first["prompt_token_ids"] == server.ask("/tokenize", **QUESTION)["tokens"]
    assert [token for part in parts for token in part["token_ids"]] == choice["token_ids"]
    assert "".join(part["delta"]["content"] for part in parts) == choice["message"]["content"]
    assert parts[-1]["finish_reason"] == choice["finish_reason"] == "length"
    assert last["choices"] == []
    assert last["usage"].items() <= whole["usage"].items()


def test_a_chat_continues_from_its_token_ids(server):
    whole = server.ask(CHAT, **QUESTION, max_tokens=3, return_token_ids=True)
    first, *rest = whole["choices"][0]["token_ids"]
    prompt = [*whole["prompt_token_ids"], first]
    more = server.ask(
        COMPLETIONS, prompt=prompt, max_tokens=2, temperature=0, return_token_ids=True
    )
    assert more["choices"][0]["token_ids"] == rest


def test_a_completion_stops_at_sixteen_tokens_unless_told(server):
    reply = server.ask(COMPLETIONS, prompt="Once", max_tokens=None, ignore_eos=True)
    assert Completion.model_validate(reply).usage.completion_tokens == 16


def test_a_prompt_that_ends_inside_a_character_leaks_into_the_answer(server):
    half = server.ask("/tokenize", prompt="The secret is 🌊")["tokens"][:-1]
    assert server.ask("/detokenize", tokens=half)["prompt"].endswith("\ufffd")
    reply = server.ask(COMPLETIONS, prompt=half, max_tokens=4, temperature=0)
    assert reply["choices"][0]["text"].startswith("The secret is")


def test_a_stop_string_holds_text_back_but_not_ids(server):
    body = {"prompt": "Once", "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    parts = [c["choices"][0] for c in server.chunks(COMPLETIONS, **body, stop="#" * 200)]
    text = server.ask(COMPLETIONS, **body)["choices"][0]["text"]
    assert [part["text"] for part in parts] == [""] * (len(parts) - 1) + [text]
    assert all(part["token_ids"] for part in parts)

    [cut] = server.ask(COMPLETIONS, **body, stop=[text[3:6]])["choices"]
    assert cut["text"] == text[: text.index(text[3:6])]
    assert (cut["finish_reason"], cut["stop_reason"]) == ("stop", text[3:6])


def test_a_streamed_response_opens_with_the_servers_defaults(server):
    prompt = server.ask("/tokenize", **QUESTION)["count"]
    with server.open("/v1/responses", input=QUESTION["messages"]) as reply:
        first = next(events(reply))
    assert first["type"] == "response.created"
    defaults = {"max_output_tokens": 4096 - prompt, "presence_penalty": 0, "frequency_penalty": 0}
    assert defaults.items() <= first["response"].items()

    whole = Response.model_validate(server.ask("/v1/responses", input="Hi", max_output_tokens=2))
    assert (whole.status, whole.usage.output_tokens) == ("incomplete", 2)


@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"model": "nope"}, 404, "model"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": 100_000}, 400, "max_tokens"),
        ({"temperature": -1}, 400, "temperature"),
        ({"priority": "high"}, 400, "body.priority"),
        ({"messages": [{"role": "user", "content": "word " * 5000}]}, 400, "input_tokens"),
    ],
)
def test_a_bad_request_names_its_parameter(server, change, status, param):
    reply = server.post(CHAT, **QUESTION | change)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["param"]) == (status, status, param)


def test_an_unknown_route_has_a_detail_and_no_error(server):
    reply = server.post("/v1/nothing")
    assert (reply.status_code, reply.json()) == (404, {"detail": "Not Found"})


def test_a_disconnect_aborts_and_never_counts_as_finished(server):
    before, finished = server.sample_when(running=0), server.total("request_success_total")
    with server.open(COMPLETIONS, **ENDLESS) as reply:
        stream = events(reply)
        next(stream), next(stream)
        assert server.sample_when(running=1).kv_usage > 0
    after = server.sample_when(running=0)
    assert after.first_tokens == before.first_tokens + 1
    assert after.generated_tokens - before.generated_tokens == (
        after.token_gaps - before.token_gaps + 1
    )
    assert server.total("request_success_total") == finished


def test_a_prefix_warms_the_cache_for_its_own_salt(server):
    prompt, salt = server.ask("/tokenize", prompt="a b " * 50)["tokens"][:100], uuid.uuid4().hex

    def cost(upto, salt):
        before = server.sample_when(running=0)
        server.ask(COMPLETIONS, prompt=prompt[:upto], max_tokens=1, cache_salt=salt)
        after = server.sample_when(first_tokens=before.first_tokens + 1)
        assert after.prompt_tokens - before.prompt_tokens == upto
        assert after.prompt_tokens - before.prompt_tokens == upto
        assert after.steps - before.steps == 1
        return after.computed_tokens - before.computed_tokens

    assert [cost(64, salt), cost(100, salt), cost(96, salt)] == [64, 36, 32]
    assert cost(100, uuid.uuid4().hex) == 100


def test_priority_passes_the_queue_but_takes_no_slot(server):
    with ExitStack() as streams:

        def start(headers=None, **body):
            return streams.enter_context(server.open(COMPLETIONS, headers, **ENDLESS, **body))

        start(priority=10, n=31)
        holder = start(priority=10)
        server.sample_when(running=32)
        start(priority=10)
        server.sample_when(waiting=1)
        urgent = events(start({"X-Vllm-Priority": "0"}, priority=20))
        server.sample_when(running=32, waiting=2)
        holder.close()
        assert next(urgent)["choices"]
        server.sample_when(running=32, waiting=1)
    server.sample_when(running=0, waiting=0)


def test_each_input_of_an_embedding_is_a_request(embedder):
    before = embedder.total("e2e_request_latency_seconds_count")
    reply = embedder.ask("/v1/embeddings", input=["tide", "boat", "tide"], priority=10)
    first, other, same = (row.embedding for row in CreateEmbeddingResponse(**reply).data)
    assert first == pytest.approx(same, abs=0.01)
    assert first != pytest.approx(other, abs=0.01)
    assert embedder.total("e2e_request_latency_seconds_count") == before + 3
    assert embedder.sample().generated_tokens == 0


def test_rerank_sorts_what_score_gives(reranker):
    query, documents = "when is high tide", ["bread needs yeast", "high tide is at noon"]
    scores = reranker.ask("/v1/score", text_1=query, text_2=documents)["data"]
    [best] = reranker.ask("/v1/rerank", query=query, documents=documents, top_n=1)["results"]
    assert (best["index"], best["document"]["text"]) == (1, documents[1])
    assert best["relevance_score"] == pytest.approx(scores[1]["score"], abs=0.01)
