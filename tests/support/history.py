"""Put figures into a backend's history, as its recorder would."""

from bisect import bisect_left
from collections import Counter

from app.history import store
from app.history.percentiles import EDGES
from app.infra.db import now


def record(
    db, backend="a", *, ago=0, seconds=10, reason="pacing", loaded=True, timed=None, **figures
):
    """A stretch that ended so many seconds ago. `timed` has each chat's seconds, by latency."""
    buckets = Counter(
        (name, EDGES[bisect_left(EDGES, one)])
        for name, chats in (timed or {}).items()
        for one in chats
    )
    figures["seconds"] = seconds
    with db.write() as session:
        end = now(session) - ago
        stretch = store.Stretch(end - seconds, end, reason, loaded, figures, buckets)
        store.add(session, backend, [stretch])


def chat(seconds, ttft, tpot, *, slowdown=1.0, within=1.0, estimated=True):
    """The figures of one chat a second, with ten tokens each."""
    figures = {
        "seconds": seconds,
        "chat_seconds": seconds,
        "within_bound_seconds": within * seconds,
        "estimated_seconds": estimated * seconds,
    }
    for name, mean, count in (("ttft", ttft, seconds), ("tpot", tpot, 10 * seconds)):
        figures[f"{name}_count"] = count
        figures[f"{name}_sum"] = mean * count
        figures[f"{name}_alone_sum"] = mean * count / slowdown
        figures[f"{name}_bound_sum"] = 1.25 * mean * count / slowdown
    return figures
