"""A line's answer is the engine's one reply to the request as it was written."""

import asyncio

import pytest

from bench.engine import H100
from tests.support.calls import chat, comparable
from tests.support.engine import SimEngine
from workers.engines.vllm.call import Call, JoinedCall
from workers.engines.vllm.client import REQUEST_ID, Client
from workers.engines.vllm.failures import Failure, FailureKind
from workers.engines.vllm.metrics import WHOLE_PAGE, parse_metrics
from workers.engines.vllm.shaping import CHAT


@pytest.fixture
def engine():
    with SimEngine(H100, slowness=0.3) as running:
        yield running


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.real_vllm)])
def url(request):
    real = request.param == "real"
    return request.getfixturevalue("vllm_url") if real else request.getfixturevalue("engine").url


async def failure_of(attempt):
    with pytest.raises(Failure) as raised:
        await attempt
    return raised.value


async def test_a_closed_request_frees_the_engine_and_then_gets_the_direct_reply(url):
    async def until_running(count):
        while parse_metrics(await client.page(WHOLE_PAGE)).running != count:
            await asyncio.sleep(0.01)

    body = chat("Describe the sea.", max_tokens=120, ignore_eos=True, stop=["@@"])
    async with Client(url) as client, asyncio.timeout(100):
        call = Call(client, CHAT, body)
        attempt = asyncio.create_task(call.run(10))
        await until_running(1)
        assert attempt.cancel()
        await until_running(0)
        answer = await call.run(10)
        direct = await client.answer(CHAT, body, 10, {REQUEST_ID: "direct"})
        assert comparable(answer.body) == comparable(direct.body)
        await call.count_prompt()
    assert call.longest_prompt == answer.body["usage"]["prompt_tokens"]


async def test_a_bad_schema_is_rejected_and_an_unknown_model_is_named(url):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "nonsense"}}}
    async with Client(url) as client:
        bad = await failure_of(Call(client, CHAT, chat("Hi", response_format=schema)).run(10))
        gone = await failure_of(Call(client, CHAT, chat("Hi", model="gone")).run(10))
    assert (bad.kind, bad.status, gone.status) == (FailureKind.REJECTED, 400, 404)


@pytest.mark.parametrize(
    ("fault", "kind"), [("cut_streams", FailureKind.FAULT), ("abort_streams", FailureKind.DECLINED)]
)
async def test_half_a_stream_is_no_answer(engine, fault, kind):
    body = chat("Go on.", max_tokens=20)
    async with Client(engine.url) as client:
        call = JoinedCall(client, CHAT, body)
        setattr(engine, fault, 1)
        assert (await failure_of(call.run(10))).kind is kind
        (choice,) = (await call.run(10)).body["choices"]
    assert (
        choice["message"]["content"]
        == engine.answer(CHAT, body)["choices"][0]["message"]["content"]
    )


async def test_a_caller_s_headers_go_with_its_request(engine):
    trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    async with Client(engine.url) as client:
        call = Call(client, CHAT, chat("Hello", max_tokens=2))
        call.headers = {REQUEST_ID: "the caller's", "traceparent": trace}
        answer = await call.run(10)
    (seen,) = engine.requests
    assert answer.request_id == seen.headers["x-request-id"] == "the caller's"
    assert seen.headers["traceparent"] == trace


async def test_the_engine_never_has_two_requests_with_a_caller_s_id(engine):
    async with Client(engine.url) as client:
        calls = [Call(client, CHAT, chat("Hello", max_tokens=2)) for _ in range(3)]
        for call in calls:
            call.headers = {REQUEST_ID: "same"}
        await asyncio.gather(*(call.run(10) for call in calls))
        await calls[0].run(10)
    ids = [seen.headers["x-request-id"] for seen in engine.requests]
    assert len(set(ids)) == 4 and all(sent.startswith("same") for sent in ids)


async def test_a_server_that_is_gone_is_unreachable(engine):
    engine.stop()
    async with Client(engine.url) as client:
        assert (await failure_of(client.models())).kind is FailureKind.UNREACHABLE
