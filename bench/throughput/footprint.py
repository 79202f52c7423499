"""What it takes as files grow, and when there is nothing to do."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from bench.throughput import tables, usage
from bench.throughput.inputs import Input, chats, pictures, vectors
from bench.throughput.plan import Figure, Plan
from bench.throughput.reading import time_and_memory

_MOST_MEGABYTES = 300
_SETTLING_SECONDS = 5.0


def scale(plan: Plan) -> Iterator[Figure]:
    """1,000,000 lines against 100,000, from upload to download."""
    runs = []
    for lines in (plan.scaled(100_000), 10 * plan.scaled(100_000)):
        seconds, peak, _ = _run(plan, chats(lines, plan.max_tokens))
        runs.append((seconds, peak))
        yield Figure(f"{lines:,} lines", seconds, "s")
        yield Figure("  the largest process", peak, "MB", at_most=_MOST_MEGABYTES)
    yield from _growth(*runs)


def table(plan: Plan) -> Iterator[Figure]:
    """1,000,000 rows against 100,000, from one folder of 100 Parquet files to another."""
    runs, spawn = [], multiprocessing.get_context("spawn")
    for rows in (plan.scaled(100_000), 10 * plan.scaled(100_000)):
        path = tables.tickets(rows, plan.folder)
        with plan.service() as service, ProcessPoolExecutor(1, spawn) as fresh_process:
            run = fresh_process.submit(tables.label, service.url, path, rows, plan.max_tokens)
            seconds, peak = run.result()
            service_peak = max(service.each_process(usage.peak_megabytes).values())
        runs.append((seconds, peak))
        yield Figure(f"{rows:,} rows", seconds, "s")
        yield Figure("  the client", peak, "MB")
        yield Figure("  the service's largest process", service_peak, "MB")
    yield from _growth(*runs)


def folder(plan: Plan) -> Iterator[Figure]:
    """The client alone: 1,000,000 rows against 100,000, in 100 Parquet files."""
    write = partial(tables.tickets, folder=plan.folder)
    return _in_fresh_processes(plan.scaled(100_000), "rows", "client", write, tables.label_alone)


def reader(plan: Plan) -> Iterator[Figure]:
    """Reading and validating alone: 10,000,000 lines against 1,000,000."""

    def write(lines: int) -> Path:
        return chats(lines, plan.max_tokens).write(plan.folder)

    return _in_fresh_processes(plan.scaled(1_000_000), "lines", "process", write, time_and_memory)


def large(plan: Plan) -> Iterator[Figure]:
    """A 2 GB upload of pictures, and a 2 GB result of embeddings."""
    megabytes = plan.scaled(2048)
    _, peak, _ = _run(plan, pictures(megabytes))
    name = f"The largest process for an upload of {megabytes:,} MB"
    yield Figure(name, peak, "MB", at_most=_MOST_MEGABYTES)
    _, peak, size = _run(plan, vectors(megabytes))
    name = f"The largest process for a result of {size / 1024**2:,.0f} MB"
    yield Figure(name, peak, "MB", at_most=_MOST_MEGABYTES)


def idle(plan: Plan) -> Iterator[Figure]:
    """A minute with one backend and no work."""
    with plan.service() as service:
        time.sleep(_SETTLING_SECONDS)
        rows, before = service.rows(), service.each_process(usage.cpu_seconds)
        time.sleep(seconds := plan.scaled(60))
        used = service.cpu_seconds() - sum(before.values())
        added = {table: count - rows[table] for table, count in service.rows().items()}
    yield Figure(
        f"CPU of its {len(before)} processes", 100 * used / seconds, "% of a core", at_most=3
    )
    # History is a ring, which fills and then stays the same size.
    yield Figure("Rows added to history", added.pop("history"), "rows")
    yield Figure("Rows added elsewhere", sum(added.values()), "rows", at_most=0)


def _run(plan: Plan, source: Input) -> tuple[float, float, int]:
    """Seconds, the peak of the largest process, and the bytes of the result."""
    path = source.write(plan.folder)
    with plan.service() as service:
        run = service.run(path, source)
        peak = max(service.each_process(usage.peak_megabytes).values())
    return run.total, peak, run.result_bytes


def _in_fresh_processes(
    least: int,
    unit: str,
    name: str,
    write: Callable[[int], Path],
    measure: Callable[[Path, int], tuple[float, float]],
) -> Iterator[Figure]:
    runs = []
    for count in (least, 10 * least):
        path = write(count)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            seconds, peak = fresh_process.submit(measure, path, count).result()
        runs.append((seconds, peak))
        yield Figure(f"{count:,} {unit}", seconds, "s")
        yield Figure(f"  the {name}", peak, "MB", at_most=_MOST_MEGABYTES)
    yield from _growth(*runs)


def _growth(small: tuple[float, float], large: tuple[float, float]) -> Iterator[Figure]:
    yield Figure("Ten times the lines, in time", large[0] / small[0], "times", at_most=12)
    yield Figure("Ten times the lines, in memory", large[1] / small[1], "times", at_most=1.2)
