"""A batch request as the governor sees it, and what the governor can ask to be done with it."""

from dataclasses import dataclass
from enum import Enum, auto


@dataclass(eq=False, slots=True)
class Work:
    """One line of a batch. It keeps its identity across slices, pauses and resumes."""

    prompt_tokens: int
    """Summed over the sequences, images included. An estimate where nothing can tokenize."""
    max_tokens: int | None = None
    """The ceiling for each sequence: None if there is none, 0 if nothing is generated."""
    sequences: int = 1
    streams: bool = False
    """Tokens are reported as they are made."""
    resumable: bool = False
    """A pause keeps the generated tokens. Otherwise it throws them away."""
    sliceable: bool = False
    """The prompt's token ids are known, and its prefix can be put in the cache beforehand."""
    pausable: bool = True
    """Closing its connection frees the engine."""
    keeps_priority: bool = True
    """No router on its way drops its priority, which would make it chat to the plugin."""
    adapter: str | None = None
    precedence: int = 0
    """Lower takes over from higher, and is paused later."""
    priority: int = 0
    """The number that the engine is sent. A class that is owed its share has a lower precedence."""
    shared_tokens: int = 0
    """How much of the prompt repeats the start of the line before, and so is likely cached."""

    # The governor keeps the rest.
    generated: int = 0
    cached: int = 0
    """The length of the prefix that slices or an earlier run left in the engine's cache."""
    cached_until: float = 0.0
    """How far the engine's count of stored tokens may go before that prefix is evicted."""
    restarts: int = 0
    first_passed_over: float | None = None

    @property
    def length(self) -> int:
        """The tokens of the prompt and of the output so far."""
        return self.prompt_tokens + self.generated

    @property
    def decodes(self) -> bool:
        """Whether it stays in the engine for more than its prefill."""
        return self.max_tokens not in (0, 1)


@dataclass(frozen=True, slots=True)
class Start:
    """Send the request, or continue it from the tokens that it has."""

    work: Work


@dataclass(frozen=True, slots=True)
class Slice:
    """Ask for one token after the first `upto` ids of prompt plus output, to cache them."""

    work: Work
    upto: int


@dataclass(frozen=True, slots=True)
class Pause:
    """Close the request's connection. It waits again, in its original position."""

    work: Work


Action = Start | Slice | Pause


class Ending(Enum):
    """How a `Start` or a `Slice` ended, unless by a `Pause`."""

    DONE = auto()
    OVERLOADED = auto()
    """The server answered 429 or 503."""
    DROPPED = auto()
    """Rejected, failed or cancelled: it says nothing about load."""
