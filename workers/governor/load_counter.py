"""Finds chat in a bare count of requests, by subtracting as many of ours as could be in it."""

from collections import deque
from math import inf

from workers.governor.signals import Load
from workers.governor.tuning import TUNING


class LoadCounter:
    def __init__(self) -> None:
        self.load = Load(0)
        self.chats = 0
        self.read_at = -inf
        self._open: deque[tuple[float, int]] = deque()
        """Each number of our sequences that has lately been open, and until when."""
        self._closed: deque[tuple[float, int]] = deque()
        """Until when each request that we have closed may still be counted, and its sequences."""
        self._empty_since = inf
        self._distrusted_until = -inf

    def sees(self, now: float) -> bool:
        return now - self.read_at < TUNING.lost_s and now >= self._distrusted_until

    def closed(self, now: float, sequences: int, were_open: int, finished: bool) -> None:
        if self.sees(now):
            if not finished:
                self._closed.append((now + TUNING.abort_most_s, sequences))
            elif self.load.by_replica:
                self._closed.append((now + TUNING.finished_shows_s, sequences))
            else:
                self._open.append((now, were_open))

    def read(self, now: float, load: Load, asked_at: float, ours: int) -> None:
        """`ours` is the number of our sequences that are open now."""
        self.load, self.read_at = load, now
        self._open = deque(one for one in self._open if one[0] >= asked_at - load.lag_s)
        self._closed = deque(one for one in self._closed if one[0] >= asked_at)
        most_open = max([ours, *(count for _, count in self._open)])
        lingering = load.own_questions + sum(count for _, count in self._closed)
        at_least = load.requests - most_open - lingering
        # A chat that has been seen is there until our open requests explain the whole count.
        self.chats = max(0, at_least, min(self.chats, load.requests - ours))
        if load.requests <= ours and not load.lag_s:
            # Those that we have closed are gone, and must not hide the next chat.
            self._closed.clear()

        # Some routers count nothing under some of their policies, and would hide chat too.
        self._empty_since = min(self._empty_since, now) if ours and not load.requests else inf
        if now - self._empty_since > TUNING.missing_streams_s + load.lag_s:
            self._distrusted_until = now + TUNING.replicas_s
