"""What the governor is told about the engine and its users. Times are seconds."""

from dataclasses import dataclass
from itertools import zip_longest

from app.backends.costs import Costs
from slackwater_vllm.report import Mode
from slackwater_vllm.settings import PluginSettings

# This is twice the lead at which `vllm-router` by default turns to another replica.
_ROUTER_IMBALANCE = 128


@dataclass(frozen=True, slots=True)
class Histogram:
    """The chats that the plugin has timed so far, by `BUCKET_SECONDS` and beyond, and their sum."""

    buckets: tuple[float, ...] = ()
    seconds: float = 0.0

    @property
    def count(self) -> float:
        return sum(self.buckets)

    def __add__(self, other: "Histogram") -> "Histogram":
        pairs = zip_longest(self.buckets, other.buckets, fillvalue=0.0)
        return Histogram(tuple(map(sum, pairs)), self.seconds + other.seconds)

    def since(self, earlier: "Histogram") -> "Histogram":
        return self + Histogram(tuple(-chats for chats in earlier.buckets), -earlier.seconds)


@dataclass(frozen=True, slots=True)
class PluginSample:
    """What the plugin says on `/metrics`, summed over ranks. See `slackwater_vllm.report`."""

    active: bool | None = None
    """False once any rank has become the stock scheduler, and None until all have stepped."""
    settings: PluginSettings | None = None
    """None unless all ranks have the same."""
    mode: Mode = Mode.NO_CHAT
    chat_requests: int = 0
    batch_requests: int = 0
    batch_running: int = 0
    batch_served: int = 0
    schedules: float = 0.0
    ttft: Histogram = Histogram()
    tpot: Histogram = Histogram()
    costs: Costs | None = None
    admission_only: bool = False
    max_queued_requests: int = 0
    max_queued_tokens: int = 0
    """These two are the queue limits of vLLM's API server, or 0 for none."""
    version: str = ""
    release: str = ""
    """The plugin's own, and vLLM's."""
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


@dataclass(frozen=True, slots=True)
class EngineSample:
    """One reading of `/metrics`, summed over models and ranks. Our own requests are in it."""

    running: int
    waiting: int
    kv_usage: float = 0.0
    """From 0 to 1; of the fullest rank."""
    ranks: int = 1
    lag_s: float = 0.0
    by_replica: tuple[int, ...] = ()
    """Where several replicas' pages are summed: the age of the oldest, and the requests of each."""
    deferred: int = 0
    """Those of `waiting` that wait for a grammar or an adapter, not for room."""

    # Counters since the engine started.
    generated_tokens: float = 0.0
    prompt_tokens: float = 0.0
    computed_tokens: float = 0.0
    """Prompt tokens that missed the cache, counted at each request's first token."""
    admitted_tokens: float = 0.0
    """The same, counted when a request is let in. It stays zero without a prefix cache."""
    first_tokens: float = 0.0
    first_token_seconds: float = 0.0
    token_gaps: float = 0.0
    token_gap_seconds: float = 0.0
    finished: float = 0.0
    finished_tpot_seconds: float = 0.0
    """The sum of the TPOTs of those requests."""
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

    def follows(self, before: "EngineSample") -> bool:
        """Whether the two are of one run of the same engines, so that counters can be compared."""
        same = (self.started_at, self.ranks) == (before.started_at, before.ranks)
        return same and self.first_tokens >= before.first_tokens

    def has_stepped_since(self, before: "EngineSample") -> bool:
        return (self.token_gaps, self.first_tokens) != (before.token_gaps, before.first_tokens)

    @property
    def queued(self) -> int:
        return self.waiting - self.deferred

    @property
    def cache_tokens(self) -> int:
        """What the KV caches of all ranks can hold. It is zero on a server for embeddings."""
        tokens = self.kv_tokens or 0
        return tokens * self.ranks if tokens > (self.block_size or 0) else 0


@dataclass(frozen=True, slots=True)
class Load:
    """A count of requests, which is all that some routers and engines show. Ours are in it."""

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
        if not counts or max(counts) - min(counts) > _ROUTER_IMBALANCE:
            return 0
        return sum(max(0, each - count) for count in counts)
