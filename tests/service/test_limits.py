"""A body is refused, or made to wait, before it takes memory."""

import asyncio
import json

import httpx2
import pytest
from fastapi.routing import iter_route_contexts

from app.flex.service import TENANT_BYTES
from app.http import bodies
from app.main import create_app
from tests.support.policy import As, refused

MB = 1024**2
CHAT = "/v1/chat/completions"
FORM = {"Content-Type": "multipart/form-data; boundary=b"}


class Senders:
    """Calls whose bodies stop after their first bytes, until the test ends."""

    def __init__(self, client):
        self.client, self.calls, self.being_read = client, [], 0

    async def start(self, path, headers, first=b" "):
        """Returns the reply, or None once the service waits for more of the body."""
        reading = asyncio.get_running_loop().create_future()

        async def body():
            yield first
            self.being_read += 1
            reading.set_result(None)
            await asyncio.Event().wait()

        call = asyncio.create_task(self.client.post(path, content=body(), headers=headers))
        self.calls.append(call)
        await asyncio.wait([call, reading], return_when=asyncio.FIRST_COMPLETED)
        return call.result() if call.done() else None

    async def leave(self):
        for call in self.calls:
            call.cancel()
        await asyncio.wait(self.calls)


@pytest.fixture
async def senders(services):
    transport = httpx2.ASGITransport(app := create_app(services))
    async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        yield (started := Senders(client))
        await started.leave()
    await app.state.flex.close()


def sized(size):
    return {"Content-Length": str(size)}


async def test_flex_bodies_that_are_still_arriving_count_against_their_tenant_alone(senders, http):
    boss = As(http).new_key("boss", operator=True)
    a, b = (boss.new_key(name, tenant=name).headers | sized(30 * MB) for name in "ab")
    replies = [await senders.start(CHAT, a) for _ in range(20)]
    assert replies[:4] == [None] * 4 and senders.being_read == 4
    for reply in replies[4:]:
        refused(reply, 429, "too_many_waiting")
    assert await senders.start(CHAT, b) is None
    await senders.leave()
    assert await senders.start(CHAT, a) is None


async def test_a_body_that_does_not_announce_its_size_counts_as_it_arrives(senders):
    for _ in range(4):
        assert await senders.start(CHAT, sized(TENANT_BYTES // 4 - 100)) is None
    assert await senders.start(CHAT, {}, b" " * 300) is None
    refused(await senders.start(CHAT, {}, b" " * 300), 429, "too_many_waiting")


@pytest.mark.parametrize("path", [CHAT, "/v1/files", "/v1/batches"])
async def test_a_client_that_falls_silent_loses_its_room(senders, monkeypatch, path):
    monkeypatch.setattr(bodies, "SILENCE_SECONDS", 0.01)
    await senders.start(path, FORM, b"--b")
    refused(await senders.calls[0], 408, "request_timeout")


async def test_large_bodies_of_unknown_callers_share_one_room_that_small_ones_do_not_need(senders):
    replies = [await senders.start("/v1/batches", sized(2 * MB)) for _ in range(17)]
    assert replies[:16] == [None] * 16
    refused(replies[16], 429, "too_many_waiting")
    reply = await senders.client.post("/v1/batches", json={"input_file_id": "x"})
    refused(reply, 404, "not_found")


async def test_only_so_many_large_uploads_are_read_at_once_and_small_ones_pass(senders):
    for _ in range(8):
        assert await senders.start("/v1/files", FORM, b"--b") is None
    waiting = asyncio.create_task(senders.start("/v1/files", FORM, b"--b"))
    small = {"files": {"file": b"{}"}, "data": {"purpose": "batch"}}
    assert (await senders.client.post("/v1/files", **small)).status_code == 200
    assert senders.being_read == 8
    senders.calls[0].cancel()
    assert (await waiting, senders.being_read) == (None, 9)


async def test_every_route_refuses_a_huge_body_unread(senders, services):
    upload = {"bytes": 1, "filename": "a", "purpose": "batch"}
    upload_id = (await senders.client.post("/v1/uploads", json=upload)).json()["id"]
    routes = iter_route_contexts(create_app(services).routes)
    paths = [route.path for route in routes if "POST" in (route.methods or ())]
    assert len(paths) > 30
    for path in paths:
        reply = await senders.start(path.replace("{upload_id}", upload_id), FORM | sized(2**40))
        assert reply.status_code == 413, path
    assert senders.being_read == 0


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (json.dumps([0] * 30_000), "20,000 opening brackets"),
        ("[" * 950 + "]" * 950, "metadata.a"),
        ("[" * 15_000 + "]" * 15_000, "error parsing the body"),
    ],
    ids=["wide", "deep", "deeper"],
)
def test_a_body_of_many_values_is_refused(http, value, said):
    body = f'{{"input_file_id": "x", "metadata": {{"a": {value}}}}}'
    reply = http.post("/v1/batches", content=body, headers={"Content-Type": "application/json"})
    assert (reply.status_code, said in reply.text) == (400, True), reply.text


def test_a_prompt_that_would_multiply_a_large_cell_is_refused_unread(rig):
    table = rig.upload(b"text\n" + b"x" * MB).json()["id"]
    reply = rig.http.post("/dashboard/table", json={"file_id": table, "prompt": "{text}" * 65})
    assert "repeats a column" in refused(reply, 400, None)
