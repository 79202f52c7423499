"""A table's texts go to /v1/embeddings many to a request."""

import asyncio
from types import SimpleNamespace

import httpx2
import pytest
from aiohttp import web

from tests.support.dispatching import Rig
from tests.support.engine import SimEngine, error
from tests.support.stack import wait_until
from workers.engines.vllm.call import Call
from workers.engines.vllm.client import Client
from workers.engines.vllm.failures import Failure
from workers.engines.vllm.packing import EMBEDDINGS, Packer

TABLE = {"endpoint": EMBEDDINGS, "user_metadata": {"slackwater_table": "x"}}


def rows(count):
    return [{"model": "test-model", "input": f"text {n} " * (1 + n % 7)} for n in range(count)]


def texts(seen):
    sent = seen.body["input"]
    return sent if isinstance(sent, list) else [sent]


def assert_vectors(engine, lines, bodies):
    for line, body in zip(lines, bodies, strict=True):
        assert line["response"]["body"]["data"] == engine.answer(EMBEDDINGS, body)["data"]


def test_packed_rows_get_their_own_vectors_and_the_tokens_add_up(rig, engine):
    bodies = rows(400)
    for body in bodies[::3]:
        body["dimensions"] = 4
    lines = rig.run(bodies, **TABLE)
    assert_vectors(engine, lines, bodies)
    sizes = [len(texts(seen)) for seen in rig.sent]
    assert len(sizes) < 150 and sum(sizes) == 400 and max(sizes) <= 64
    assert max(line["slackwater"].get("packed", 1) for line in lines) == max(sizes)
    whole = engine.answer(EMBEDDINGS, bodies[1] | {"input": [body["input"] for body in bodies]})
    used = sum(line["response"]["body"]["usage"]["prompt_tokens"] for line in lines)
    assert used == whole["usage"]["prompt_tokens"]


def test_the_lines_of_a_plain_batch_go_as_they_were_written(rig):
    rig.run(rows(100), endpoint=EMBEDDINGS)
    assert [len(texts(seen)) for seen in rig.sent] == [1] * 100


@pytest.mark.parametrize("status", [400, 500])
def test_a_bad_text_fails_only_its_own_row(rig, engine, status):
    bodies = rows(200)
    bodies[150]["input"] = "bad"
    engine.intercept = lambda seen: error(status, "No.") if "bad" in texts(seen) else None
    lines = rig.run(bodies, **TABLE)
    assert any(len(texts(seen)) > 1 and "bad" in texts(seen) for seen in rig.sent)
    assert lines.pop(150)["response"]["status_code"] == status
    del bodies[150]
    assert_vectors(engine, lines, bodies)


def packed(engine, count, then):
    async def main():
        async with Client(engine.url) as client:
            packer, calls = Packer(client), [Call(client, EMBEDDINGS, row) for row in rows(count)]
            return await then([asyncio.create_task(packer.run("b", call, 10)) for call in calls])

    return asyncio.run(main())


@pytest.mark.parametrize("indexes", [[0, 1], [0, 1, 1], [0, 1, 2, 2], [1, 2, 3]])
def test_a_reply_that_does_not_match_the_texts_answers_no_row(indexes):
    data = [{"index": index, "embedding": [0.0]} for index in indexes]
    with SimEngine(intercept=lambda _: web.json_response({"data": data})) as engine:
        ended = packed(engine, 3, lambda tasks: asyncio.gather(*tasks, return_exceptions=True))
    assert [type(result) for result in ended] == [Failure] * 3


def test_the_shared_request_is_closed_with_its_last_row():
    async def close(tasks):
        await asyncio.to_thread(wait_until, lambda: engine.open)
        tasks[0].cancel()
        await asyncio.sleep(0.1)
        assert len(engine.open) == 1
        tasks[1].cancel()
        await asyncio.to_thread(wait_until, lambda: not engine.open)

    with SimEngine(hang=True) as engine:
        packed(engine, 2, close)
    assert [seen.disconnected for seen in engine.requests] == [True]


@pytest.mark.real_vllm
def test_packed_vectors_equal_single_ones_on_real_vllm(services, vllm_embed_url):
    bodies = rows(300)
    bodies[200]["input"] = "far too long " * 200
    with Rig(services, SimpleNamespace(url=vllm_embed_url)) as rig:
        replies = [line["response"]["body"] for line in rig.run(bodies, **TABLE)]
    assert "256" in replies.pop(200)["error"]["message"]
    del bodies[200]
    assert len({reply["id"] for reply in replies}) < 100
    with httpx2.Client(base_url=vllm_embed_url, timeout=60, trust_env=False) as http:
        for body, reply in zip(bodies, replies, strict=True):
            alone = http.post(EMBEDDINGS, json=body).json()["data"][0]["embedding"]
            assert reply["data"][0]["embedding"] == pytest.approx(alone, abs=1e-5)
