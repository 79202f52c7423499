import asyncio
import itertools
import threading

import pytest

from slackwater._http.threads import ROWS_AHEAD, from_loop, from_thread, in_thread, sleep


async def test_cancelling_the_task_ends_the_thread():
    started, ended = threading.Event(), threading.Event()

    def wait_for_ever():
        started.set()
        try:
            sleep(3600)
        finally:
            ended.set()

    task = asyncio.create_task(in_thread(wait_for_ever))
    await asyncio.to_thread(started.wait, 30)
    task.cancel()
    assert await asyncio.to_thread(ended.wait, 30)


async def test_more_calls_than_an_executor_has_threads_run_at_once():
    barrier = threading.Barrier(50, timeout=30)
    places = await asyncio.gather(*(in_thread(barrier.wait) for _ in range(50)))
    assert sorted(places) == list(range(50))


@pytest.mark.parametrize("count", [0, 1, ROWS_AHEAD, 2 * ROWS_AHEAD + 1])
async def test_a_generator_runs_on_the_loop_and_may_reuse_its_row(count):
    def rows():
        row = {}
        for number in range(count):
            row.update(number=number, thread=threading.get_ident())
            yield row

    source = from_loop(rows())
    expected = [{"number": n, "thread": threading.get_ident()} for n in range(count)]
    assert await in_thread(lambda: list(source)) == expected


async def test_rows_before_a_failure_are_delivered():
    def rows():
        yield from [1, 2]
        raise LookupError

    seen = []
    with pytest.raises(LookupError):
        async for row in from_thread(rows()):
            seen.append(row)
    assert seen == [1, 2]


async def test_a_slow_reader_holds_the_thread_back():
    numbers = itertools.count(1)
    rows = from_thread(numbers)
    await anext(rows)
    await asyncio.sleep(0.2)
    await rows.aclose()
    assert next(numbers) <= ROWS_AHEAD + 3
