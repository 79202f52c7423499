"""Proof that the engine has chat.

The detector acts on a suspicion, because waiting would hurt a real chat. On an overloaded machine
our own late replies can raise one, so nothing is reported as chat until there is proof.
"""

from collections import deque
from math import inf

from workers.governor.running import Request, Running
from workers.governor.window import Window

# A request that we have closed may run on for this long.
_LATE_ABORT_S = 5.0
# A first token or an ending may show in the metrics this long, and one reading, after its reply.
_LATE_COUNTER_S = 0.05
# On an engine that has had chat this lately, a suspicion is very likely true.
_VALID_S = 600.0


class _Recent:
    """A sum over the last so many seconds."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._sum = seconds, 0
        self._terms: deque[tuple[float, int]] = deque()

    def add(self, now: float, count: int) -> None:
        # An engine without metrics is never read, and its terms must not pile up.
        self._sum = self.at(now - _LATE_ABORT_S) + count
        self._terms.append((now, count))

    def at(self, now: float) -> int:
        while self._terms and self._terms[0][0] < now - self._seconds:
            self._sum -= self._terms.popleft()[1]
        return self._sum


class ChatProof:
    """Chat is proved by more first tokens, or more sequences, than all of ours could explain."""

    def __init__(self) -> None:
        self._proved_at = -inf
        self._watched_from, self._asked_at = inf, -inf
        self._due_first_tokens = 0.0
        self._aborted = _Recent(_LATE_ABORT_S)
        self._aborted_unanswered = _Recent(_LATE_ABORT_S)
        self._answered = _Recent(_LATE_COUNTER_S)
        self._finished = _Recent(_LATE_COUNTER_S)

    def holds(self, now: float) -> bool:
        return now - self._proved_at < _VALID_S

    def announced(self, now: float) -> None:
        """The gateway has told of a chat."""
        self._proved_at = now

    def sent(self, request: Request) -> None:
        self._due_first_tokens += request.sequences

    def answered(self, now: float, request: Request) -> None:
        self._answered.add(now, request.sequences)

    def closed(self, now: float, request: Request, finished: bool) -> None:
        (self._finished if finished else self._aborted).add(now, request.sequences)
        if request.unstreamed or request.answered_at is None:
            (self._answered if finished else self._aborted_unanswered).add(now, request.sequences)

    def read(self, now: float, window: Window, running: Running, asked_at: float) -> None:
        self._watched_from = min(self._watched_from, asked_at)
        before, self._asked_at = self._asked_at, asked_at
        self._due_first_tokens -= window.first_tokens
        ours = running.sequences + self._aborted.at(asked_at) + self._finished.at(before)
        # At first the gauges may still hold what the dispatcher before us has closed.
        settled = asked_at - self._watched_from > _LATE_ABORT_S
        crowded = settled and window.after.running + window.after.waiting > ours
        if crowded or self._due_first_tokens < 0:
            self._proved_at = now
        # A request that was refused, or closed in the queue, never gets its first token.
        possible = self._aborted_unanswered.at(asked_at) + self._answered.at(before)
        possible += sum(
            one.sequences for one in running if one.unstreamed or one.answered_at is None
        )
        self._due_first_tokens = min(max(self._due_first_tokens, 0.0), possible)
