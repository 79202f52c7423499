"""Measures what the gateway adds to a chat's latency: `python -m bench.gateway_overhead`.

The same streamed request goes straight to an instant simulated engine and through the gateway, in
turns. The engine, the gateway and Redis are processes of their own. The request takes the
gateway's longest path: a key is checked, the body is guarded and given a priority, and the events
are published to a subscriber.
"""

import asyncio
import os
import platform
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import aiohttp
import click
import orjson
from redis import Redis

from app.access.caller import LOCAL_CALLER
from app.fleet.registry import register
from app.gateway.events import OpenChats, channel
from app.gateway.signals import ChatEnded
from app.infra.schema import migrate
from app.infra.services import Services
from app.keys.schemas import KeyRequest
from app.keys.service import create_key
from app.settings import Settings
from bench.processes import free_port, running, slackwater
from workers.runtime.embedded import find_redis

_WARM_UP = 50
# Chats seldom come back to back. In a pause the processes go to sleep, and waking them counts.
_PAUSE_SECONDS = 0.005

Timing = tuple[float, float]
"""Milliseconds to the first bytes of the body, and to the last."""


@click.command()
@click.option("--requests", type=click.IntRange(20, 100_000), default=2000, show_default=True)
@click.option("--prompt-words", type=click.IntRange(1, 8000), default=96, show_default=True)
@click.option("--output-tokens", type=click.IntRange(1, 64), default=32, show_default=True)
def main(requests: int, prompt_words: int, output_tokens: int) -> None:
    body = {
        "model": "test-model",
        "messages": [{"role": "user", "content": " tide" * prompt_words}],
        "max_tokens": output_tokens,
        "stream": True,
    }
    with _stack() as (urls, redis_url, key):
        direct, proxied, announced = asyncio.run(
            _measure(urls, redis_url, key, orjson.dumps(body), requests)
        )
    click.echo(
        f"{requests} streamed chats each way, one at a time, {prompt_words} words in and "
        f"{output_tokens} tokens out.\n"
        f"Redis carried {announced} of {_WARM_UP + requests} chats, warm-up included.\n"
        f"Instant simulated engine, loopback, {os.cpu_count()} cores, {platform.machine()}, "
        f"Python {platform.python_version()}. Milliseconds:\n"
    )
    click.echo(f"{'':22}{'direct':>8}{'gateway':>9}{'added':>8}  95% interval")
    for column, name in enumerate(("first token", "whole reply")):
        pairs = [(a[column], b[column]) for a, b in zip(direct, proxied, strict=True)]
        for percentile in (50, 95):
            without, through = _percentiles(pairs, percentile)
            low, high = _interval(pairs, percentile)
            click.echo(
                f"{f'{name}, p{percentile}':22}{without:8.2f}{through:9.2f}{through - without:8.2f}"
                f"  {low:.2f} to {high:.2f}"
            )


@contextmanager
def _stack() -> Iterator[tuple[list[str], str, str]]:
    redis = find_redis()
    if redis is None:
        raise click.ClickException("The gateway needs redis-server or valkey-server on PATH.")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ports = free_port(), free_port()
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        with closing(Services.open(Settings(data_dir=Path(folder)))) as services:
            migrate(services.db)
            register(services.db, f"engine={urls[0]}")
            request = KeyRequest.model_validate(
                {"name": "bench", "operator": True, "gateway_class": "agent"}
            )
            key = create_key(services, LOCAL_CALLER, request).secret

        log, redis_url = Path(folder, "log"), f"unix://{folder}/redis"
        redis_flags = ["--port", "0", "--unixsocket", f"{folder}/redis", "--save", ""]
        stack.enter_context(running([redis, *redis_flags], log))
        engine = slackwater("sim-engine", "--instant", "--port", ports[0])
        stack.enter_context(running(engine, log, f"{urls[0]}/health"))
        state = "--data-dir", folder, "--redis-url", redis_url
        gateway = slackwater("gateway", "--gateway-port", ports[1], *state)
        stack.enter_context(running(gateway, log, f"{urls[1]}/healthz"))
        yield urls, redis_url, key


async def _measure(
    urls: list[str], redis_url: str, key: str, body: bytes, requests: int
) -> tuple[list[Timing], list[Timing], int]:
    # Read only between requests, so that a dispatcher's work is not timed as the gateway's.
    feed = Redis.from_url(redis_url).pubsub(ignore_subscribe_messages=True)
    feed.subscribe(channel("engine"))
    feed.get_message(timeout=5)
    chats, announced = OpenChats(), 0
    timings: dict[str, list[Timing]] = {url: [] for url in urls}
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
        for turn in range(_WARM_UP + requests):
            for url in urls if turn % 2 else urls[::-1]:
                start = time.perf_counter()
                async with session.post(f"{url}/v1/chat/completions", data=body) as reply:
                    await reply.content.readany()
                    first = time.perf_counter()
                    await reply.content.read()
                timings[url].append((1000 * (first - start), 1000 * (time.perf_counter() - start)))
                await asyncio.sleep(_PAUSE_SECONDS)
                while message := feed.get_message():
                    events = chats.hear(message["data"], start)
                    announced += sum(isinstance(event, ChatEnded) for event in events)
    feed.close()
    return timings[urls[0]][_WARM_UP:], timings[urls[1]][_WARM_UP:], announced


def _percentiles(pairs: list[tuple[float, float]], percentile: int) -> list[float]:
    return [statistics.quantiles(arm, n=100)[percentile - 1] for arm in zip(*pairs, strict=True)]


def _interval(pairs: list[tuple[float, float]], percentile: int) -> tuple[float, float]:
    """For the difference, by resampling whole turns."""
    generator, added = random.Random(0), []
    for _ in range(400):
        without, through = _percentiles(generator.choices(pairs, k=len(pairs)), percentile)
        added.append(through - without)
    cuts = statistics.quantiles(added, n=40)
    return cuts[0], cuts[-1]


if __name__ == "__main__":
    main()
