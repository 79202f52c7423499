"""How fast it goes, and how soon it starts."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median, quantiles

import click

from app.backends.models import LEASE_SECONDS
from bench.engine import CPU, INSTANT
from bench.throughput import clients, usage
from bench.throughput.engines import instant_engine, watched_engines
from bench.throughput.inputs import chats
from bench.throughput.plan import Figure, Plan

_SEMAPHORES = (8, 32, 128)
_POLLING_CLIENTS = 50
_BACKENDS = 8
# Longer than a dispatcher lingers, so that each batch has to start one.
_REST_SECONDS = 2.0


def rate(plan: Plan) -> Iterator[Figure]:
    """Upload to download, against a script that saves nothing."""
    source = chats(plan.scaled(50_000), plan.max_tokens)
    path = source.write(plan.folder)
    sample = list(replace(source, lines=min(source.lines, 1500)).bodies())
    with instant_engine(plan.folder) as engine:

        def script(at_once: int) -> float:
            return asyncio.run(clients.script_rate(engine, sample, at_once))

        # The script gets its best setting, and the better of two moments.
        before, best = max((script(at_once), at_once) for at_once in _SEMAPHORES)
        with plan.service([engine]) as service:
            idle = service.cpu_seconds()
            run = service.run(path, source)
            used = service.cpu_seconds() - idle
        theirs = max(before, script(best))
    ours = source.lines / run.total
    yield Figure(f"The script, {best} at once", theirs, "requests/s")
    yield Figure(f"Slackwater, {source.lines:,} lines", ours, "requests/s")
    for stage, seconds in run.seconds.items():
        yield Figure(f"  {stage}", seconds, "s")
    yield Figure("  CPU of all its processes", used / source.lines * 1e3, "ms a request")
    yield Figure("Slackwater against the script", ours / theirs, "times", at_least=3)


def start(plan: Plan) -> Iterator[Figure]:
    """From creating a batch of 1,000 lines until its first reaches the engine."""
    source, waits = chats(1000, plan.max_tokens), []
    with watched_engines(INSTANT) as engine, plan.service(engine.urls) as service:
        file_id = service.upload(source.write(plan.folder))
        for _ in range(plan.scaled(5)):
            time.sleep(_REST_SECONDS)
            engine.arrivals.clear()
            created_at = time.monotonic()
            service.finish(service.create(file_id, source), source)
            waits.append(engine.arrivals[0] - created_at)
    yield Figure("Create to first request, the service's first batch", waits[0], "s", at_most=1)
    yield Figure("The median of the others", median(waits[1:]), "s", at_most=1)


def polling(plan: Plan) -> Iterator[Figure]:
    """50 clients poll a million-line batch while it runs, and one of 10 lines."""
    small, large = chats(10, plan.max_tokens), chats(plan.scaled(1_000_000), plan.max_tokens)
    with plan.service() as service:

        def poll(batch_id: str) -> list[float]:
            return asyncio.run(clients.poll(service.url, batch_id, _POLLING_CLIENTS, 3.0))

        few = service.create(service.upload(small.write(plan.folder)), small)
        service.finish(few, small)
        poll(few)  # so that the API has its threads and connections
        at_rest = poll(few) + poll(few)
        many = service.create(service.upload(large.write(plan.folder)), large)
        service.wait_out(many, "validating")
        of_many, of_few = [], []
        for _ in range(3):
            of_many += poll(many)
            of_few += poll(few)
        if service.client.batches.retrieve(many).status != "in_progress":
            raise click.ClickException("The batch ended while it was polled. Raise --size.")
    rest, beside, running = (
        quantiles(times, n=100)[-1] * 1e3 for times in (at_rest, of_few, of_many)
    )
    yield Figure("p99 for 10 lines, with nothing running", rest, "ms")
    yield Figure("p99 for 10 lines, beside the large batch", beside, "ms")
    yield Figure(f"p99 for {large.lines:,} lines, running", running, "ms")
    yield Figure("Large against small, side by side", running / beside, "times", at_most=3)
    yield Figure("Large against small with nothing running", running / rest, "times", at_most=3)


def recovery(plan: Plan) -> Iterator[Figure]:
    """From `kill -9` of the dispatcher's process until requests reach the engine again."""
    source = chats(20_000, plan.max_tokens)
    with watched_engines(INSTANT) as engine, plan.service(engine.urls) as service:
        service.create(service.upload(source.write(plan.folder)), source)
        _wait_until(lambda: len(engine.arrivals) > 500)
        before = service.each_process(usage.cpu_seconds)
        _wait_until(lambda: len(engine.arrivals) > 2500)
        after = service.each_process(usage.cpu_seconds)
        os.kill(max(after, key=lambda pid: after[pid] - before.get(pid, 0)), signal.SIGKILL)
        killed_at = time.monotonic()
        time.sleep(1)  # for what was on its way
        engine.arrivals.clear()
        _wait_until(lambda: bool(engine.arrivals))
    yield Figure("Work resumes after", engine.arrivals[0] - killed_at, "s", at_most=20)


def fleet(plan: Plan) -> Iterator[Figure]:
    """Eight backends against one, on engines so slow that they are the limit."""
    rates = []
    for count in (1, _BACKENDS):
        source = chats(count * plan.scaled(200), max_tokens=32)
        with watched_engines(CPU, count) as engines, plan.service(engines.urls) as service:
            run = service.run(source.write(plan.folder), source)
        rates.append(source.lines / run.total)
        yield Figure(f"{source.lines:,} lines on {count}", rates[-1], "requests/s")
    yield Figure(f"{_BACKENDS} backends against one", rates[1] / rates[0], "times", at_least=7)


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 8 * LEASE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise click.ClickException("No requests reach the engine.")
        time.sleep(0.02)
