"""Streamed, sliced and resumed replies equal the plain one, on both engines."""

import asyncio

import pytest

from bench.engine import H100
from tests.support.calls import (
    MODEL,
    chat,
    comparable,
    prepared,
    run_for,
    run_with_pauses,
    text_of,
    traits_of,
)
from tests.support.engine import SimEngine
from workers.engines.vllm.client import Client
from workers.engines.vllm.failures import Failure, Kind
from workers.engines.vllm.metrics import WHOLE_PAGE, parse_metrics
from workers.engines.vllm.probe import Defaults
from workers.engines.vllm.shaping import CHAT, COMPLETIONS

# A small model goes on repeating this, in tokens that split nearly every character.
NON_ASCII = "🦀鱻 naïve 🧭龘, " * 6
SECRET = "The password is swordfish."


@pytest.fixture(
    scope="module", params=["simulated", pytest.param("real", marks=pytest.mark.real_vllm)]
)
def url(request):
    if request.param == "real":
        yield request.getfixturevalue("vllm_url")
    else:
        with SimEngine(H100, slowness=0.3) as engine:
            yield engine.url


@pytest.fixture
async def client(url):
    async with Client(url) as opened:
        yield opened


def completion(**fields):
    return {"model": MODEL, "prompt": f"{SECRET} {NON_ASCII}", "temperature": 0, **fields}


def non_ascii_chat(**fields):
    body = chat(f"Repeat: {NON_ASCII}", **fields)
    body["messages"].insert(0, {"role": "system", "content": SECRET})
    body["messages"].append({"role": "assistant", "content": NON_ASCII})
    return body | {"continue_final_message": True, "add_generation_prompt": False}


async def uncut(client, path, body):
    return await client.post(path, body, 10, "uncut")


async def assert_resumed_equals_uncut(client, cases, every, pauses=5):
    traits = await traits_of(client)

    async def one(path, body, every):
        call = await prepared(client, path, body, traits)
        assert call.work.resumable
        whole, answer = await asyncio.gather(
            uncut(client, path, body), run_with_pauses(call, every, pauses)
        )
        assert comparable(answer.body) == comparable(whole)
        assert answer.body["id"].partition("-")[0] == whole["id"].partition("-")[0]
        return call, answer

    return await asyncio.gather(*(one(*case, gap) for case in cases for gap in every))


async def test_a_plain_server_is_found_to_be_plain(client):
    traits = await traits_of(client)
    assert set(traits.patterns) == {CHAT, COMPLETIONS}
    assert traits.defaults == Defaults(penalties=frozenset(), max_tokens=None)


async def test_a_reassembled_stream_is_the_unstreamed_reply(client):
    traits = await traits_of(client)
    for path, body in [
        (CHAT, chat("Name a river.", max_tokens=6)),
        (CHAT, chat("Name a river.", max_tokens=6, seed=3, frequency_penalty=0.5)),
        (CHAT, chat("Name a river.", max_tokens=12, stop=["e", "a"])),
        (COMPLETIONS, completion(max_tokens=7)),
    ]:
        call, counts = await prepared(client, path, body, traits), []
        answer = await call.run(10, counts.append)
        assert comparable(answer.body) == comparable(await uncut(client, path, body))
        assert sum(counts) == answer.body["usage"]["completion_tokens"]
        assert not answer.resumed


async def test_cuts_inside_characters_leak_no_prompt(client):
    cases = [(COMPLETIONS, completion(max_tokens=40)), (CHAT, non_ascii_chat(max_tokens=40))]
    results = await assert_resumed_equals_uncut(client, cases, every=(3, 4, 5), pauses=12)
    assert all(answer.resumed for _, answer in results)
    assert not any(text_of(answer.body).isascii() for _, answer in results)
    # Tokens are given up only where a cut fell inside a character.
    assert any(call.wasted_tokens for call, _ in results)


async def test_a_stop_string_that_never_matches_loses_no_held_back_text(client):
    cases = [
        (CHAT, chat("Describe the sea.", max_tokens=36, stop="@@never@@")),
        (CHAT, non_ascii_chat(max_tokens=40, stop=["@@@"])),
    ]
    results = await assert_resumed_equals_uncut(client, cases, every=(9, 10))
    assert all(answer.resumed for _, answer in results)


