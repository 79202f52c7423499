"""A limit on open requests, for a backend whose costs cannot be learned from its metrics.

If it counts its requests, batch work runs in the gaps of chat, and fills it once chat has gone.
Otherwise, and beside a chat that leaves no gaps, our own timings set the limit.
"""

from math import ceil, inf

from app.backends.pacing import Reason
from app.contract.policy import Policy
from workers.governor.backoff import MOST_SEQUENCES
from workers.governor.chat_statistics import ChatStatistics
from workers.governor.load_counter import LoadCounter
from workers.governor.signals import Load
from workers.governor.timing_limiter import TimingLimiter
from workers.governor.tuning import TUNING


class RequestLimit:
    def __init__(self, chat: ChatStatistics) -> None:
        self.counter, self.timings = LoadCounter(), TimingLimiter()
        self.limit, self.reason = 1, Reason.GROWING
        self.chat_gone = False
        self.urgent = False
        """Whether it is worth throwing tokens away to get down to the limit."""
        self._chat = chat
        self._gap_at = self._grown_at = -inf
        self._room, self._slots = 1, inf
        self._chat_s = self._shared_s = 0.0
        """The time with chat since the last update, and the part of it with work of ours too."""
        self._credit_s = 0.0
        """For how much longer chat may share the engine with us. A pause takes time to work."""

    @property
    def chats(self) -> int:
        return max(self.counter.chats, len(self._chat.open))

    def read(self, now: float, load: Load, asked_at: float, ours: int) -> None:
        before, elapsed_s = self.chats, min(now - self.counter.read_at, TUNING.stale_s)
        self.counter.read(now, load, asked_at, ours)
        if self.chats > load.requests and now - self._chat.last_seen > TUNING.lost_chat_s:
            self._chat.open.clear()
            self._chat.unanswered.clear()
        if self.counter.chats:
            self._chat.seen(now, max(0, self.chats - before), was_idle=not before)
            self._chat.proved = True
        if not before or self._gap_at == -inf:
            self._gap_at = now
        if before or self.chats:
            self._chat_s += elapsed_s
            harmless = now - self._gap_at > TUNING.gap_wait_s and not self.timings.slow
            self._shared_s += elapsed_s * (load.requests > self.chats and not harmless)
        self._slots = load.slots or self._slots
        self._follow_queue(now, load, ours)

    def update(self, now: float, policy: Policy, ours: int) -> None:
        was_gone, sees = self.chat_gone, self.counter.sees(now)
        quiet = now - self._chat.last_seen > self._chat.arrivals.gone_after_s(now)
        self.chat_gone = sees and quiet and not self.chats
        if was_gone and not self.chat_gone:
            # What it has timed on a full engine says nothing about one request alone.
            self.timings = TimingLimiter()
        self._settle(policy)
        self.timings.update(now, policy.slowdown, policy.tpot_seconds)
        self.limit, self.reason = self._choose(now, policy, sees, ours)
        # A limit that is found by trial wavers, so only a deep cut counts.
        deep = 2 * self.limit <= ours and (self.timings.slow or self.chats > 0)
        self.urgent = deep and not self.chat_gone

    def _choose(self, now: float, policy: Policy, sees: bool, ours: int) -> tuple[int, Reason]:
        timings = self.timings
        if policy.open_requests:
            return policy.open_requests, Reason.STATED_LIMIT
        if not sees:
            return timings.limit, Reason.ENGINE_SLOW if timings.slow else Reason.CHAT_UNSEEN
        gap_is_due = self.chats and now - self._gap_at < TUNING.gap_wait_s
        if gap_is_due or self._credit_s < 0:
            # What is already running in a gap may finish, since that costs chat nothing.
            return 0 if self.chats else min(ours, timings.limit), Reason.CHAT_ACTIVE
        if self.chats:
            return timings.limit, Reason.CHAT_ACTIVE
        if not self.chat_gone:
            return timings.limit, Reason.PACING
        slots = (policy.max_sequences or self._slots) * self.counter.load.replicas
        usable = max(1, int(min(slots * (1 - TUNING.slot_reserve), MOST_SEQUENCES)))
        full = self.counter.load.waiting or self._room >= usable
        return min(self._room, usable), Reason.ENGINE_FULL if full else Reason.GROWING

    def _settle(self, policy: Policy) -> None:
        """With no costs to go by, time that chat shares with us is taken to be lost to it."""
        share = TUNING.shared_slack * ((policy.slowdown or TUNING.slowdown_if_unset) - 1)
        credit_s = self._credit_s + share * self._chat_s - self._shared_s
        self._credit_s = 0.0 if self.chat_gone else min(credit_s, TUNING.shared_credit_s)
        self._chat_s = self._shared_s = 0.0

    def _follow_queue(self, now: float, load: Load, ours: int) -> None:
        if not self.chat_gone:
            self._room = max(1, self.timings.limit)
        elif load.waiting:
            self._room = max(1, min(self._room, ours) - load.waiting)
        elif 2 * load.requests >= ours and now - self._grown_at > TUNING.load_poll_s + load.lag_s:
            growth = max(1, ceil(TUNING.load_growth * ours))
            self._room, self._grown_at = max(self._room, ours + growth), now
