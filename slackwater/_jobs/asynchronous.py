"""The SDK for asyncio. Each function takes the arguments of the blocking one that it runs."""

import functools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar, cast

from slackwater._http.threads import from_loop, from_thread, in_thread
from slackwater._jobs.job import Job
from slackwater._jobs.submit import get_batch, submit_batch, submit_table
from slackwater._shared.requests.rows import Row
from slackwater._shared.requests.source import Source, is_file
from slackwater._shared.results.result import Result

P = ParamSpec("P")
T = TypeVar("T")
Async: TypeAlias = Coroutine[Any, Any, T]


def _awaitable(
    method: Callable[Concatenate[Job, P], T],
) -> Callable[Concatenate["AsyncJob", P], Async[T]]:
    @functools.wraps(method)
    async def call(self: "AsyncJob", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await in_thread(lambda: method(self._job, *args, **kwargs))

    return call


def _starting(
    method: Callable[Concatenate[Job, P], Job],
) -> Callable[Concatenate["AsyncJob", P], Async["AsyncJob"]]:
    @functools.wraps(method)
    async def call(self: "AsyncJob", /, *args: P.args, **kwargs: P.kwargs) -> "AsyncJob":
        return AsyncJob(await in_thread(lambda: method(self._job, *args, **kwargs)))

    return call


def _iterable(
    method: Callable[Concatenate[Job, P], Iterator[Result]],
) -> Callable[Concatenate["AsyncJob", P], AsyncIterator[Result]]:
    @functools.wraps(method)
    def call(self: "AsyncJob", /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[Result]:
        return from_thread(method(self._job, *args, **kwargs))

    return call


class AsyncJob:
    """A `Job` whose methods are awaited. Cancelling a task leaves the batch running."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.id = job.id

    def __repr__(self) -> str:
        return f"<AsyncJob {self.id}>"

    status = _awaitable(Job.status)
    wait = _awaitable(Job.wait)
    results = _iterable(Job.results)
    save = _awaitable(Job.save)
    cancel = _awaitable(Job.cancel)
    pause = _awaitable(Job.pause)
    resume = _awaitable(Job.resume)
    extend = _awaitable(Job.extend)
    update = _awaitable(Job.update)
    delete = _awaitable(Job.delete)
    to_table = _awaitable(Job.to_table)
    to_numpy = _awaitable(Job.to_numpy)
    retry = _starting(Job.retry)
    rerun = _starting(Job.rerun)

    def _repr_html_(self) -> str | None:
        return self._job._repr_html_()


def _submitting(
    submit: Callable[Concatenate[Source, P], Job],
) -> Callable[Concatenate[Source | AsyncIterable[Row], P], Async[AsyncJob]]:
    async def submit_batch_async(
        requests: Source | AsyncIterable[Row], /, *args: P.args, **kwargs: P.kwargs
    ) -> AsyncJob:
        """As `submit_batch`, and the requests may also be an asynchronous iterable."""
        rows = cast("Iterable[Row] | AsyncIterable[Row]", requests)
        source = requests if is_file(requests) else from_loop(rows)
        return AsyncJob(await in_thread(lambda: submit(source, *args, **kwargs)))

    return submit_batch_async


submit_batch_async = _submitting(submit_batch)


def _in_thread(function: Callable[P, Job]) -> Callable[P, Async[AsyncJob]]:
    @functools.wraps(function, assigned=["__doc__"])
    async def call(*args: P.args, **kwargs: P.kwargs) -> AsyncJob:
        return AsyncJob(await in_thread(lambda: function(*args, **kwargs)))

    return call


submit_table_async = _in_thread(submit_table)
get_batch_async = _in_thread(get_batch)
