"""What the governor is told about the engine and its users. Times are seconds."""

from dataclasses import dataclass
from itertools import zip_longest

from slackwater_vllm.report import Mode
from slackwater_vllm.settings import Settings
from workers.governor.tuning import TUNING


@dataclass(frozen=True, slots=True)
class Latency:
    """Running sums of chat's TTFT or TPOT. Two readings give the mean of the time between them."""

    count: float = 0.0
    seconds: float = 0.0
    seconds_alone: float = 0.0
    """What `seconds` would have been without our work; always an estimate."""
    buckets: tuple[float, ...] = ()
    """How many of the chats that the plugin timed are in each of `BUCKET_SECONDS`, and beyond."""

    def plus(self, seconds: float, alone: float, count: float = 1.0) -> "Latency":
        return self + Latency(count, seconds * count, alone * count)

    def __add__(self, other: "Latency") -> "Latency":
        return self._combined(other, 1)

    def since(self, earlier: "Latency") -> "Latency":
        return self._combined(earlier, -1)

    def _combined(self, other: "Latency", sign: int) -> "Latency":
        pairs = zip_longest(self.buckets, other.buckets, fillvalue=0.0)
        return Latency(
            self.count + sign * other.count,
            self.seconds + sign * other.seconds,
            self.seconds_alone + sign * other.seconds_alone,
            tuple(ours + sign * theirs for ours, theirs in pairs),
        )


@dataclass(frozen=True, slots=True)
class PluginSample:
    """What the plugin says on `/metrics`, summed over ranks. See `slackwater_vllm.report`."""

    active: bool | None = None
    """False once any rank has become the stock scheduler, and None until all have stepped."""
    settings: Settings | None = None
    """None unless all ranks have the same."""
    mode: Mode = Mode.NO_CHAT
    chat_requests: int = 0
    batch_requests: int = 0
    batch_running: int = 0
    batch_served: int = 0
    schedules: float = 0.0
    ttft: Latency = Latency()
    tpot: Latency = Latency()
    admission_only: bool = False
    max_queued_requests: int = 0
    max_queued_tokens: int = 0
    """These two are the queue limits of vLLM's API server, or 0 for none."""
    release: str = ""
    reason: str = ""
    """Why it is off, or only admits."""

    @property
    def shortfall(self) -> str | None:
        """What keeps it from pacing in full."""
        if self.active is not False and not self.admission_only:
            return None
        state = "is off" if self.active is False else "only decides when batch requests start"
        where = f" in vLLM {self.release}" if self.release else ""
        return f"Slackwater's plugin {state}{where}" + (self.reason and f", because {self.reason}")

    @classmethod
    def of(cls, ranks: list[dict[str, float]], ttft: Latency, tpot: Latency) -> "PluginSample":
        """From the gauges of each rank."""
        states = {gauges.get("active") for gauges in ranks}
        if states != {1}:
            return cls(False if 0 in states else None, ttft=ttft, tpot=tpot)

        def total(name: str) -> int:
            return int(sum(gauges.get(name, 0) for gauges in ranks))

        settings = set(map(Settings.from_numbers, ranks))
        modes = [mode for mode in Mode if any(gauges.get("mode") == mode for gauges in ranks)]
        # Work goes on while any rank takes it.
        working = [mode for mode in modes if mode is not Mode.CHAT_OVER_BOUND]
        return cls(
            active=True,
            settings=settings.pop() if len(settings) == 1 else None,
            mode=max(working or modes, default=Mode.NO_CHAT),
            chat_requests=total("chat_requests"),
            batch_requests=total("batch_requests"),
            batch_running=total("batch_running"),
            batch_served=total("batch_served"),
            schedules=total("schedules"),
            admission_only=total("admission_only") > 0,
            max_queued_requests=total("max_queued_requests") // len(ranks),
            max_queued_tokens=total("max_queued_tokens") // len(ranks),
            ttft=ttft,
            tpot=tpot,
        )


@dataclass(frozen=True, slots=True)
class EngineSample:
    """One reading of `/metrics`, summed over models and ranks. Our own requests are in it."""

    running: int
    waiting: int
    kv_usage: float = 0.0
    """From 0 to 1; of the fullest rank."""
    ranks: int = 1
    deferred: int = 0
    """Those of `waiting` that wait for a grammar or an adapter, not for room."""

    # Counters since the engine started.
    generated_tokens: float = 0.0
    prompt_tokens: float = 0.0
    computed_prompt_tokens: float | None = None
    """Prompt tokens that missed the cache, counted at each request's first token."""
    cache_queries: float = 0.0
    cache_hits: float = 0.0
    preemptions: float = 0.0
    first_tokens: float = 0.0
    first_token_seconds: float = 0.0
    token_gaps: float = 0.0
    token_gap_seconds: float = 0.0
    steps: float | None = None
    """The count of `iteration_tokens_total`."""

    started_at: float | None = None
    """`process_start_time_seconds`, which tells one replica from another."""
    block_size: int | None = None
    kv_tokens: int | None = None
    prefix_caching: bool = False
    max_adapters: int | None = None
    adapters: frozenset[str] = frozenset()
    """Those that have any request. vLLM does not say which of them run and which wait."""
    plugin: PluginSample | None = None

    @property
    def cache_tokens(self) -> int:
        """What the KV caches of all ranks can hold. It is zero on a server for embeddings."""
        tokens = self.kv_tokens or 0
        return tokens * self.ranks if tokens > (self.block_size or 0) else 0


@dataclass(frozen=True, slots=True)
class Load:
    """All that a router or another engine than vLLM shows. Our own requests are in it."""

    requests: int
    """Running or waiting."""
    waiting: int = 0
    lag_s: float = 0.0
    """The counts may be this old."""
    slots: int | None = None
    own_questions: int = 0
    """So many calls of ours that run no inference may have been counted too."""
    by_replica: tuple[int, ...] = ()
    """The requests again, if this is a router."""

    @property
    def replicas(self) -> int:
        return max(1, len(self.by_replica))

    def lacking(self, each: int) -> int:
        """How many more requests would give each replica so many.

        A router that goes by prefixes sends a batch to one replica, until that is far ahead of the
        others. So a queue on one is no reason to stop, as long as the router may still give in.
        """
        counts = self.by_replica
        if not counts or max(counts) - min(counts) > TUNING.router_imbalance:
            return 0
        return sum(max(0, each - count) for count in counts)
