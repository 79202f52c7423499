"""One sequence in the simulated engine: lengths and identities, no text."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

Content = tuple[tuple[Hashable, int | None], ...]
"""What the tokens are, prompt and output together, as `(name, end)` stretches from token 0.

Sequences share cached blocks as far as their names agree. A name stands for one text at one
position, after the same earlier stretches; an end of None means all the rest. A chat with a common
system prompt is `(("system", 500), (conversation, None))` in every turn. The slices and resumes
of one request all use the content of the whole. Tokens past the last stretch are never cached.
"""


class State(Enum):
    ARRIVING = auto()
    WAITING = auto()
    PREFILLING = auto()
    DECODING = auto()
    HELD = auto()
    """The plugin keeps it out of the step, and it keeps its KV."""
    QUEUED = auto()
    """The plugin has yet to let it in."""
    FINISHED = auto()
    ABORTED = auto()


@dataclass(slots=True)
class StepCount:
    value: int = 0


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    prompt_tokens: int
    output_tokens: int
    """How many it will generate; 0 for an embedding or a score."""
    priority: int = 0
    content: Content = ()
    owner: Any = None
    """For the caller to find its own request again."""

    # The engine keeps the rest.
    state: State = field(default=State.ARRIVING, init=False)
    sent_at: float = field(default=0.0, init=False)
    scheduled_at: float | None = field(default=None, init=False)
    first_token_at: float | None = field(default=None, init=False)
    cached_tokens: int = field(default=0, init=False)
    """The prefix-cache hit at its first admission."""
    rank: tuple[int, int] = field(default=(0, 0), init=False)
    computed: int = field(default=0, init=False)
    preempted_token_at: float = field(default=0.0, init=False)
    """When it got its last token before a preemption."""

    # A decoding sequence's length follows from the engine's step count. That way a step costs
    # the same to simulate however many sequences are in it.
    offset: int = field(default=0, init=False)
    steps: StepCount | None = field(default=None, init=False)

    @property
    def generated(self) -> int:
        return self.offset if self.steps is None else self.offset + self.steps.value

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.generated
