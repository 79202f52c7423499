"""Put figures into a backend's history, as its recorder would."""

import random
from bisect import bisect_left
from collections import Counter

from app.experiment import store as experiment
from app.experiment.blocks import Block, Bounds, Timed, TimedBy
from app.history import store
from app.history.percentiles import EDGES
from app.infra.db import now


def record(
    db, backend="a", *, ago=0, seconds=10, reason="pacing", loaded=True, timed=None, **figures
):
    """A stretch that ended so many seconds ago. `timed` has each chat's seconds, by latency."""
    buckets = Counter(
        (name, EDGES[bisect_left(EDGES, chat)])
        for name, chats in (timed or {}).items()
        for chat in chats
    )
    figures["seconds"] = seconds
    with db.write() as session:
        end = now(session) - ago
        stretch = store.Stretch(end - seconds, end, reason, loaded, figures, buckets)
        store.add(session, backend, [stretch])


def chat(seconds, ttft, tpot):
    """The figures of one chat a second."""
    figures = {"seconds": seconds, "chat_seconds": seconds}
    for name, mean in (("ttft", ttft), ("tpot", tpot)):
        figures |= {f"{name}_count": seconds, f"{name}_sum": mean * seconds}
    return figures


def blocks(count, slowdown, *, start=0, bound=1.25, chats=20):
    """Pairs of 8 s windows, in each of which chat takes about 10 ms a token without batch work."""
    rng, made = random.Random(0), []
    for _ in range(count):
        block = Block.after(made[-1].end if made else start, 8, 2, 1.0, 1.0)
        block.clock, block.bounds = TimedBy.GATEWAY, Bounds(bound)
        # The real draw follows from the time, and the figures must not depend on when a test runs.
        block.control = rng.randrange(2)
        for _ in range(2 * chats):
            at = block.start + 8 * rng.randrange(2) + rng.uniform(1, 7)
            cost = slowdown if block.into_control(at) is None else 1
            block.add(Timed(at, "ttft", 0.1 * cost * rng.uniform(0.9, 1.1)))
            block.add(Timed(at, "tpot", 0.01 * cost * rng.uniform(0.9, 1.1)))
        made.append(block)
    return made


def measured(db, slowdown, backend="a"):
    """Control windows of the last minutes."""
    with db.write() as session:
        experiment.add(session, backend, blocks(10, slowdown, start=now(session) - 200))
