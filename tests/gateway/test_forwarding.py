import asyncio
import gzip
import signal

import aiohttp
import pytest
from aiohttp import web
from openai import AsyncOpenAI
from sqlalchemy import text, update

from app.backends.models import Backend
from app.gateway.signals import ChatAnswered, ChatArrived, ChatEnded
from tests.fleet.test_tls import add, pem, port  # noqa: F401


async def test_bytes_pass_unchanged_both_ways(rig):
    sent = '{ "model":"test-model", "prompt":"caf\\u00e9 水",\n"x":1.50 }'.encode()
    answer = gzip.compress(b'{"odd" :  1.50}')
    headers = {"Content-Encoding": "gzip", "X-Engine": "7"}
    rig.engine.intercept = lambda _: web.Response(status=418, body=answer, headers=headers)
    await rig.start()
    reply = await rig.http.post(
        "/v1/completions",
        data=sent,
        headers={"X-Request-Id": "abc", "Authorization": "Bearer theirs"},
        auto_decompress=False,
    )
    assert (reply.status, await reply.read(), reply.headers["X-Engine"]) == (418, answer, "7")
    [seen] = rig.engine.requests
    assert (seen.raw, seen.headers["x-request-id"]) == (sent, "abc")
    assert seen.headers["authorization"] == "Bearer theirs"


async def test_a_chat_is_announced_before_it_is_answered_and_then_measured(rig):
    await rig.start()
    await rig.listen()
    rig.engine.hang = True

    chat = asyncio.create_task(rig.chat(stream=True, max_tokens=40))
    await rig.until(lambda: rig.events)
    rig.engine.hang = False
    await (await chat).read()
    await rig.until(lambda: len(rig.events) == 3)
    arrived, answered, ended = rig.events
    assert list(map(type, rig.events)) == [ChatArrived, ChatAnswered, ChatEnded]
    assert arrived.id == answered.id == ended.id
    assert (arrived.prompt_tokens, ended.tokens) == (5, 40)
    assert answered.ttft >= rig.engine.profile.arrival_seconds


async def test_a_disconnect_reaches_the_engine_and_the_dispatcher(rig):
    await rig.start()
    await rig.listen()
    (await rig.endless_chat()).close()
    with pytest.raises(TimeoutError):
        body = {"prompt": "Once", "max_tokens": 8000}
        unstreamed = asyncio.create_task(rig.http.post("/v1/completions", json=body))
        await rig.until(lambda: len(rig.engine.requests) == 2)
        await asyncio.wait_for(unstreamed, 0.01)
    await rig.until(lambda: [s.disconnected for s in rig.engine.requests] == [True, True])
    await rig.until(lambda: sum(isinstance(event, ChatEnded) for event in rig.events) == 2)


async def test_a_stream_that_breaks_does_not_look_complete(rig):
    await rig.start()
    rig.engine.cut_streams = 1
    reply = await rig.chat(stream=True, max_tokens=20)
    with pytest.raises(aiohttp.ClientPayloadError):
        await reply.read()


async def test_chat_outlasts_redis_and_is_announced_again(rig, monkeypatch):
    monkeypatch.setattr("app.gateway.events._ROLL_CALL_SECONDS", 0.05)
    await rig.start()
    await rig.listen()
    rig.redis.stop()
    await rig.health_becomes(redis=False)
    assert (await rig.chat()).status == 200
    rig.redis.start()
    await rig.connected()
    rig.events.clear()
    await rig.chat(messages=[{"role": "user", "content": "x" * 400}])
    await rig.until(lambda: any(getattr(e, "prompt_tokens", 0) > 100 for e in rig.events))


async def test_chat_does_not_wait_for_a_redis_that_hangs(rig, monkeypatch):
    monkeypatch.setattr("app.gateway.events._ROLL_CALL_SECONDS", 0.05)
    await rig.start()
    await rig.listen()
    monkeypatch.setattr("app.gateway.events._TIMEOUT_SECONDS", 0.5)
    rig.redis.process.send_signal(signal.SIGSTOP)
    assert (await rig.chat()).status == 200
    await rig.health_becomes(redis=False)


async def test_chat_and_keys_outlast_the_database(rig):
    key = rig.key("boss", operator=True)
    await rig.start()
    with rig.services.db.write() as session:
        session.execute(text("ALTER TABLE api_keys RENAME TO unreachable"))
    await rig.health_becomes(database=False)
    assert [(await rig.chat(key)).status, (await rig.chat()).status] == [200, 401]


