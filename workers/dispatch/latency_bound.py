"""Judge whether chat's latency is within the contract's bound."""

from dataclasses import dataclass
from math import exp, inf

from workers.governor.signals import Latency

# Latencies are averaged over about this long, so that one slow chat does not break the bound.
_DECAY_SECONDS = 30.0


@dataclass(slots=True)
class BoundCheck:
    _measured_s: float = 0.0
    _allowed_s: float = 0.0

    def add(
        self, elapsed_s: float, new: Latency, slowdown: float | None, limit_s: float | None
    ) -> float:
        """Return the sum that the bound allows these latencies, or zero if there is no bound."""
        relative_s = inf if slowdown is None else slowdown * new.seconds_alone
        allowed_s = min(relative_s, inf if limit_s is None else limit_s * new.count)
        allowed_s = 0.0 if allowed_s == inf else allowed_s
        kept = exp(-elapsed_s / _DECAY_SECONDS)
        self._measured_s = self._measured_s * kept + (new.seconds if allowed_s else 0.0)
        self._allowed_s = self._allowed_s * kept + allowed_s
        return allowed_s

    @property
    def within(self) -> bool:
        return self._measured_s <= self._allowed_s
