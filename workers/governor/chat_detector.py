"""Tells chat's requests from ours. The engine's metrics count both, and label neither.

A request of ours that is in transit may or may not be in a reading. So the gauges give a lower
and an upper bound on chat, and the count of first tokens shows arrivals that the bounds would hide.
"""

from collections import deque
from dataclasses import dataclass
from math import inf

from workers.governor.running import Request, Running
from workers.governor.tuning import TUNING
from workers.governor.window import Window


@dataclass(slots=True)
class _Closed:
    """A request of ours that may still be in the gauges."""

    at: float
    sequences: int
    steps_since: float = 0.0


class ChatDetector:
    def __init__(self, running: Running) -> None:
        self.sequences = 0
        """Those in the engine that are not ours."""
        self.missing = 0
        """Those that stream tokens to us, and that the gauges do not have."""
        self.unsure = False
        """Whether there may be a chat. Once nothing of ours is in transit, a reading will tell."""
        self._running = running
        self._sure_until = 0.0
        self._uncovered_at = inf
        """When no unstreamed request was last in transit."""
        self._closed: deque[_Closed] = deque()
        self._unexplained = 0.0
        """The first tokens that the engine has counted, and that no reply of ours accounts for."""
        self._own_first_tokens = 0
        """Those that we have seen since the last reading."""
        self._own_uncounted = 0
        """Those that we had seen by the last reading, and that it did not yet count."""

    def first_token(self, request: Request) -> None:
        self._own_first_tokens += request.sequences

    def closed(self, request: Request, now: float) -> None:
        if request.unstreamed or request.answered_at is None:
            # It may never have got that far, so `_arrivals` lets go of what does not turn up.
            self.first_token(request)
        if request.decodes or request.answered_at is None:
            self._closed.append(_Closed(now, request.sequences))

    def restart(self) -> None:
        """The counters start anew, and the open unstreamed requests have had their first tokens."""
        self._unexplained = self._own_first_tokens = self._own_uncounted = 0

    def count(self, window: Window, asked_at: float) -> int:
        """Update `sequences`, and return how many chats have arrived."""
        arrivals = self._arrivals(window)
        self._update_doubt(asked_at, arrivals)
        present = window.after.running + window.after.waiting
        lower = present - self._running.sequences - self._still_leaving(window, asked_at)
        upper = present - self._surely_ours(asked_at)
        self.missing = max(0, -upper)
        self.sequences = max(0, lower, min(self.sequences + arrivals, upper))
        return arrivals

    def _arrivals(self, window: Window) -> int:
        # A stream reports its first token within moments of the counter, before or after. So a
        # difference either way gets one more reading to settle, and is then believed.
        running, own = self._running, self._own_first_tokens
        carried = self._unexplained - running.unstreamed_sequences
        self._unexplained += window.first_tokens - own - self._own_uncounted
        self._own_uncounted = int(min(own, max(0.0, -self._unexplained)))
        self._own_first_tokens = 0
        self._unexplained = max(0.0, self._unexplained)
        excess = self._unexplained - running.unstreamed_sequences
        expected = sum(one.sequences for one in running.prefilling if not one.unstreamed)
        arrivals = int(max(0.0, excess - expected, min(excess, carried - own)))
        self._unexplained -= arrivals
        return arrivals

    def _update_doubt(self, now: float, arrivals: int) -> None:
        running, was_unsure = self._running, self.unsure
        if not any(request.unstreamed for request in running.prefilling):
            self._uncovered_at = now
        unexplained = self._unexplained > running.unstreamed_sequences and now >= self._sure_until
        self.unsure = unexplained or now - self._uncovered_at > TUNING.unstreamed_cover_s
        if was_unsure and not self.unsure and not arrivals:
            self._sure_until = now + TUNING.false_alarm_s

    def _still_leaving(self, window: Window, asked_at: float) -> int:
        closed, sample = self._closed, window.after

        def has_left(one: _Closed) -> bool:
            age_s, empty = asked_at - one.at, sample.running + sample.waiting == 0
            settled = empty or one.steps_since >= TUNING.abort_steps
            return age_s > (TUNING.abort_least_s if settled else TUNING.abort_most_s)

        while closed and has_left(closed[0]):
            closed.popleft()
        steps = window.steps / sample.ranks
        for one in closed:
            one.steps_since += steps
        return sum(one.sequences for one in closed)

    def _surely_ours(self, asked_at: float) -> int:
        """Each request that was generating by then has at least one sequence left."""
        return sum(
            one.answered_at is not None and one.answered_at < asked_at for one in self._running
        )
