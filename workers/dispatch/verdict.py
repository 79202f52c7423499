"""Whether chat is within its bound."""

from math import exp, inf

from workers.governor.signals import Latency

# The bound is about the usual chat, and one slow chat does not break it.
MEMORY_SECONDS = 30.0


def bound_sum(latency: Latency, slowdown: float | None, absolute: float | None) -> float:
    """What these latencies might have added up to. Zero if no bound applies to them."""
    bound = min(
        inf if slowdown is None else slowdown * latency.seconds_alone,
        inf if absolute is None else absolute * latency.count,
    )
    return 0.0 if bound == inf else bound


class Verdict:
    """On one latency, over the recent past."""

    def __init__(self) -> None:
        self._seconds = self._bound = 0.0

    def add(self, elapsed: float, seconds: float, bound: float) -> None:
        kept = exp(-elapsed / MEMORY_SECONDS)
        self._seconds = self._seconds * kept + (seconds if bound else 0.0)
        self._bound = self._bound * kept + bound

    @property
    def within(self) -> bool:
        return self._seconds <= self._bound
