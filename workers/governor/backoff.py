"""A limit on open sequences that follows the server's 429 and 503 replies."""

from math import inf

from app.backends.pacing import Reason

# This is vLLM's largest default for `max_num_seqs`.
MOST_SEQUENCES = 1024
_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 0.25, 10.0
# A refusal is given as the reason for the limit for this long.
_REMEMBERED_S = 30.0


class Backoff:
    """It doubles with each round of answers until a refusal halves it, and then grows by one."""

    def __init__(self, limit: float = 2.0) -> None:
        self.limit = limit
        self._closed_until = self._refused_at = -inf
        self._doubles_until: float = MOST_SEQUENCES
        self._wait_s = 0.0

    def blocks(self, now: float, open_sequences: int) -> Reason | None:
        if now >= self._closed_until and open_sequences + 1 <= self.limit:
            return None
        return Reason.OVERLOADED if now - self._refused_at < _REMEMBERED_S else Reason.GROWING

    def accepted(self, sequences: int, open_sequences: int) -> None:
        self._wait_s = 0.0
        if self.limit < 2 * open_sequences + 2:
            growth = 1 if self.limit < self._doubles_until else 1 / self.limit
            self.limit = min(self.limit + growth * sequences, MOST_SEQUENCES)

    def refused(self, now: float, sent_at: float, open_sequences: int) -> None:
        # One that was on its way before the last cut says nothing new.
        if sent_at < self._refused_at:
            return
        self._refused_at = now
        self.limit = self._doubles_until = max(1.0, min(self.limit, open_sequences) / 2)
        self._wait_s = min(max(2 * self._wait_s, _SHORTEST_WAIT_S), _LONGEST_WAIT_S)
        self._closed_until = now + self._wait_s