async def test_only_inference_routes_are_forwarded(rig):
    await rig.start()
    for method, path in [
        ("POST", "/pause"),
        ("POST", "/v1/load_lora_adapter"),
        ("GET", "/metrics"),
    ]:
        reply = await rig.http.request(method, path)
        assert (reply.status, (await reply.json())["error"]["code"]) == (404, "route_not_forwarded")
    assert rig.engine.requests == []
    assert (await (await rig.http.post("/tokenize", json={"prompt": "a b"})).json())["count"] == 2


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"{", 400), (b"[]", 400), (b"\xff\xfe\xfd", 400), (b"[" * 5000, 400), (b" " * 9000, 413)],
    ids=["cut", "array", "binary", "deep", "large"],
)
async def test_a_bad_body_is_refused_in_openais_shape(rig, body, status):
    await rig.start(max_line_bytes=8000)
    reply = await rig.http.post("/v1/chat/completions", data=body)
    assert (reply.status, rig.engine.requests) == (status, [])
    assert (await reply.json())["error"]["message"].startswith("The body")


@pytest.mark.parametrize("value", [b"[]", b"{}", b"0", b'"ab"'])
async def test_a_small_gzip_of_millions_of_values_is_refused_before_it_is_parsed(rig, value):
    await rig.start()
    body = gzip.compress(b'{"prompt":[%b]}' % b",".join([value] * 2_100_000), 1)
    reply = await rig.http.post("/v1/completions", data=body, headers={"Content-Encoding": "gzip"})
    assert (reply.status, (await reply.json())["error"]["code"]) == (413, "too_many_values")


async def test_no_odd_field_makes_the_gateway_fail(rig):
    rig.engine.intercept = lambda _: web.Response()
    await rig.start()
    values = ["null", "{}", "[[]]", "true", "NaN", "1e999", "9" * 400, '"\\ud800"']
    values += ["[" * depth + "]" * depth for depth in range(900, 1000, 3)]
    for value in values:
        fields = ",".join(f'"{name}":{value}' for name in ("model", "priority", "n", "messages"))
        reply = await rig.http.post("/v1/chat/completions", data=f"{{{fields}}}")
        assert reply.status in (200, 400), value
    reply = await rig.http.post("/v1/completions", data=b"{}", headers={"Content-Encoding": "gzip"})
    assert reply.status == 400


async def test_a_request_goes_to_a_backend_with_its_model(rig):
    other = rig.add_backend("other", model="small")
    with rig.services.db.write() as session:
        session.execute(update(Backend).where(Backend.name == "other").values(models={"small": {}}))
    await rig.start()
    assert (await rig.chat(model="small")).status == 200
    assert (len(other.requests), rig.engine.requests) == (1, [])
    listed = await (await rig.http.get("/v1/models")).json()
    assert [card["id"] for card in listed["data"]] == ["test-model", "small"]


async def test_a_backend_that_is_down_is_passed_over(rig):
    other = rig.add_backend("other")
    await rig.start()
    rig.engine.stop()
    assert (await rig.chat()).status == 200
    other.stop()
    assert (await rig.chat()).status == 502
    rig.engine.start()
    assert (await rig.chat()).status == 200


async def test_a_draining_backend_gets_chat_only_when_no_other_can(rig):
    other = rig.add_backend("other")
    with rig.services.db.write() as session:
        session.execute(update(Backend).where(Backend.name == "main").values(draining=True))
    await rig.start()
    await rig.endless_chat()
    assert (await rig.chat()).status == 200
    assert (len(rig.engine.requests), len(other.requests)) == (0, 2)
    other.stop()
    await rig.chat()
    assert (await rig.chat()).status == 200


async def test_a_backend_s_own_authority_is_trusted(rig, pem, port):  # noqa: F811
    assert add(rig.services, f"https://localhost:{port}", "--ca", pem).exit_code == 0
    await rig.start()
    cards = (await (await rig.http.get("/v1/models")).json())["data"]
    assert {card["id"] for card in cards} == {"test-model", "secure"}


@pytest.mark.real_vllm
async def test_real_streams_are_counted_on_every_route(rig, vllm_url):
    with rig.services.db.write() as session:
        session.execute(update(Backend).values(url=vllm_url))
    await rig.start()
    await rig.listen()
    ask = {"model": "test-model", "temperature": 0, "stream": True}
    messages = [{"role": "user", "content": "Name a river."}]
    async with AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="none") as client:
        chunks = await client.chat.completions.create(**ask, messages=messages, max_tokens=4)
        assert "".join([chunk.choices[0].delta.content async for chunk in chunks]).strip()
    for path, body in {
        "/v1/completions": {"prompt": "Once upon", "max_tokens": 4},
        "/v1/responses": {"input": messages, "max_output_tokens": 4},
        "/v1/messages": {"messages": messages, "max_tokens": 4},
    }.items():
        await (await rig.http.post(path, json=ask | body, raise_for_status=True)).read()
    await rig.until(lambda: len(rig.events) == 12)
    assert [(ended.tokens, ended.tpot > 0) for ended in rig.events[2::3]] == [(4, True)] * 4
