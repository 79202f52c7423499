"""Chat's percentiles. They come from counts, since percentiles themselves cannot be added up."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from math import inf
from typing import NamedTuple

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from app.history.models import Bucket
from slackwater_vllm.report import BUCKET_SECONDS

EDGES = (*BUCKET_SECONDS, inf)


class Count(NamedTuple):
    loaded: bool
    latency: str
    edge: float
    chats: float


def counts_by_backend(session: Session, condition: ColumnElement[bool]) -> dict[str, list[Count]]:
    groups = (Bucket.backend, Bucket.loaded, Bucket.latency, Bucket.edge)
    query = select(*groups, func.sum(Bucket.chats)).where(condition).group_by(*groups)
    found: dict[str, list[Count]] = defaultdict(list)
    for backend, loaded, latency, edge, chats in session.connection().execute(query):
        found[backend].append(Count(loaded, latency, edge, chats))
    return found


def cumulative(counts: Iterable[Count], latency: str, loaded: bool | None = None) -> list[float]:
    """How many chats took no longer than each of `EDGES`: with batch load, without, or all."""
    chats = [0.0] * len(EDGES)
    for count in counts:
        if count.latency == latency and loaded in (None, count.loaded):
            chats[bisect_left(EDGES, count.edge)] += count.chats
    return list(accumulate(chats))


def percentile(up_to: list[float], percent: int) -> float | None:
    """`up_to` is from `cumulative`. Beyond the first or the last edge, the answer is that edge."""
    if not up_to[-1]:
        return None
    rank = up_to[-1] * percent / 100
    # Counts are split between periods, and their rounding must not skip to a distant bucket.
    index = bisect_left(up_to, rank * (1 - 1e-9))
    if index in (0, len(BUCKET_SECONDS)):
        return BUCKET_SECONDS[max(index - 1, 0)]
    low, high = BUCKET_SECONDS[index - 1 : index + 1]
    share = (rank - up_to[index - 1]) / (up_to[index] - up_to[index - 1])
    return float(low * (high / low) ** share)
