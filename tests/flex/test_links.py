"""Links over a real socket and a real Redis."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import redis

from app.flex import pipes
from app.flex.links import Link
from app.flex.messages import Events, Withdraw
from app.settings import Settings
from tests.support.servers import Redis


@pytest.fixture(scope="module")
def redis_url():
    with Redis() as server:
        yield server.url()


@asynccontextmanager
async def both_ends(folder, redis_url):
    """With Redis, the two have no folder in common."""
    owner, accepted = Settings(folder, redis_url=redis_url), asyncio.Queue()
    listening = asyncio.create_task(pipes.listen(owner, "abc", accepted.put_nowait))
    await asyncio.sleep(0.05)
    pipe = await pipes.connect(replace(owner, data_dir=folder / "x") if redis_url else owner, "abc")
    try:
        yield pipe, accepted
    finally:
        listening.cancel()
        await asyncio.wait([listening])


@pytest.mark.parametrize("through_redis", [False, True])
async def test_all_that_is_sent_before_closing_arrives_in_order(tmp_path, redis_url, through_redis):
    sent = [Withdraw(1), Events(2, 0, b"\0\xff\n" * 12_000_000), Events(3, 7, b"")]
    async with both_ends(tmp_path, redis_url if through_redis else None) as (pipe, accepted):
        link, heard = Link(pipe), []
        for message in sent:
            link.send(message)
        link.close()
        sending = asyncio.create_task(link.run(print))
        await Link(await accepted.get()).run(heard.append)
        await sending
    assert heard == sent
    assert not list(tmp_path.glob("*.sock"))


async def test_a_frame_that_redis_loses_breaks_the_link(tmp_path, redis_url):
    async with both_ends(tmp_path, redis_url) as (pipe, accepted):
        link, heard = Link(pipe), []
        sending = asyncio.create_task(link.run(print))
        other = await accepted.get()
        with redis.Redis.from_url(redis_url) as client:
            while not client.keys("*:up"):
                await asyncio.sleep(0.01)
            client.flushall()
        link.send(Withdraw(1))
        await Link(other).run(heard.append)
        sending.cancel()
    assert heard == []


async def test_silence_breaks_the_link(tmp_path):
    skipped = []
    async with both_ends(tmp_path, None) as (pipe, _):
        link = Link(pipe, lambda: time.monotonic() + sum(skipped))
        running = asyncio.create_task(link.run(print))
        await asyncio.sleep(0.05)
        assert not running.done()
        skipped.append(5)
        await asyncio.wait_for(running, 3)
