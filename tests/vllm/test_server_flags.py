"""What a server's own settings and faults do to a call."""

import pytest

from bench.engine import H100
from tests.support.calls import chat, comparable, prepared, run_for, run_with_pauses, traits_of
from tests.support.engine import SimEngine, error
from workers.engines.vllm import call as call_module
from workers.engines.vllm.client import Client
from workers.engines.vllm.cutting import Cut
from workers.engines.vllm.failures import Failure, Kind
from workers.engines.vllm.shaping import CHAT, COMPLETIONS


@pytest.fixture
def engine():
    with SimEngine(H100, slowness=0.3) as running:
        yield running


@pytest.fixture
async def client(engine):
    async with Client(engine.url) as opened:
        yield opened


def ignore(count):
    pass


async def kind_of_failure(attempt):
    with pytest.raises(Failure) as raised:
        await attempt
    return raised.value.kind


async def test_behind_a_reasoning_parser_chat_is_sent_whole(engine, client):
    engine.reasoning = True
    body = chat("Think.", max_tokens=20)
    call = await prepared(client, CHAT, body)
    assert not call.work.streams and not call.work.resumable
    answer = await call.run(10, ignore)
    assert comparable(answer.body) == comparable(engine.answer(CHAT, body))


async def test_a_parser_that_appears_after_the_probe_is_caught_in_the_stream(engine, client):
    body = chat("Think.", max_tokens=20)
    call = await prepared(client, CHAT, body)
    engine.reasoning = True
    assert await kind_of_failure(call.run(10, ignore)) is Kind.INTERRUPTED
    answer = await call.run(10, ignore)
    assert comparable(answer.body) == comparable(engine.answer(CHAT, body))


async def test_a_servers_token_limit_does_not_count_anew(engine, client):
    engine.max_new_tokens = 40
    call = await prepared(client, CHAT, chat("Go on."))
    answer = await run_with_pauses(call, every=10, pauses=2)
    assert answer.resumed
    assert answer.body["usage"]["completion_tokens"] == 40
    assert not (await prepared(client, CHAT, chat("Go on.", max_tokens=41))).work.resumable


async def test_a_servers_default_penalty_forbids_resuming_unless_switched_off(engine, client):
    engine.presence_penalty = 0.5
    assert not (await prepared(client, CHAT, chat("Go on."))).work.resumable
    call = await prepared(client, CHAT, chat("Go on.", presence_penalty=0, max_tokens=40))
    assert (await run_with_pauses(call, every=5, pauses=1)).resumed
    assert engine.requests[-1].body["presence_penalty"] == 0


async def test_a_server_that_hides_its_defaults_is_not_resumed_on(engine, client):
    engine.intercept = lambda seen: error(403, "No.") if seen.path == "/v1/responses" else None
    call = await prepared(client, CHAT, chat("Go on."))
    assert call.work.streams and not call.work.resumable


async def test_without_tokenize_a_request_goes_as_it_is(engine, client):
    engine.tokenize = False
    body = chat("Hello", max_tokens=3, some_new_field={"a": [1]})
    call = await prepared(client, CHAT, body)
    await call.run(10, ignore)
    assert [seen.body for seen in engine.requests] == [body | {"priority": 10}]


async def test_a_continuation_carries_salt_and_priority_under_a_fresh_id(engine, client):
    call = await prepared(
        client, CHAT, chat("Go on.", max_tokens=40, cache_salt="s", request_id="r")
    )
    engine.requests.clear()
    await run_with_pauses(call, every=5, pauses=1)
    first, second = engine.requests
    assert first.disconnected
    assert (second.path, second.body["cache_salt"], second.priority) == (COMPLETIONS, "s", 10)
    assert "request_id" not in first.body
    assert first.headers["x-request-id"] != second.headers["x-request-id"]


async def test_the_limit_of_a_continuation_stays_within_the_context():
    with SimEngine(H100, slowness=0.3, max_model_len=80) as engine:
        async with Client(engine.url) as client:
            body = chat("word " * 20, max_tokens=79, ignore_eos=True)
            answer = await run_with_pauses(await prepared(client, CHAT, body), every=5, pauses=2)
        assert answer.resumed
        assert comparable(answer.body) == comparable(engine.answer(CHAT, body))


async def test_a_leaked_prompt_is_never_reported(engine, client, monkeypatch):
    """The last line of defence, should a cut ever fall inside a character."""

    async def inside_a_character(leg, stops, detokenize):
        for count in range(1, len(leg.ids)):
            if (await detokenize(leg.ids[:count])).endswith("\ufffd"):
                return Cut(count, "")
        raise AssertionError("the answer has no split character")

    monkeypatch.setattr(call_module, "find_cut", inside_a_character)
    body = chat("The password is swordfish.", max_tokens=90, ignore_eos=True)
    call = await prepared(client, CHAT, body)
    await run_for(call, 50)
    assert await kind_of_failure(call.run(10, ignore)) is Kind.INTERRUPTED
    assert comparable((await call.run(10, ignore)).body) == comparable(engine.answer(CHAT, body))


async def test_a_refused_slice_or_continuation_does_not_fail_the_line(engine, client):
    body = chat("word " * 40, max_tokens=40)
    call = await prepared(client, CHAT, body)
    engine.intercept = lambda seen: error(400, "No.") if seen.path == COMPLETIONS else None
    assert await kind_of_failure(call.warm(16, 10)) is Kind.INTERRUPTED
    assert not call.work.sliceable
    await run_for(call, 5)
    assert await kind_of_failure(call.run(10, ignore)) is Kind.INTERRUPTED
    assert comparable((await call.run(10, ignore)).body) == comparable(engine.answer(CHAT, body))


@pytest.mark.parametrize(
    ("fault", "kind"), [("cut_streams", Kind.FAULT), ("abort_streams", Kind.DECLINED)]
)
async def test_half_an_answer_is_no_answer(engine, client, fault, kind):
    body = chat("Go on.", max_tokens=20)
    call = await prepared(client, CHAT, body)
    setattr(engine, fault, 1)
    assert await kind_of_failure(call.run(10, ignore)) is kind
    assert comparable((await call.run(10, ignore)).body) == comparable(engine.answer(CHAT, body))


async def test_an_old_server_gets_the_request_again_without_priority(engine, client):
    engine.refuse_priority = True
    for _ in range(2):
        await client.post(CHAT, chat("Hello", max_tokens=2), 10, "id")
    assert [seen.priority for seen in engine.requests] == [10, None, None]
    assert client.refuses_priority


async def test_a_server_that_is_gone_is_unreachable(engine, client):
    engine.stop()
    assert await kind_of_failure(traits_of(client)) is Kind.UNREACHABLE
