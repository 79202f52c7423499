"""What is known about the interactive traffic: whether it is here, and what it is like."""

from bisect import bisect_right
from collections import deque
from math import exp, inf

from app.backends.costs import Costs
from app.gateway.signals import ChatAnswered, ChatArrived, ChatEvent
from workers.governor.signals import Latency
from workers.governor.tuning import TUNING


class Mean:
    """A weighted mean that forgets with time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._sum = self.weight = 0.0

    def add(self, value: float, weight: float, elapsed: float) -> None:
        kept = exp(-elapsed / self._seconds)
        self._sum = self._sum * kept + value * weight
        self.weight = self.weight * kept + weight

    @property
    def value(self) -> float | None:
        return self._sum / self.weight if self.weight else None


class Arrivals:
    """How long the engine had been without chat when each recent chat arrived."""

    def __init__(self, had_chat: bool) -> None:
        self.ever = had_chat
        """Whether this engine is known to serve chat."""
        self._quiets: deque[tuple[float, float]] = deque(maxlen=2000)
        self._sorted: list[float] = []
        self._longest_s, self._changed = 0.0, False

    def __len__(self) -> int:
        return len(self._quiets)

    def add(self, now: float, quiet_s: float, count: int) -> None:
        self.ever = self._changed = True
        self._quiets.append((now, quiet_s))
        self._quiets.extend([(now, 0.0)] * (min(count, 100) - 1))

    def share_after(self, now: float, quiet_s: float) -> float:
        """The share of chats that come after a longer quiet than this."""
        self._forget(now)
        later = len(self._sorted) - bisect_right(self._sorted, quiet_s)
        return (later + 1) / (len(self._sorted) + 1)

    def time_after(self, quiet_s: float) -> float:
        """The share of the time that is spent in a longer quiet than this."""
        longer = self._sorted[bisect_right(self._sorted, quiet_s) :]
        span = self._quiets[-1][0] - self._quiets[0][0] if self._quiets else 0.0
        return (sum(longer) - quiet_s * len(longer)) / (span + quiet_s)

    def gone_after_s(self, now: float) -> float:
        """The quiet after which chat is taken to have gone."""
        self._forget(now)
        least = TUNING.least_quiet_s if self.ever else TUNING.first_quiet_s
        return max(least, 2 * self._longest_s)

    def _forget(self, now: float) -> None:
        while self._quiets and self._quiets[0][0] < now - TUNING.arrival_memory_s:
            self._quiets.popleft()
            self._changed = True
        if self._changed:
            quiets = [quiet_s for _, quiet_s in self._quiets]
            self._sorted, self._changed = sorted(quiets), False
            # The quiet before the first of them was not a pause in this traffic.
            self._longest_s = max(quiets[1:], default=0.0)


class ChatStatistics:
    def __init__(self, had_chat: bool, prompts: list[float]) -> None:
        self.arrivals = Arrivals(had_chat)
        self.prompts = deque(prompts, maxlen=200)
        """Uncached prompt tokens of recent chats."""
        self.ttfts: deque[float] = deque(maxlen=100)
        self.ttfts_alone: deque[float] = deque(maxlen=100)
        self.proved = False
        """Whether there is evidence of chat. Without it, nothing is added to the totals."""
        self.ttft_total = self.tpot_total = Latency()
        self.tpot = Mean(TUNING.recent_s)
        """Chat's time per token."""
        self.tpot_alone = Mean(TUNING.recent_s)
        """The same with our share left out."""
        self.usual_tpot_alone = Mean(TUNING.usual_s)
        self.time_share = Mean(TUNING.recent_s)
        """The share of the engine's time that goes to chat's own tokens."""
        self.sequences = Mean(TUNING.usual_s / 4)
        """How many run at once, when any do."""
        self.answer_tokens = Mean(TUNING.usual_s)
        self._tokens_since_arrival = 0.0
        self.cached_tokens = Mean(TUNING.usual_s)
        """The tokens that a chat finds in the prefix cache."""
        self.last_seen = -inf
        self.open: dict[str, float] = {}
        """What the gateway is forwarding, and since when."""
        self.unanswered: dict[str, float] = {}
        """Those that have no first token yet, with the delay that we are thought to cause each."""
        self.announced = Mean(TUNING.arrival_memory_s / 10)
        """The share of arrivals that the gateway told of beforehand."""
        self._prompt_sizes: tuple[float, float] | None = None

    def seen(self, now: float, arrivals: int = 0, was_idle: bool = False) -> None:
        if arrivals:
            self.answer_tokens.add(self._tokens_since_arrival / arrivals, arrivals, arrivals)
            self._tokens_since_arrival = 0.0
            self.arrivals.add(now, max(0.0, now - self.last_seen) if was_idle else 0.0, arrivals)
        self.last_seen = now

    def told(self, now: float, event: ChatEvent, our_delay: float) -> None:
        if isinstance(event, ChatArrived):
            self.seen(now, 1, was_idle=not self.open)
            self.open[event.id] = now
            self.unanswered[event.id] = our_delay
            return
        self.seen(now)
        our_delay = self.unanswered.pop(event.id, our_delay)
        if isinstance(event, ChatAnswered):
            self.answered(event.ttft, our_delay)
            return
        self.open.pop(event.id, None)
        if event.tpot and self.all_announced:
            tpot, alone = self.tpot.value, self.tpot_alone.value
            share = alone / tpot if tpot and alone else 1.0
            self.tpot_total = self.tpot_total.plus(event.tpot, event.tpot * share, event.tokens - 1)

    def answered(self, ttft: float, our_delay: float, count: int = 1) -> None:
        self.ttfts.append(ttft)
        # A chat that was answered quickly cannot have met all of the delay.
        alone = max(ttft - our_delay, ttft / 4)
        self.ttfts_alone.append(alone)
        self.report_ttft(ttft, alone, count)

    def report_ttft(self, ttft: float, alone: float, count: int) -> None:
        if self.proved:
            self.ttft_total = self.ttft_total.plus(ttft, alone, count)

    @property
    def all_announced(self) -> bool:
        """Whether nearly all chat comes through the gateway."""
        return (self.announced.value or 0.0) > 0.9

    def depends_on_cache(self, costs: Costs) -> bool:
        """Whether chat lives on long cached prefixes, which every token that we store evicts."""
        cached, computed = self.cached_tokens.value or 0.0, self.prompt_sizes[0]
        return cached > 4 * computed and cached * costs.prefill > 8 * costs.fixed

    def add_prompt(self, tokens: float) -> None:
        self.prompts.append(tokens)
        self._prompt_sizes = None

    @property
    def prompt_sizes(self) -> tuple[float, float]:
        """The median and the 95th percentile."""
        if self._prompt_sizes is None:
            self._prompt_sizes = percentile(self.prompts, 0.5), percentile(self.prompts, 0.95)
        return self._prompt_sizes

    def stepped(
        self, tpot: float, ours: float, fixed: float, steps: float, sequences: float
    ) -> None:
        """Chat sat through steps of `tpot` seconds, of which `ours` were our doing."""
        elapsed = tpot * steps
        self._tokens_since_arrival += steps * sequences
        self.sequences.add(sequences, steps, elapsed)
        self.tpot.add(tpot, steps, elapsed)
        self.time_share.add(1 - (fixed + ours) / tpot, elapsed, elapsed)
        # Chat's tokens fill the same share of the time with or without us. The rest of the time
        # is the fixed part of each step and our share, which is how we stretch every step.
        alone = tpot * fixed / (fixed + ours)
        self.tpot_alone.add(alone, steps, elapsed)
        self.usual_tpot_alone.add(alone, steps, elapsed)
        if self.proved and not self.all_announced:
            self.tpot_total = self.tpot_total.plus(tpot, alone, steps)


def percentile(values: deque[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1) + 0.5)] if values else 0.0
