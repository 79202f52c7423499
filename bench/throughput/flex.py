"""What the flex tier costs a caller, and the API."""

import asyncio
import time
from collections.abc import Iterator
from itertools import cycle, islice
from statistics import median

import aiohttp
import click

from app.infra.sockets import allow_many_connections
from bench.throughput import clients, usage
from bench.throughput.deployment import Deployment
from bench.throughput.engines import instant_engine
from bench.throughput.inputs import Body, chats
from bench.throughput.plan import Figure, Plan

_CHAT = "/v1/chat/completions"
_CALLERS = 64
_ROUNDS = 3


def flex(plan: Plan) -> Iterator[Figure]:
    """One caller's latency and 64 callers' rate, against the same callers going direct."""
    few, many = (list(chats(plan.scaled(n), plan.max_tokens).bodies()) for n in (300, 2000))
    with (
        instant_engine(plan.folder) as engine,
        # The direct callers have an engine of their own, or the service would give way to them.
        instant_engine(plan.folder) as twin,
        plan.service([engine]) as service,
    ):
        _wait_for_models(service)
        asyncio.run(_latencies(service.url, few[:2]))  # This starts a dispatcher.
        urls = twin, service.url
        direct, ours = (median(asyncio.run(_latencies(url, few))) * 1e3 for url in urls)
        rounds = [
            [asyncio.run(clients.script_rate(url, many, _CALLERS)) for url in urls]
            for _ in range(_ROUNDS)
        ]
    yield Figure("One caller, direct, p50", direct, "ms")
    yield Figure("Flex adds", ours - direct, "ms", at_most=25)
    yield Figure(f"{_CALLERS} callers, direct", median(rates[0] for rates in rounds), "requests/s")
    yield Figure(f"{_CALLERS} callers, flex", median(rates[1] for rates in rounds), "requests/s")
    yield Figure("Flex against direct", median(b / a for a, b in rounds), "times", at_least=0.8)


def waiting(plan: Plan) -> Iterator[Figure]:
    """5,000 flex requests wait through a hold, while a batch is polled."""
    allow_many_connections()
    small, count = chats(10, plan.max_tokens), plan.scaled(5000)
    with plan.service() as service:
        batch_id = service.create(service.upload(small.write(plan.folder)), small)
        service.finish(batch_id, small)
        bodies = list(islice(cycle(small.bodies()), count))
        alone, beside, seconds = asyncio.run(_wait_through_hold(service.url, batch_id, bodies))
        memory = max(service.each_process(usage.peak_megabytes).values())
    yield Figure(f"The largest process, with {count:,} waiting", memory, "MB", at_most=300)
    yield Figure("A poll with none waiting, p50", alone * 1e3, "ms")
    yield Figure("A poll beside them, against that", beside / alone, "times", at_most=2)
    yield Figure("All are answered after the release in", seconds, "s")


def _wait_for_models(service: Deployment) -> None:
    while not service.client.models.list().data:
        time.sleep(0.1)


async def _ask(session: aiohttp.ClientSession, body: Body) -> None:
    async with session.post(_CHAT, json=body) as reply:
        if not (await reply.json()).get("choices"):
            raise click.ClickException(f"A request got no answer: {await reply.text()}")


async def _latencies(url: str, bodies: list[Body]) -> list[float]:
    took = []
    async with aiohttp.ClientSession(url) as session:
        for body in bodies:
            asked_at = time.monotonic()
            await _ask(session, body)
            took.append(time.monotonic() - asked_at)
    return took


async def _wait_through_hold(
    url: str, batch_id: str, bodies: list[Body]
) -> tuple[float, float, float]:
    """A poll's median without the requests and beside them, and how long they then take to end."""

    async def queued() -> int:
        async with session.get("/dashboard/queues") as reply:
            return sum(queue["flex"]["requests"] for queue in await reply.json())

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        (await session.post("/slackwater/v1/hold", json={})).raise_for_status()
        alone = median(await clients.poll(url, batch_id, 1, 2.0))
        answers = asyncio.gather(*(_ask(session, body) for body in bodies))
        while await queued() < len(bodies) and not answers.done():
            await asyncio.sleep(0.5)
        beside = median(await clients.poll(url, batch_id, 1, 2.0))
        released_at = time.monotonic()
        (await session.post("/slackwater/v1/release", json={})).raise_for_status()
        await answers
    return alone, beside, time.monotonic() - released_at
