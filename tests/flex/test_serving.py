"""Flex requests through the real service, to a simulated engine."""

import asyncio
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import httpx2
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from app.flex.links import PATH, Link
from app.flex.messages import Offer
from bench.engine import H100
from tests.support.calls import chat, comparable, text_of
from tests.support.dispatching import is_line, said
from tests.support.engine import SimEngine
from tests.support.policy import As, ok, refused
from tests.support.stack import Stack, chat_lines, descendants, wait_until

CHAT = "/v1/chat/completions"
SECRET = "operator-key-of-the-tests"
CONTRACT = """
classes:
  interactive: {traffic: gateway, priority: 0}
  review: {priority: 8, limits: {max_tokens: 10}}
  batch: {priority: 10}
  hasty: {priority: 11, limits: {wait_seconds: 0.5}, when_full: {retry_after_seconds: 7}}
  brief: {priority: 14, limits: {wait_seconds: 0.5}}
  patient: {priority: 12, limits: {wait_seconds: 5.5}}
  tiny: {priority: 13, limits: {queued_tokens: 1}, when_full: {action: reject}}
  spilling: {priority: 9, limits: {queued_tokens: 1}, when_full: {action: downgrade, to: batch}}
"""


@pytest.fixture(scope="module")
def engine():
    with SimEngine() as running:
        yield running


@contextmanager
def serving(folder, engine, **options):
    env = {"SLACKWATER_OPERATOR_KEY": SECRET}
    with Stack(folder, engine.url, "--alias", "gpt=test-model", env=env, **options) as stack:
        ok(As(stack.http, SECRET).apply(CONTRACT))
        wait_until(lambda: stack.openai.models.list().data)
        yield stack


@pytest.fixture(scope="module")
def stack(tmp_path_factory, engine):
    with serving(tmp_path_factory.mktemp("flex"), engine, gateway=True) as running:
        yield running


def ask(stack, body, queue_class=None, secret=SECRET, url=CHAT):
    headers = {"Authorization": f"Bearer {secret}"}
    headers |= {"X-Slackwater-Class": queue_class} if queue_class else {}
    return stack.http.post(url, json=body, headers=headers)


@contextmanager
def held(stack):
    ok(stack.http.post("/slackwater/v1/hold", json={}))
    wait_until(lambda: not ok(stack.http.get("/slackwater/v1/backends"))["data"][0]["dispatching"])
    try:
        yield
    finally:
        ok(stack.http.post("/slackwater/v1/release", json={}))


