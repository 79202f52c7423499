"""How long a new request waits for its first step. Our own requests show what a chat would meet."""

from collections import deque

from workers.governor.chat_statistics import percentile

# A request waits out half of the step under way, and one more if that is already scheduled.
_SYNCHRONOUS_STEPS, _ASYNCHRONOUS_STEPS = 0.5, 1.5
_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 64


class QueueDelay:
    def __init__(self) -> None:
        self.steps_ahead = _ASYNCHRONOUS_STEPS
        """The steps that a request waits out on a busy engine."""
        self.transit_s = 0.0
        """The time on the way to the engine and back."""
        self._idle_waits: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self._busy_steps: deque[float] = deque(maxlen=_MOST_SAMPLES)

    def met_idle(self, wait_s: float) -> None:
        self._idle_waits.append(wait_s)
        if len(self._idle_waits) >= _FEWEST_SAMPLES:
            self.transit_s = max(0.0, percentile(self._idle_waits, 0.5))

    def met_busy(self, wait_s: float, step_s: float) -> None:
        # Where steps are short, a small error in the transit would pass for a whole step.
        self._busy_steps.append((wait_s - min(self.transit_s, step_s / 2)) / step_s)
        if len(self._busy_steps) >= _FEWEST_SAMPLES:
            # We often send just after a step ends, so our mean wait is not a chat's. But a busy
            # engine that schedules ahead never starts a request in less than a step.
            quick = percentile(self._busy_steps, 0.25) < 1
            self.steps_ahead = _SYNCHRONOUS_STEPS if quick else _ASYNCHRONOUS_STEPS
