import asyncio

import aiohttp
import pytest
from yarl import URL


def full_at_one(**when_full):
    return {"limits": {"open_requests": 1}, "when_full": when_full}


def told(reply):
    headers = reply.headers
    return reply.status, headers["X-Slackwater-Class"], headers["X-Slackwater-Admission"]


async def fill_queue(rig, places):
    """Send one more than fit. The refusal of that one shows that the others are waiting."""
    chats = [asyncio.create_task(rig.chat()) for _ in range(places + 1)]
    [refused], waiting = await asyncio.wait(chats, return_when=asyncio.FIRST_COMPLETED)
    assert told(refused.result()) == (429, "interactive", "rejected")
    return list(waiting)


async def test_queue_waits_up_to_its_bound(rig):
    rig.contract(full_at_one(action="queue", queue_limit=2))
    await rig.start()
    holder = await rig.endless_chat()
    assert told(holder) == (200, "interactive", "accepted")
    waiting = await fill_queue(rig, 2)
    assert len(rig.engine.requests) == 1
    holder.close()
    assert [told(await chat) for chat in waiting] == [(200, "interactive", "queued")] * 2


async def test_a_caller_who_leaves_the_queue_takes_no_place_along(rig):
    rig.contract(full_at_one(action="queue", queue_limit=2))
    await rig.start()
    holder = await rig.endless_chat()
    leaves, stays = await fill_queue(rig, 2)
    leaves.cancel()
    holder.close()
    assert (await stays).status == (await rig.chat()).status == 200


async def test_reject_says_when_to_try_again(rig):
    rig.contract(full_at_one(action="reject", retry_after_seconds=7))
    await rig.start()
    async with await rig.endless_chat():
        reply = await rig.chat()
    assert (told(reply), reply.headers["Retry-After"]) == ((429, "interactive", "rejected"), "7")


async def test_downgrade_takes_the_other_classes_priority_and_limits(rig):
    rig.contract(full_at_one(action="downgrade", to="agent"), full_at_one(action="reject"))
    await rig.start()
    async with await rig.endless_chat(), await rig.endless_chat() as second:
        assert told(second) == (200, "agent", "downgraded")
        assert told(await rig.chat()) == (429, "agent", "rejected")
    assert [seen.priority for seen in rig.engine.requests] == [0, 5]


async def test_reroute_sends_only_the_overflow_to_the_named_backend(rig):
    spare = rig.add_backend("spare", profile=rig.engine.profile)
    rig.contract(full_at_one(action="reroute", to="spare"))
    await rig.start()
    async with await rig.endless_chat(), await rig.endless_chat() as second:
        assert told(second) == (200, "interactive", "rerouted")
        assert told(await rig.chat()) == (429, "interactive", "rejected")
    assert len(rig.engine.requests) == len(spare.requests) == 1


async def test_a_timeout_closes_the_request_and_frees_its_place(rig):
    rig.contract({"limits": {"open_requests": 1, "timeout_seconds": 1}})
    await rig.start()
    assert (await rig.chat(max_tokens=8000, ignore_eos=True)).status == 504
    with pytest.raises(aiohttp.ClientPayloadError):
        await (await rig.endless_chat()).read()
    await rig.until(lambda: [seen.disconnected for seen in rig.engine.requests] == [True, True])


async def test_bodies_that_are_still_arriving_count_against_their_tenant(rig):
    await rig.start()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 30000000\r\n\r\n{"
    ends = [await asyncio.open_connection("127.0.0.1", URL(rig.url).port) for _ in range(5)]
    for _, writer in ends:
        writer.write(head)
    replies = [asyncio.create_task(reader.readline()) for reader, _ in ends]
    [refused], _ = await asyncio.wait(replies, return_when=asyncio.FIRST_COMPLETED)
    assert b" 429 " in refused.result()
    assert (await rig.chat()).status == 200
    for _, writer in ends:
        writer.close()
    await asyncio.wait(replies)


async def test_open_chats_may_hold_only_so_much_memory(rig, monkeypatch):
    monkeypatch.setattr("app.gateway.proxy._FORWARDED_BYTES", 1)
    await rig.start()
    holder = await rig.endless_chat()
    reply = await rig.chat()
    assert (reply.status, (await reply.json())["error"]["code"]) == (429, "too_many_waiting")
    holder.close()
