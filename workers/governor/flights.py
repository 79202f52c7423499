"""Our own requests that are open at the engine."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from workers.governor.work import Work


@dataclass(eq=False, slots=True)
class Flight:
    work: Work
    sent_at: float
    prefill_tokens: int
    """What the engine is expected to compute before the first token."""
    upto: int | None = None
    """Set for a slice."""
    sent_idle: bool = False
    """The engine had nothing else when it was sent."""
    sent_busy: bool = False
    """The engine was generating when it was sent."""
    answered_at: float | None = None
    """When the engine was first known to be generating for it."""
    unseen_tokens: int = 0
    """A guess at the output that it holds on average, if it shows none."""
    last_token_at: float = 0.0
    context_tokens: int = field(init=False)
    """When it was sent."""
    # The totals have to lose what they gained, though the work may change while it is open.
    streams: bool = field(init=False)
    resumable: bool = field(init=False)
    precedence: int = field(init=False)

    def __post_init__(self) -> None:
        work = self.work
        self.context_tokens = work.prompt_tokens + work.generated
        self.streams, self.resumable = work.streams, work.resumable
        self.precedence = work.precedence

    @property
    def silent(self) -> bool:
        """It generates over many steps and shows nothing until the last."""
        return self.upto is None and not self.streams and self.work.max_tokens not in (0, 1)

    @property
    def sequences(self) -> int:
        return self.work.sequences if self.upto is None else 1

    @property
    def resident(self) -> bool:
        """It stays for more than its prefill."""
        return self.upto is None and self.work.max_tokens not in (0, 1)


class Flights:
    """The open flights, with running totals, since there can be a thousand."""

    def __init__(self) -> None:
        self.by_work: dict[Work, Flight] = {}
        self.prefilling: dict[Flight, None] = {}
        self.prefill_tokens = self.prefill_context_tokens = 0
        self.sequences = 0
        self.resident_sequences = 0
        self.context_tokens = 0
        """Prompts and output of the resident ones."""
        self.precedences: Counter[int] = Counter()
        self.unresumable_sequences = 0

    def __iter__(self) -> Iterator[Flight]:
        return iter(self.by_work.values())

    def add(self, flight: Flight) -> None:
        self.by_work[flight.work] = flight
        self.prefilling[flight] = None
        self.prefill_tokens += flight.prefill_tokens
        self.prefill_context_tokens += flight.context_tokens
        self._count(flight, 1)

    def answered(self, flight: Flight, now: float) -> None:
        flight.answered_at = now
        self._end_prefill(flight)

    def remove(self, flight: Flight) -> None:
        del self.by_work[flight.work]
        if flight in self.prefilling:
            self._end_prefill(flight)
        self._count(flight, -1)

    def _end_prefill(self, flight: Flight) -> None:
        del self.prefilling[flight]
        self.prefill_tokens -= flight.prefill_tokens
        self.prefill_context_tokens -= flight.context_tokens

    def _count(self, flight: Flight, sign: int) -> None:
        work = flight.work
        self.sequences += sign * flight.sequences
        if flight.resident:
            self.resident_sequences += sign * work.sequences
            self.context_tokens += sign * (
                work.prompt_tokens + work.generated + flight.unseen_tokens
            )
            self.precedences[flight.precedence] += sign
            if not flight.resumable:
                self.unresumable_sequences += sign * work.sequences
