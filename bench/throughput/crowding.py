"""What other people's batches cost."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

from openai import APIStatusError

from bench.engine import INSTANT
from bench.throughput.deployment import Deployment
from bench.throughput.engines import watched_engines
from bench.throughput.inputs import chats, refused
from bench.throughput.plan import Figure, Plan

_THREADS = 30
_REFUSED_LINES = 20


def small(plan: Plan) -> Iterator[Figure]:
    """300 batches of three lines from 30 threads, against one batch of the same lines."""
    count, source = plan.scaled(300), chats(3, plan.max_tokens)
    whole = chats(count * source.lines, plan.max_tokens)
    calls: list[float] = []
    refusals: list[int] = []
    with plan.service() as service:

        def submit(_: int) -> str:
            while True:
                began_at = time.monotonic()
                try:
                    return service.create(service.upload(path), source)
                except APIStatusError as error:
                    if error.status_code != 503:
                        raise
                    refusals.append(error.status_code)
                finally:
                    calls.append(time.monotonic() - began_at)

        # Each process does some things only once.
        service.run(path := whole.write(plan.folder), whole)
        before = service.cpu_seconds()
        service.run(path, whole)
        as_one = service.cpu_seconds() - before

        path, before, began_at = source.write(plan.folder), service.cpu_seconds(), time.monotonic()
        with ThreadPoolExecutor(_THREADS) as threads:
            batch_ids = list(threads.map(submit, range(count)))
        for batch_id in batch_ids:
            service.finish(batch_id, source)
        used, took = service.cpu_seconds() - before, time.monotonic() - began_at
    yield Figure(f"{count} batches, from upload to download", took, "s")
    yield Figure("  CPU of all its processes", used, "s")
    yield Figure("  The slowest upload and create", max(calls), "s")
    yield Figure("  Calls that got a 503", len(refusals), "calls", at_most=0)
    yield Figure("CPU against that of one batch of the same lines", used / as_one, "times")


def refusals(plan: Plan) -> Iterator[Figure]:
    """A batch beside another whose 20 lines a proxy refuses, against the same batch alone."""
    source = chats(plan.scaled(20_000), plan.max_tokens)
    seconds: dict[int | None, list[float]] = {None: [], 403: [], 503: []}
    with watched_engines(INSTANT) as engine, plan.service(engine.urls) as service:
        doomed = service.upload(refused(_REFUSED_LINES).write(plan.folder))
        path = source.write(plan.folder)
        service.run(path, source)
        # There and back, so that a drift in the machine's speed falls on all alike.
        for status in (*seconds, *reversed(seconds)):
            engine.refusal, over = status, threading.Event()
            with ThreadPoolExecutor() as threads:
                beside = threads.submit(_keep_running, service, doomed, over) if status else None
                try:
                    seconds[status].append(service.run(path, source).total)
                finally:
                    over.set()
                if beside:
                    beside.result()
    alone = mean(seconds.pop(None))
    yield Figure(f"{source.lines:,} lines alone", source.lines / alone, "requests/s")
    for status, runs in seconds.items():
        yield Figure(f"Beside lines that get a {status}", alone / mean(runs), "times", at_least=0.9)


def _keep_running(service: Deployment, file_id: str, over: threading.Event) -> None:
    """The refused lines end in the error file, so they are submitted again and again."""
    batches = service.client.batches
    while not over.is_set():
        batch_id = service.create(file_id, refused(_REFUSED_LINES))
        while batches.retrieve(batch_id).status in ("validating", "in_progress"):
            if over.wait(0.5):
                service.cancel(batch_id)
                return
