import asyncio
import json

import pytest

from app.gateway.events import OpenChats, subscribe
from app.gateway.meter import Meter
from app.gateway.signals import ChatArrived, ChatEnded

ROLE = b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'
TOKEN = b'data: {"choices":[{"delta":{"content":"a \\"choices\\":[] b"}}]}\n\n'
USAGE = b'data: {"choices":[],"usage":{"completion_tokens":9}}\n\ndata: [DONE]\n\n'


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    ("opening", "token"),
    [
        (ROLE + b": ping\n\n", TOKEN),
        (ROLE.replace(b"\n", b"\r\n"), TOKEN.replace(b"\n", b"\r\n")),
        (b"event: response.created\ndata: {}\n\n", b"event: response.output_text.delta\n\n"),
        (b"event: message_start\ndata: {}\n\n", b"event: content_block_delta\ndata: {}\n\n"),
    ],
    ids=["chat", "crlf", "responses", "messages"],
)
def test_tokens_are_timed_however_the_bytes_are_cut(opening, token, size):
    meter = Meter(streams=True)
    for now, data in [(1, opening), (3, token), (4, token), (7, token), (9, b"data: [DONE]\n\n")]:
        for at in range(0, len(data), size):
            meter.feed(data[at : at + size], now)
    assert (meter.first_token_at, meter.tokens, meter.tpot) == (3, 3, 2)


def test_usage_corrects_the_count_and_choices_share_it():
    meter = Meter(streams=True, choices=3)
    meter.feed(TOKEN, 1)
    meter.feed(TOKEN + USAGE, 5)
    assert (meter.tokens, meter.tpot) == (9, 2)


def test_an_unstreamed_reply_has_a_count_and_no_times():
    meter = Meter(streams=False)
    meter.feed(b'{"usage":{"completion_tokens":1', 1)
    meter.feed(b"23}}", 2)
    assert (meter.tokens, meter.first_token_at, meter.tpot) == (123, None, None)


def hear(chats, now, *message):
    return chats.hear(json.dumps(message).encode(), now)


def test_the_roll_call_ends_a_chat_whose_end_was_lost():
    chats = OpenChats()
    assert hear(chats, 0, "one", "arrived", "a", 5) == [ChatArrived("a", 5)]
    hear(chats, 0, "one", "arrived", "b", 5)
    hear(chats, 0, "two", "arrived", "c", 5)
    assert hear(chats, 1, "one", "open", "b") == [ChatEnded("a", 0, None)]
    assert hear(chats, 2, "one", "ended", "a", 3, 0.5) == []


def test_a_silent_gateway_takes_only_its_own_chats_along():
    chats = OpenChats()
    hear(chats, 0, "dead", "arrived", "a", 5)
    hear(chats, 0, "alive", "arrived", "b", 5)
    hear(chats, 9, "alive", "open", "b")
    assert chats.end_silent(10) == [ChatEnded("a", 0, None)]
    assert hear(chats, 11, "alive", "ended", "b", 3, 0.5) == [ChatEnded("b", 3, 0.5)]


def test_strange_messages_and_unknown_chats_are_ignored():
    chats = OpenChats()
    assert chats.hear(b"\xff", 0) == hear(chats, 0, "one", "arrived", 1) == []
    assert hear(chats, 0, "one", "answered", "never-arrived", 0.5) == []


async def test_a_subscriber_stops_at_whatever_step_it_is_cancelled(redis, monkeypatch):
    """One that went on would keep its dispatcher from giving back the lease."""
    monkeypatch.setattr("app.gateway.events._ROLL_CALL_SECONDS", 0)  # so that it is always pinging
    redis.start()
    for steps in range(1, 120):
        listening = asyncio.ensure_future(anext(subscribe(redis.url, "main")))
        for _ in range(steps):
            await asyncio.sleep(0)
        listening.cancel()
        await asyncio.wait([listening], timeout=10)
        assert listening.cancelled(), steps
