"""Chat's percentiles. They come from counts, since percentiles themselves cannot be added up."""

from bisect import bisect_left
from itertools import accumulate
from math import inf

from app.history.reading import Sums
from slackwater_vllm.report import BUCKET_SECONDS

EDGES = (*BUCKET_SECONDS, inf)


def cumulative(sums: Sums, latency: str) -> list[float]:
    """How many chats took no longer than each of `EDGES`."""
    chats = [0.0] * len(EDGES)
    for key, count in sums.items():
        if isinstance(key, tuple) and key[0] == latency:
            chats[bisect_left(EDGES, key[1])] += count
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