def metric(stack, name, **labels):
    families = text_string_to_metric_families(stack.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return next(s.value for s in samples if (s.name, s.labels) == (f"slackwater_{name}", labels))


def test_each_route_gives_the_engines_answer_at_the_class_priority(stack, engine):
    bodies = {
        CHAT: chat("Hello", max_tokens=5),
        "/v1/completions": {"model": "test-model", "prompt": "Hello", "temperature": 0},
        "/v1/embeddings": {"model": "test-model", "input": ["a", "b"]},
    }
    for path, body in bodies.items():
        reply = ask(stack, body | {"model": "gpt", "priority": -5}, url=path)
        assert comparable(ok(reply)) == comparable(engine.answer(path, body))
        assert (reply.headers["X-Slackwater-Class"], engine.requests[-1].priority) == ("batch", 10)
    assert stack.openai.responses.create(model="gpt", input="Hi", max_output_tokens=5).output_text
    ok(ask(stack, bodies[CHAT], "review"))
    assert engine.requests[-1].priority == 8


@pytest.mark.parametrize("more", [{}, {"n": 2}], ids=["one choice", "two"])
@pytest.mark.parametrize("usage", [False, True])
def test_a_stream_adds_up_to_the_answer(stack, engine, more, usage):
    body = chat("Hello", max_tokens=6, **more)
    options = {"stream": True, "stream_options": {"include_usage": usage}}
    chunks, whole = list(stack.openai.chat.completions.create(**body, **options)), engine.answer
    first = [choice for chunk in chunks for choice in chunk.choices if choice.index == 0]
    assert "".join(choice.delta.content or "" for choice in first) == text_of(whole(CHAT, body))
    assert (first[0].delta.role, first[-1].finish_reason) == ("assistant", "length")
    counts = [chunk.usage.total_tokens for chunk in chunks if chunk.usage]
    assert counts == [whole(CHAT, body)["usage"]["total_tokens"]] * usage


@pytest.mark.parametrize("more", [{}, {"n": 2}], ids=["one choice", "two"])
def test_a_stream_that_the_engine_cuts_is_run_again_unseen(stack, engine, more):
    body, engine.cut_streams = chat("Cut", max_tokens=9, **more), 1
    chunks = stack.openai.chat.completions.create(**body, stream=True)
    pieces = [
        choice.delta.content or "" for c in chunks for choice in c.choices if choice.index == 0
    ]
    assert ("".join(pieces), engine.cut_streams) == (text_of(engine.answer(CHAT, body)), 0)


def test_the_engines_error_is_passed_on_as_it_is(stack, engine):
    body = chat("Hello", temperature=-1)
    direct, reply = httpx2.post(engine.url + CHAT, json=body), ask(stack, body | {"stream": True})
    assert (reply.status_code, reply.json()) == (400, direct.json())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("at", ["url", "gateway_url"])
def test_the_callers_id_and_trace_reach_the_engine_and_the_id_comes_back(stack, engine, at, stream):
    url, body = getattr(stack, at) + CHAT, chat("Hi", service_tier="flex", stream=stream)
    trace = {"x-request-id": "job 7/a", "traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    reply = stack.http.post(url, json=body | {"max_tokens": 2}, headers=trace)
    assert (reply.status_code, reply.headers["X-Request-Id"]) == (200, "job 7/a")
    assert reply.headers["X-Slackwater-Admission"] == "accepted"
    assert trace.items() <= engine.requests[-1].headers.items()

    refusal = stack.http.post(url, json=body | {"model": "x"}, headers=trace)
    assert (refusal.status_code, refusal.headers["X-Request-Id"]) == (404, "job 7/a")
    too_long = stack.http.post(url, json=body, headers={"X-Request-Id": "x" * 201})
    assert "X-Request-Id may have 200" in refused(too_long, 400, None)

    unnamed = stack.http.post(url, json=body | {"max_tokens": 2})
    assert unnamed.headers["X-Request-Id"].startswith("req_")
    assert is_line(engine.requests[-1]) and "traceparent" not in engine.requests[-1].headers


@pytest.mark.parametrize("at", ["url", "gateway_url"])
def test_a_link_without_the_secret_is_given_no_request(stack, at):
    stranger, heard = Link(f"{getattr(stack, at)}{PATH}#a-guess", "dispatcher"), []
    stranger.send(Offer(backend="x", models=["test-model"], limit=None, has_chat=False, running=[]))
    with held(stack), ThreadPoolExecutor() as pool:
        body = chat("Hello", service_tier="flex")
        waiting = pool.submit(ask, stack, body, "brief", url=getattr(stack, at) + CHAT)
        with pytest.raises(ConnectionError, match="lacks the secret"):
            asyncio.run(stranger.call(heard.append))
        refused(waiting.result(), 429, "resource_unavailable")
    assert heard == [] and "Traceback" not in stack.log()


@pytest.mark.parametrize("at", ["url", "gateway_url"])
def test_a_request_of_megabytes_reaches_the_engine_whole(stack, engine, at):
    body = chat("Hi", max_tokens=2, service_tier="flex", user="é水" * 1_000_000)
    ok(ask(stack, body, url=getattr(stack, at) + CHAT))
    assert engine.requests[-1].body["user"] == body["user"]


def test_bad_requests_are_refused_before_they_wait(stack):
    def send(content):
        return stack.http.post(CHAT, content=content)

    with held(stack):
        assert "line 2" in refused(send(b'{"model":\n oops}'), 400, "invalid_body")
        assert "nested" in refused(send(b"[" * 500 + b"]" * 500), 400, "invalid_body")
        refused(send(b"[]"), 400, "invalid_body")
        refused(send(b" " * (32 * 1024**2 + 1)), 413, "request_too_large")
        assert "test-model" in refused(ask(stack, chat("a", model="x")), 404, "model_not_found")
        refused(ask(stack, chat("a"), "interactive"), 400, "unknown_queue_class")
        refused(ask(stack, chat("a", max_tokens=11), "review"), 400, "max_tokens_exceeded")
        refused(ask(stack, chat("a", chat_template="x")), 400, "field_not_allowed")


def test_a_keys_classes_models_and_quota_hold(stack):
    boss, body = As(stack.http, SECRET), chat("Hello", max_tokens=2)
    narrow = boss.new_key("narrow", classes=["hasty", "patient"])
    assert ask(stack, body, secret=narrow.secret).headers["X-Slackwater-Class"] == "patient"
    refused(ask(stack, body, "review", narrow.secret), 403, "queue_class_not_allowed")
    other = boss.new_key("other", models=["other"])
    refused(ask(stack, body, secret=other.secret), 403, "model_not_allowed")
    assert ok(other.get("/v1/models"))["data"] == []
    poor = boss.new_key("poor", tenant="poor", quotas={"queued_tokens": 5})
    refused(ask(stack, body, secret=poor.secret), 403, "quota_exceeded")


def test_a_full_class_does_as_the_contract_says(stack):
    reply = ask(stack, body := chat("Hello", max_tokens=2), "tiny")
    refused(reply, 429, "queue_class_full")
    assert reply.headers["Retry-After"] == "30"
    headers = ask(stack, body, "spilling").headers
    assert headers["X-Slackwater-Class"] == "batch"
    assert headers["X-Slackwater-Admission"] == "downgraded"


def test_waiting_is_bounded_and_shown(stack):
    with held(stack), ThreadPoolExecutor() as pool:
        streamed = pool.submit(ask, stack, chat("Hello", stream=True), "patient")
        reply = ask(stack, chat("Hello"), "hasty")
        assert "on hold" in refused(reply, 429, "resource_unavailable")
        assert reply.headers["Retry-After"] == "7"
        waiting = {"queue_class": "patient", "state": "waiting"}
        wait_until(lambda: metric(stack, "flex_queued_requests", **waiting) == 1)
        comment, error, _ = streamed.result().text.split("\n\n")
    assert comment == ": waiting"
    assert json.loads(error.removeprefix("data: "))["error"]["code"] == "resource_unavailable"
    assert metric(stack, "flex_requests_total", queue_class="hasty", outcome="refused") == 1


def test_a_disconnect_frees_the_engine_and_only_counts_are_kept(stack, engine):
    body = json.dumps(chat("A private matter", max_tokens=5)).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {SECRET}\r\n"
    head += f"X-Slackwater-Class: review\r\nContent-Length: {len(body)}\r\n\r\n"
    engine.stalls = lambda seen: said(seen) == "A private matter"
    with socket.create_connection(("127.0.0.1", stack.settings.port)) as connection:
        connection.sendall(head.encode() + body)
        [seen] = wait_until(lambda: list(filter(engine.stalls, engine.open)))
    wait_until(lambda: seen.disconnected)
    engine.stalls = None
    tokens = ok(ask(stack, chat("A private matter", max_tokens=5), "review"))["usage"]

    def counted():
        flex = ok(stack.http.get("/slackwater/v1/report"))["flex"]
        # The withdrawal may be saved a second before the answer is.
        return [u for u in flex if u["withdrawn"] and u["input_tokens"] >= tokens["prompt_tokens"]]

    assert wait_until(counted)[0]["output_tokens"] >= 5
    files = (path for path in stack.folder.rglob("*") if path.is_file())
    assert not any(b"private matter" in path.read_bytes() for path in files)


def test_at_the_gateway_the_flex_tier_takes_this_lane(stack, engine):
    body, url = chat("Hello", max_tokens=3), stack.gateway_url + CHAT
    secret = As(stack.http, SECRET).new_key("jobs-only").secret
    wait_until(lambda: ask(stack, body, secret=secret, url=url).status_code != 401)
    refused(ask(stack, body, secret=secret, url=url), 403, "queue_class_not_allowed")
    client = openai.OpenAI(base_url=f"{stack.gateway_url}/v1", api_key=secret)
    reply = client.chat.completions.create(**body, service_tier="flex")
    chunks = client.chat.completions.create(**body, service_tier="flex", stream=True)
    assert "".join(c.choices[0].delta.content for c in chunks) == reply.choices[0].message.content
    seen = engine.requests[-1]
    assert (is_line(seen), seen.priority, "service_tier" in seen.body) == (True, 10, False)


def test_flex_does_not_wait_for_its_tenants_batch(stack, engine):
    batch_id = stack.submit(chat_lines(30_000))
    stack.wait(batch_id, lambda batch: batch["request_counts"]["completed"])
    ok(ask(stack, chat("Hello", max_tokens=2)))
    assert ok(stack.http.post(f"/v1/batches/{batch_id}/cancel"))["status"] == "cancelling"


@pytest.mark.slow
def test_without_redis_a_live_stream_ends_in_an_error_when_its_worker_dies(tmp_path):
    with (
        SimEngine(replace(H100, plugin=True)) as engine,
        serving(tmp_path, engine, redis=False) as stack,
    ):
        body = chat("Hello", max_tokens=8000, extra_body={"ignore_eos": True})
        chunks = stack.openai.chat.completions.create(**body, stream=True)
        next(chunks)
        assert len(list(filter(is_line, engine.open))) == 1
        for process in map(psutil.Process, descendants(stack.process.pid)):
            if any(
                socket.raddr and socket.raddr.port == engine.port
                for socket in process.net_connections()
            ):
                os.kill(process.pid, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="interrupted"):
            list(chunks)


@pytest.mark.slow
def test_a_stopping_service_tells_its_callers_to_try_again(tmp_path, engine):
    with serving(tmp_path, engine) as stack, ThreadPoolExecutor() as pool:
        ok(stack.http.post("/slackwater/v1/hold", json={}))
        reply = pool.submit(ask, stack, chat("Hello"))
        waiting = {"queue_class": "batch", "state": "waiting"}
        wait_until(lambda: metric(stack, "flex_queued_requests", **waiting))
        assert stack.stop() == 0
        refused(reply.result(), 503, "unavailable")
        assert "Traceback" not in stack.log()


@pytest.mark.scaled_out
def test_an_api_elsewhere_is_served_and_its_requests_end_when_it_freezes(tmp_path, engine, state):
    """It shares no folder with the worker, and has no Redis."""
    (tmp_path / "api").mkdir()
    api = Stack(tmp_path / "api", engine.url, env=state | {"SLACKWATER_REDIS_URL": ""})
    api.command[3:6] = ["api"]
    with Stack(tmp_path, engine.url, env=state), api, ThreadPoolExecutor() as pool:
        wait_until(lambda: api.openai.models.list().data)
        assert api.openai.chat.completions.create(**chat("Hello", max_tokens=2)).choices

        engine.stalls = lambda seen: said(seen) == "Frozen"
        reply = pool.submit(ask, api, chat("Frozen", max_tokens=2))
        [seen] = wait_until(lambda: list(filter(engine.stalls, engine.open)))
        os.kill(api.process.pid, signal.SIGSTOP)
        try:
            wait_until(lambda: seen.disconnected)
        finally:
            engine.stalls = None
            os.kill(api.process.pid, signal.SIGCONT)
        ok(reply.result())
    assert "Traceback" not in api.log()