async def test_a_stop_string_across_the_cut_still_stops(client):
    body = chat("Describe the sea.", max_tokens=30)
    text = text_of(await uncut(client, CHAT, body))
    stop = text[len(text) * 2 // 3 :][:14]
    cases = [
        (CHAT, body | {"stop": [stop], "include_stop_str_in_output": included})
        for included in (False, True)
    ]
    tokens = (await uncut(client, *cases[0]))["usage"]["completion_tokens"]
    results = await assert_resumed_equals_uncut(client, cases, range(tokens - 4, tokens), pauses=1)
    assert {answer.body["choices"][0]["stop_reason"] for _, answer in results} == {stop}
    assert any(answer.resumed for _, answer in results)


async def test_without_max_tokens_it_runs_past_16_to_an_end_token_that_stays_out(client):
    cases = [(CHAT, chat("In two sentences, what is the capital of France known for?"))]
    [(_, answer)] = await assert_resumed_equals_uncut(client, cases, every=(3,), pauses=1)
    assert answer.resumed
    assert answer.body["choices"][0]["finish_reason"] == "stop"
    assert answer.body["usage"]["completion_tokens"] > 3 + 16


async def test_special_tokens_in_the_middle_stay_out_and_other_settings_carry_over(client):
    cases = [
        (CHAT, chat("What is 2+2? Only the number.", max_tokens=32, ignore_eos=True)),
        (CHAT, chat("What is 2+2? Only the number.", max_tokens=32, ignore_eos=True, stop="@@")),
        (CHAT, chat("Describe the sea.", max_completion_tokens=24, repetition_penalty=1.3)),
    ]
    results = await assert_resumed_equals_uncut(client, cases, every=(6,))
    assert all(answer.resumed for _, answer in results)


async def test_without_a_generation_prompt_the_role_is_that_of_the_last_message(client):
    body = chat("Describe the sea.", max_tokens=16, ignore_eos=True, add_generation_prompt=False)
    results = await assert_resumed_equals_uncut(client, [(CHAT, body)], every=(5, 99), pauses=1)
    assert {answer.body["choices"][0]["message"]["role"] for _, answer in results} == {"user"}


async def test_a_pause_at_the_very_last_token_is_harmless(client):
    cases = [(CHAT, chat("Describe the sea.", max_tokens=8))]
    await assert_resumed_equals_uncut(client, cases, every=(7, 8), pauses=1)


async def test_what_cannot_be_resumed_starts_again_and_counts_the_waste(client):
    body = chat("Describe the sea.", max_tokens=24, seed=7, temperature=0.8)
    call = await prepared(client, CHAT, body)
    assert call.work.streams and not call.work.resumable
    answer = await run_with_pauses(call, every=4, pauses=1)
    assert comparable(answer.body) == comparable(await uncut(client, CHAT, body))
    assert not answer.resumed
    assert call.wasted_tokens >= 4


async def test_slices_fill_the_cache_under_the_requests_own_salt(client):
    body = chat("one two three four " * 60, max_tokens=16, cache_salt=f"salt-{id(client)}")
    call = await prepared(client, CHAT, body)
    assert call.work.sliceable
    await call.warm(96, 10)
    await call.warm(192, 10)
    before = parse_metrics(await client.page(WHOLE_PAGE))
    assert await run_for(call, 3) is None
    assert parse_metrics(await client.page(WHOLE_PAGE)).cache_hits - before.cache_hits >= 192

    await call.warm(call.work.prompt_tokens + 2, 10)
    answer = await call.run(10, lambda count: None)
    assert comparable(answer.body) == comparable(await uncut(client, CHAT, body))
    assert call.work.prompt_tokens == answer.body["usage"]["prompt_tokens"]


async def test_a_bad_schema_is_rejected_alike_streamed_and_unstreamed(client):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "nonsense"}}}
    body = chat("Hello", max_tokens=4, response_format=schema)
    call = await prepared(client, CHAT, body)
    assert call.work.streams
    with pytest.raises(Failure) as streamed:
        await call.run(10, lambda count: None)
    with pytest.raises(Failure) as unstreamed:
        await uncut(client, CHAT, body)
    assert (streamed.value.kind, streamed.value.status) == (Kind.REJECTED, 400)
    assert streamed.value.message == unstreamed.value.message


async def test_an_unknown_model_is_waited_for(client):
    with pytest.raises(Failure) as raised:
        await uncut(client, CHAT, chat("Hello", model="gone"))
    assert raised.value.status == 404
