"""A limit on open sequences that follows the server's 429 and 503 replies."""

from math import inf

# The first wait is about one answer's time on a GPU, and the last still notices a recovery soon.
_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 0.25, 10.0


class Backoff:
    """There is no limit until a refusal halves it. It then grows by one with each round."""

    def __init__(self) -> None:
        self.limit = inf
        self._closed_until = self._refused_at = -inf
        self._wait_s = 0.0

    def blocks(self, now: float, open_sequences: int) -> bool:
        return now < self._closed_until or open_sequences + 1 > self.limit

    def accepted(self, sequences: int, open_sequences: int) -> None:
        self._wait_s = 0.0
        if self.limit < 2 * open_sequences + 2:
            self.limit += sequences / self.limit

    def refused(self, now: float, sent_at: float, open_sequences: int) -> None:
        # One that was on its way before the last cut says nothing new.
        if sent_at < self._refused_at:
            return
        self._refused_at = now
        self.limit = max(1.0, min(self.limit, open_sequences) / 2)
        self._wait_s = min(max(2 * self._wait_s, _SHORTEST_WAIT_S), _LONGEST_WAIT_S)
        self._closed_until = now + self._wait_s
