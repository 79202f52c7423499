"""How long a new request waits for its first step. Our own requests show what a chat would meet."""

from collections import deque
from math import inf

from workers.governor.chat import percentile

STEPS_AHEAD = (0.5, 1.5)  # half of the step under way, and one more if that is already scheduled
SAMPLES = (8, 64)  # the fewest that are believed, and the most that are kept


class Queueing:
    def __init__(self) -> None:
        self.steps_ahead = STEPS_AHEAD[1]
        """Those that a request waits out on a busy engine."""
        self.transit = 0.0
        """Seconds on the way to the engine and back."""
        self.last_wait = 0.0
        """What the last request to an idle engine took beyond its predicted step."""
        self.last_wait_at = -inf
        self._idle_waits: deque[float] = deque(maxlen=SAMPLES[1])
        self._busy_steps: deque[float] = deque(maxlen=SAMPLES[1])

    def met_idle(self, now: float, wait_seconds: float) -> None:
        self.last_wait, self.last_wait_at = wait_seconds, now
        self._idle_waits.append(wait_seconds)
        if len(self._idle_waits) >= SAMPLES[0]:
            self.transit = max(0.0, percentile(self._idle_waits, 0.5))

    def met_busy(self, wait_seconds: float, step_seconds: float) -> None:
        # Where steps are short, a small error in the transit would pass for a whole step.
        transit = min(self.transit, step_seconds / 2)
        self._busy_steps.append((wait_seconds - transit) / step_seconds)
        if len(self._busy_steps) >= SAMPLES[0]:
            # We often send just after a step ends, so our mean wait is not a chat's. But a busy
            # engine that schedules ahead never starts a request in less than a step.
            fewest, most = STEPS_AHEAD
            self.steps_ahead = fewest if percentile(self._busy_steps, 0.25) < 1 else most
