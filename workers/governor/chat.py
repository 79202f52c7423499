"""Find chat in an engine's counts by subtracting our own requests, and tell when it has gone."""

from collections import deque
from collections.abc import Iterable
from math import inf
from statistics import fmean

from workers.governor.signals import Load

# An engine drops a closed request after a step or two, and a step on a CPU can be this long.
_ABORT_S = 2.0
# A gateway's word that a chat has ended can be lost. It counts for so long against the engine's.
_UNCONFIRMED_S = 5.0
# So many chats place a 97th percentile well, and span several bursts.
_REMEMBERED_CHATS = 1000
# A lull is worth filling if quiet that has lasted so long goes on for so many mean gaps more.
# With random arrivals it goes on for just one, however long it has lasted. Fewer lulls are chance.
_LULL_GAPS, _LEAST_LULLS = 3.0, 3
# Otherwise chat has gone after a quiet that only one in so many random gaps would reach.
_ODDS, _MOST_GAPS = 400, 12
# Someone may be reading an answer for the first time. After the second, an engine is simply idle.
_READING_S, _IDLE_S = 15.0, 300.0
# The chats of one burst can be this far apart.
_LEAST_QUIET_S = 1.0
# An engine that has never shown chat is watched for this long before the limit grows.
_FIRST_QUIET_S = 3.0


class Presence:
    """How many chats the engine has at least."""

    def __init__(self) -> None:
        self.counted = 0
        self.announced: dict[str, float] = {}
        """The chats that the gateway has said are open, and since when."""
        self._unanswered = 0.0
        """Our sequences whose first token may be yet to show."""
        self._were_open: deque[tuple[float, int]] = deque()
        self._closed: deque[tuple[float, int]] = deque()

    @property
    def chats(self) -> int:
        return max(self.counted, len(self.announced))

    @property
    def awaits_first_token(self) -> bool:
        return self._unanswered > 0

    def sent(self, sequences: int) -> None:
        self._unanswered += sequences

    def ended(self, now: float, sequences: int, were_open: int, answered: bool) -> None:
        if answered:
            self._were_open.append((now, were_open))
        else:
            self._closed.append((now + _ABORT_S, sequences))

    def read(self, asked_at: float, load: Load, ours: int, first_tokens: float | None) -> int:
        """Return how many chats have arrived. `first_tokens` are those since the last reading."""
        while self._were_open and self._were_open[0][0] < asked_at - load.lag_s:
            self._were_open.popleft()
        while self._closed and self._closed[0][0] < asked_at - load.lag_s:
            self._closed.popleft()
        at_most_ours = max([ours, *(count for _, count in self._were_open)])
        if load.lag_s and load.replicas > 1:
            # One replica's page may show a request, and a later page the one that replaced it.
            at_most_ours += len(self._were_open)
        at_most_ours += load.own_questions + sum(count for _, count in self._closed)
        before, others = self.counted, load.requests - ours
        # A chat that has been seen is there until our open requests explain the whole count.
        self.counted = max(0, load.requests - at_most_ours, min(before, others))
        if others <= 0 and not load.lag_s:
            # What we have closed is gone, and must not hide the next chat.
            self._closed.clear()
        if not load.requests:
            recent = asked_at - _UNCONFIRMED_S
            self.announced = {chat: at for chat, at in self.announced.items() if at > recent}
        if first_tokens is None:
            return max(0, self.counted - before)
        # This also finds a chat that came and went between two readings.
        arrivals = max(0.0, first_tokens - self._unanswered)
        self._unanswered = min(max(0.0, self._unanswered - first_tokens), at_most_ours)
        return int(arrivals)


class Gaps:
    """The quiet that each recent chat ended. It is zero for one that joined another."""

    def __init__(self, gaps_s: Iterable[float] = (), quiet_s: float = 0.0) -> None:
        self.gaps_s = deque(gaps_s, maxlen=_REMEMBERED_CHATS)
        self.quiet_s = quiet_s
        self.joined_share = 0.0
        """Of the recent chats, those that found another one running."""
        self._unclaimed_s = 0.0
        self._read_at, self._was_present = inf, False
        self._lulls: dict[float, tuple[float, float]] = {}

    def read(self, now: float, present: bool, arrivals: int) -> None:
        self.quiet_s += 0.0 if present and self._was_present else max(0.0, now - self._read_at)
        self._read_at, self._was_present = now, present
        if present or arrivals:
            # A chat shows in the gauges first, and is counted at its first token.
            self._unclaimed_s, self.quiet_s = max(self._unclaimed_s, self.quiet_s), 0.0
            self._lulls.clear()
        if arrivals:
            gap_s, self._unclaimed_s = round(min(self._unclaimed_s, _IDLE_S), 1), 0.0
            # The quiet before the very first chat was no gap between two.
            self.gaps_s.extend(
                [gap_s * bool(self.gaps_s), *[0.0] * min(arrivals - 1, _REMEMBERED_CHATS)]
            )
            self.joined_share = (self.gaps_s.count(0.0) - 1) / len(self.gaps_s)

    @property
    def is_recent(self) -> bool:
        """Whether there has been chat, and the engine has not been idle since."""
        return bool(self.gaps_s or self._unclaimed_s) and self.quiet_s < _IDLE_S

    def lull_s(self, exposed: float) -> float:
        """How long this lull may be expected to last, or zero while chat may be back any moment.

        A lull is a quiet so long that only the share `exposed` of chats end one.
        """
        if not self.is_recent:
            return (
                inf if self.quiet_s > _READING_S else self.quiet_s * (self.quiet_s > _FIRST_QUIET_S)
            )
        if self.quiet_s < _LEAST_QUIET_S:
            return 0.0
        if exposed not in self._lulls:
            self._lulls[exposed] = self._typical_lull(exposed)
        begins_s, lasts_s = self._lulls[exposed]
        return max(lasts_s, self.quiet_s) if self.quiet_s > begins_s else 0.0

    def _typical_lull(self, exposed: float) -> tuple[float, float]:
        gaps_s = sorted(self.gaps_s or [0.0], reverse=True)
        *longer, rare_s = gaps_s[: int(exposed * len(gaps_s)) + 1]
        mean_s = fmean(gaps_s)
        if len(longer) >= _LEAST_LULLS and fmean(longer) - rare_s > _LULL_GAPS * mean_s:
            return max(rare_s, _LULL_GAPS * mean_s), fmean(longer)
        # This is six mean gaps, and up to twice that while the mean rests on few.
        count = max(1, len(gaps_s) - gaps_s.count(0.0))
        random_s = sum(gaps_s) * min(_ODDS ** (1 / count) - 1, _MOST_GAPS / count)
        return max(rare_s, random_s, _READING_S), 0.0
