from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Gauges:
    """The series of `/metrics` that count an engine's requests."""

    running: str
    waiting: str
    lag_s: float
    """They may show the engine as it was this long ago."""
    ignored_labels: str | None = None
    """A pattern for the series that would count a request twice."""
    waiting_means_full: bool = False
    """A request waits only if every slot is taken, so a queue reveals their number."""


@dataclass(frozen=True, slots=True)
class Engine:
    name: str
    """As the contract spells it."""
    title: str
    lists: Callable[[Mapping[str, Any]], bool]
    """Whether an entry of `/v1/models` is this engine's."""
    metrics_advice: str
    """What to do if its metrics are missing."""
    advice: tuple[str, ...] = ()
    gauges: Gauges | None = None
    """None for an engine that is asked for vLLM's metrics."""
    takes_priority: bool = False
    """It is known to read `priority` in a body, and to run lower numbers first."""
    may_be_vllm: bool = False
    """It gets its priority in a header, which vLLM obeys and no other engine reads."""
    without_cache: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """For an engine with no `cache_salt`: the fields that keep a request from using its cache."""
    aborts_only_streams: bool = False
    """It goes on with an unstreamed request whose connection has closed."""
