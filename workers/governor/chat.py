"""What is known about the interactive traffic: whether it is here, and what it is like."""

from bisect import bisect_right
from collections import deque
from math import exp, inf

from app.gateway.signals import ChatAnswered, ChatArrived, ChatEvent
from workers.governor.signals import Latency

MEMORY = 600.0  # seconds for which an arrival says something about the next
FIRST_LOOK = 3.0  # seconds without chat before an unknown engine counts as free
PATIENCE = 15.0  # the same, at least, for an engine that has had chat
RECENT, USUAL = 2.0, 45.0  # seconds over which latency is averaged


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


class Rhythm:
    """How long the engine had been without chat when each recent chat arrived."""

    def __init__(self, had_chat: bool) -> None:
        self._arrivals: deque[tuple[float, float]] = deque(maxlen=2000)
        self._sorted: list[float] | None = []
        self._patience = PATIENCE if had_chat else FIRST_LOOK
        self._longest_return = 0.0

    def __len__(self) -> int:
        return len(self._arrivals)

    def arrived(self, now: float, after: float, count: int) -> None:
        self._patience = PATIENCE
        self._arrivals.append((now, after))
        self._arrivals.extend([(now, 0.0)] * (min(count, 100) - 1))
        self._sorted = None

    def share_after(self, now: float, quiet: float) -> float:
        """The share of chats that come after a longer quiet than this; zero if chat has gone."""
        arrivals = self._arrivals
        while arrivals and arrivals[0][0] < now - MEMORY:
            arrivals.popleft()
            self._sorted = None
        if self._sorted is None:
            self._sorted = sorted(after for _, after in arrivals)
            # The quiet before the first of them was not a pause in this traffic.
            self._longest_return = max([after for _, after in arrivals][1:], default=0.0)
        if quiet > self._gone_after:
            return 0.0
        later = len(arrivals) - bisect_right(self._sorted, quiet)
        return (later + 1) / (len(arrivals) + 1)

    def time_after(self, quiet: float) -> float:
        """The share of the time that is spent in a longer quiet than this, the present one too."""
        longer = self._sorted[bisect_right(self._sorted, quiet) :] if self._sorted else []
        span = self._arrivals[-1][0] - self._arrivals[0][0] if self._arrivals else 0.0
        return (sum(longer) - quiet * len(longer)) / (span + quiet)

    def overdue(self, quiet: float) -> float:
        """By how many times its longest likely absence chat has stayed away."""
        return max(0.0, quiet / self._gone_after - 1) if self._patience == PATIENCE else inf

    @property
    def _gone_after(self) -> float:
        return max(self._patience, 2 * self._longest_return)


class Chat:
    def __init__(self, had_chat: bool, prompts: list[float]) -> None:
        self.rhythm = Rhythm(had_chat)
        self.prompts = deque(prompts, maxlen=200)
        """Uncached prompt tokens of recent chats."""
        self.ttfts: deque[float] = deque(maxlen=100)
        self.ttfts_alone: deque[float] = deque(maxlen=100)
        self.proved = False
        """Whether there is evidence of chat. Without it, nothing is added to the totals."""
        self.ttft_total = self.tpot_total = Latency()
        self.gap = Mean(RECENT)
        """Chat's time per token."""
        self.gap_alone = Mean(RECENT)
        """The same with our share left out."""
        self.usual_gap_alone = Mean(USUAL)
        self.own_share = Mean(RECENT)
        """The share of the engine's time that goes to chat's own tokens."""
        self.sequences = Mean(USUAL / 4)
        """How many run at once, when any do."""
        self.answer_tokens = Mean(USUAL)
        """Of a chat, on average."""
        self._tokens_since_arrival = 0.0
        self.reused = Mean(USUAL)
        """The tokens that a chat finds in the prefix cache."""
        self.last_seen = -inf
        self.open: dict[str, float] = {}
        """What the gateway is forwarding, and since when."""
        self.unanswered: dict[str, float] = {}
        """With the delay that our work is thought to cause each."""
        self.announced = Mean(MEMORY / 10)
        """The share of arrivals that the gateway told of beforehand."""
        self._prompt_sizes: tuple[float, float] | None = None

    def seen(self, now: float, arrivals: int = 0, since: float | None = None) -> None:
        if arrivals:
            self.answer_tokens.add(self._tokens_since_arrival / arrivals, arrivals, arrivals)
            self._tokens_since_arrival = 0.0
            self.rhythm.arrived(now, max(0.0, (since or now) - self.last_seen), arrivals)
        self.last_seen = now

    def told(self, now: float, event: ChatEvent, our_delay: float) -> None:
        if isinstance(event, ChatArrived):
            self.seen(now, 1, self.last_seen if self.open else now)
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
            gap, alone = self.gap.value, self.gap_alone.value
            share = alone / gap if gap and alone else 1.0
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
        """Nearly all chat comes through the gateway."""
        return (self.announced.value or 0.0) > 0.9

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
        self, gap: float, ours: float, fixed: float, steps: float, sequences: float
    ) -> None:
        """Chat sat through steps of `gap` seconds, of which `ours` were our doing."""
        elapsed = gap * steps
        self._tokens_since_arrival += steps * sequences
        self.sequences.add(sequences, steps, elapsed)
        self.gap.add(gap, steps, elapsed)
        self.own_share.add(1 - (fixed + ours) / gap, elapsed, elapsed)
        # Chat's tokens fill the same share of the time with or without us. The rest of the time
        # is the fixed part of each step and our share, which is how we stretch every step.
        alone = gap * fixed / (fixed + ours)
        self.gap_alone.add(alone, steps, elapsed)
        self.usual_gap_alone.add(alone, steps, elapsed)
        if self.proved and not self.all_announced:
            self.tpot_total = self.tpot_total.plus(gap, alone, steps)


def percentile(values: deque[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1) + 0.5)] if values else 0.0
