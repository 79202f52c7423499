"""A batch request as the governor sees it, and what the governor can ask to be done with it."""

from dataclasses import dataclass
from enum import Enum, auto

# A request that has been closed so often is left to finish, so that each one ends. Control
# windows may close it twice more: those that met chat would otherwise be the ones that are spoilt.
MOST_RESTARTS, _MOST_FOR_CONTROL = 3, 5


@dataclass(eq=False, slots=True)
class Work:
    """One line of a batch. It keeps its identity when it is closed and started again."""

    prompt_tokens: int
    """An estimate, summed over the sequences, with images included."""
    max_tokens: int | None = None
    """The ceiling for each sequence: None if there is none, 0 if nothing is generated."""
    sequences: int = 1
    closable: bool = True
    """Closing its connection frees the engine."""
    keeps_priority: bool = True
    """No router on its way drops its priority, which would make it chat to the plugin."""
    adapter: str | None = None
    precedence: int = 0
    """Lower takes over from higher, and is closed later."""
    priority: int = 0
    """The number that the engine is sent. A class that is owed its share has a lower precedence."""
    shared_tokens: int = 0
    """How much of the prompt repeats the start of the line before, and so is likely cached."""
    restarts: int = 0
    first_passed_over: float | None = None

    @property
    def is_pinned(self) -> bool:
        return not self.closable or self.restarts >= MOST_RESTARTS

    @property
    def outlasts_control(self) -> bool:
        return not self.closable or self.restarts >= _MOST_FOR_CONTROL

    @property
    def decodes(self) -> bool:
        """Whether it stays in the engine for more than its prefill."""
        return self.max_tokens not in (0, 1)


@dataclass(frozen=True, slots=True)
class Start:
    work: Work


@dataclass(frozen=True, slots=True)
class Close:
    """Close the request's connection. It waits in its original position, and starts anew."""

    work: Work


Action = Start | Close


class Ending(Enum):
    """How a request ended, unless by a `Close`."""

    DONE = auto()
    OVERLOADED = auto()
    """The server answered 429 or 503."""
    DROPPED = auto()
    """Rejected, failed or cancelled: it says nothing about load."""
