"""What the plugin has to know of the contract, and how that reaches it.

vLLM has no route to its scheduler. So the settings travel as the `cache_salt` of one tiny request,
since that field arrives unchanged for every kind of model.
"""

from dataclasses import dataclass
from math import inf

SALT_PREFIX = "slackwater-settings:"


@dataclass(frozen=True, slots=True)
class Settings:
    """The defaults are those of the default contract. Each bound that is set has to hold."""

    batch_priority: int = 8
    """Requests with this priority number or a higher one are batch work. The rest are chat."""
    slowdown: float | None = 1.25
    ttft_seconds: float | None = None
    tpot_seconds: float | None = None

    def to_salt(self) -> str:
        bounds = (self.slowdown, self.ttft_seconds, self.tpot_seconds)
        return SALT_PREFIX + ",".join([str(self.batch_priority), *(repr(b or 0) for b in bounds)])

    @classmethod
    def from_salt(cls, salt: str | None) -> "Settings | None":
        """None unless the salt holds sound settings."""
        if not salt or not salt.startswith(SALT_PREFIX):
            return None
        try:
            first, *rest = salt.removeprefix(SALT_PREFIX).split(",")
            priority, (slowdown, ttft, tpot) = int(first), map(float, rest)
        except ValueError:
            return None
        in_range = all(0 <= bound < inf for bound in (slowdown, ttft, tpot))
        if not in_range or 0 < slowdown < 1 or not 1 <= priority < 2**31:
            return None
        return cls(priority, slowdown or None, ttft or None, tpot or None)
