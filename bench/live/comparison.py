"""Each arm in turn runs the experiment of `slackwater prove`, and this client times the chats.

A machine's speed drifts, so every arm has control windows of its own. The arm of chat alone has
nothing in the other windows either, and so shows what the method makes of no cost at all.
"""

import asyncio
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from app.experiment.blocks import Block, Timed
from app.experiment.slowdown import measure
from bench.arms import FLEX, OURS, WITH_PLUGIN, Arm
from bench.live import loads
from bench.live.server import Server, connected
from bench.results import ChatTiming, Run
from bench.workloads import BatchShape, ChatRequest

# Batch alone gives only a rate, which takes no longer than this.
_RATE_SECONDS = 60.0
# No answer gets to the end of it, so each is as long as it is without a schema.
_LIST = {"type": "array", "items": {"type": "integer"}, "minItems": 1000}
_LONG_LIST = {"type": "json_schema", "json_schema": {"name": "numbers", "schema": _LIST}}


@dataclass(frozen=True, slots=True)
class Plan:
    chats: list[ChatRequest]
    batch: BatchShape
    seconds: float
    warm_up: float
    """Each arm first runs for so long unmeasured, on the last of the chats."""
    seed: int = 0
    model: str | None = None
    contract: Path | None = None
    plugin_url: str | None = None
    """The same server again, with the plugin. It stands idle while the other one works."""
    tail: float = 0.025
    """Each end of an interval leaves out this chance. With a larger one, fewer windows will do."""


async def compare(
    url: str,
    arms: list[Arm],
    plan: Plan,
    report: Callable[[str], None],
    known: dict[Arm, Run] | None = None,
) -> dict[Arm, Run]:
    """`arms` has batch alone before any of Slackwater's, whose batch is sized from it."""
    runs = dict(known or {})
    with tempfile.TemporaryDirectory(prefix="slackwater-bench-") as scratch:
        async with (
            connected(url, plan.model) as stock,
            connected(plan.plugin_url or url, plan.model) as with_plugin,
        ):
            for arm in [arm for arm in arms if arm not in runs]:
                report(arm.name)
                server = with_plugin if arm.kind in WITH_PLUGIN else stock
                starting = _load(server, arm, plan, runs, Path(scratch, arm.kind))
                if arm.kind == "alone" and not plan.chats:
                    runs[arm] = Run(plan.seconds)
                elif arm.kind == "batch" or not plan.chats:
                    runs[arm] = await _rate(starting, plan)
                else:
                    runs[arm] = await _experiment(server, starting, plan)
    return runs


def _load(
    server: Server, arm: Arm, plan: Plan, runs: dict[Arm, Run], folder: Path
) -> AbstractAsyncContextManager[loads.Load]:
    more = {"response_format": _LONG_LIST} if arm.kind == "plugin-schema" else {}
    bodies: Iterator[loads.Body] = (server.body(*row) | more for row in plan.batch.lines(plan.seed))
    if arm.kind not in OURS:
        return loads.direct(server, arm, bodies)
    if arm.kind in FLEX:
        return loads.flex(server, arm, bodies, folder, plan.contract)
    rate = max(run.batch_rate for run in runs.values())
    tokens = sum(map(sum, islice(plan.batch.lines(plan.seed), 100))) / 100
    enough = 1000 + int(2 * rate * (plan.seconds + plan.warm_up) / tokens)
    return loads.batch(server, arm, islice(bodies, enough), folder, plan.contract)


async def _rate(starting: AbstractAsyncContextManager[loads.Load], plan: Plan) -> Run:
    run = Run(min(plan.seconds / 3, _RATE_SECONDS))
    async with starting as load:
        await asyncio.sleep(plan.warm_up)
        before = await load.tokens()
        await asyncio.sleep(run.seconds)
        run.batch_tokens = await load.tokens() - before
    return run


async def _experiment(
    server: Server, starting: AbstractAsyncContextManager[loads.Load], plan: Plan
) -> Run:
    early = [replace(chat, at=chat.at - plan.seconds) for chat in plan.chats]
    salt = secrets.token_hex(8)

    async def chat(request: ChatRequest) -> ChatTiming:
        await asyncio.sleep(origin + request.at - time.time())
        return await server.chat(request, salt, load.chat_url)

    async with starting as load:
        origin = time.time() + plan.warm_up
        sent = [asyncio.create_task(chat(c)) for c in early + plan.chats if c.at >= -plan.warm_up]
        try:
            await asyncio.sleep(plan.warm_up)
            schedule, tokens_per_second = await load.experiment(plan.seconds)
            timings = [timing for timing in await asyncio.gather(*sent) if timing.at >= 0]
        finally:
            for task in sent:
                task.cancel()
    blocks = [Block(**dict(windows)) for windows in schedule]
    for block in blocks:
        for timing in timings:
            block.add(Timed(origin + timing.at, "ttft", timing.ttft))
            if timing.tpot:
                block.add(Timed(origin + timing.at, "tpot", timing.tpot))
    return Run(
        plan.seconds, timings, tokens_per_second * plan.seconds, slowdown=measure(blocks, plan.tail)
    )
