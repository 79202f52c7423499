"""A machine's speed drifts, so the arms take turns: each plays the same stretch of chat."""

import asyncio
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from itertools import islice
from math import ceil
from pathlib import Path

from bench.arms import FLEX, OURS, WITH_PLUGIN, Arm
from bench.live import loads
from bench.live.server import Server, connected
from bench.results import ChatTiming, Run
from bench.workloads import BatchShape, ChatRequest

_SETTLE_SECONDS = 1.0
# Batch alone gives only a rate, so beside the arms that have chat it plays once in so many rounds.
_BATCH_ALONE_ROUNDS = 3
# No answer gets to the end of it, so each is as long as it is without a schema.
_LIST = {"type": "array", "items": {"type": "integer"}, "minItems": 1000}
_LONG_LIST = {"type": "json_schema", "json_schema": {"name": "numbers", "schema": _LIST}}


@dataclass(frozen=True, slots=True)
class Plan:
    chats: list[ChatRequest]
    batch: BatchShape
    seconds: float
    window: float
    warm_up: float
    """Before each window, its arm runs for so long unmeasured, on the chats before that window."""
    seed: int = 0
    model: str | None = None
    contract: Path | None = None
    plugin_url: str | None = None
    """The same server again, with the plugin. It stands idle while the other one works."""

    def windows(self) -> list[tuple[float, float]]:
        count = ceil(self.seconds / self.window)
        return [(self.seconds * n / count, self.seconds * (n + 1) / count) for n in range(count)]


async def compare(
    url: str, arms: list[Arm], plan: Plan, report: Callable[[str], None]
) -> dict[Arm, Run]:
    """`arms` has batch alone before any of Slackwater's, whose batch is sized from it."""
    runs = {arm: Run() for arm in arms}
    lines = plan.batch.lines(plan.seed)
    with tempfile.TemporaryDirectory(prefix="slackwater-bench-") as scratch:
        async with (
            connected(url, plan.model) as stock,
            connected(plan.plugin_url or url, plan.model) as with_plugin,
        ):
            for number, (start, end) in enumerate(plan.windows()):
                # Back and forth, so that a steady drift favours no arm.
                for arm in reversed(arms) if number % 2 else arms:
                    if arm.kind == "batch" and plan.chats and number % _BATCH_ALONE_ROUNDS:
                        continue
                    report(f"{start:.0f} to {end:.0f} s: {arm.name}")
                    server = with_plugin if arm.kind in WITH_PLUGIN else stock
                    load = _load(
                        server, arm, plan, _bodies(server, arm, plan, lines), runs, scratch
                    )
                    await _play(server, arm, plan, load, start, end, runs[arm])
                    await asyncio.sleep(_SETTLE_SECONDS)
    return runs


def _bodies(
    server: Server, arm: Arm, plan: Plan, lines: Iterator[tuple[int, int]]
) -> Iterator[loads.Body]:
    # A seed rules out a resume. With a temperature, it would also crash vLLM on a CPU.
    more: loads.Body = {} if plan.batch.resumable else {"seed": 0, "temperature": 0}
    if arm.kind == "plugin-schema":
        more["response_format"] = _LONG_LIST
    for lengths in lines:
        yield server.body(*lengths) | more


def _load(
    server: Server,
    arm: Arm,
    plan: Plan,
    bodies: Iterator[loads.Body],
    runs: dict[Arm, Run],
    scratch: str,
) -> AbstractAsyncContextManager[loads.Load]:
    if arm.kind not in OURS:
        return loads.direct(server, arm, bodies)
    if arm.kind in FLEX:
        return loads.flex(server, arm, bodies, Path(scratch, arm.kind), plan.contract)
    rate = max(run.batch_rate for run in runs.values() if run.seconds)
    tokens = sum(map(sum, islice(plan.batch.lines(plan.seed), 100))) / 100
    enough = 1000 + int(3 * rate * (plan.window + plan.warm_up) / tokens)
    return loads.batch(server, arm, islice(bodies, enough), Path(scratch, arm.kind), plan.contract)


async def _play(
    server: Server,
    arm: Arm,
    plan: Plan,
    starting: AbstractAsyncContextManager[loads.Load],
    start: float,
    end: float,
    run: Run,
) -> None:
    if arm.kind == "alone" and not plan.chats:
        return
    # Without a batch there is only the queue of chats to build up.
    warm_up = plan.warm_up / 4 if arm.kind == "alone" else plan.warm_up
    chats = [] if arm.kind == "batch" else plan.chats
    if arm.kind == "batch" and plan.chats:
        # A full engine's first answers take longer to come than those of a few requests.
        warm_up *= 2
    # The first window warms up on the last chats.
    timed = [(c.at - plan.seconds, c) for c in chats] + [(c.at, c) for c in chats]
    salt = secrets.token_hex(8)

    async def until(moment: float) -> None:
        await asyncio.sleep(origin + moment - time.monotonic())

    async def chat(at: float, request: ChatRequest) -> ChatTiming:
        await until(at)
        return await server.chat(request, salt, load.chat_url)

    async with starting as load:
        origin = time.monotonic() + warm_up - start
        sent = [
            (at, asyncio.create_task(chat(at, c))) for at, c in timed if start - warm_up <= at < end
        ]
        try:
            await until(start)
            before = await load.done()
            await until(end)
            after = await load.done()
            timings = await asyncio.gather(*(task for _, task in sent))
        finally:
            for _, task in sent:
                task.cancel()
    run.chats += [timing for (at, _), timing in zip(sent, timings, strict=True) if at >= start]
    run.seconds += end - start
    run.output_tokens += after.output - before.output
    run.batch_tokens += after.prompt + after.output - before.prompt - before.output
    run.wasted_tokens += after.wasted - before.wasted
