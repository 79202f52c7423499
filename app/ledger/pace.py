"""A batch's recent rate, from one number: a count of results that fades with time."""

import math

# Long enough to ride out a burst of chat, and short enough to follow the time of day.
_MEMORY_SECONDS = 60.0


def faded(count: float, counted_at: float | None, now: float) -> float:
    if counted_at is None:
        return 0.0
    return count * math.exp(-max(0.0, now - counted_at) / _MEMORY_SECONDS)


def rate(count: float, counted_at: float | None, started_at: float, now: float) -> float:
    """Results a second. A young batch is judged by the time that it has had."""
    age = max(now - started_at, 0.001)
    return faded(count, counted_at, now) / (_MEMORY_SECONDS * -math.expm1(-age / _MEMORY_SECONDS))
