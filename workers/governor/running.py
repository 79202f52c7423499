"""Our own requests that are open at the engine."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from workers.governor.work import Work


@dataclass(eq=False, slots=True)
class Request:
    """One call to the engine: a slice of a prompt, or a run towards an answer."""

    work: Work
    sent_at: float
    prefill_tokens: int
    """What the engine is expected to compute before the first token."""
    upto: int | None = None
    """Set for a slice."""
    sent_idle: bool = False
    """Whether the engine had nothing else when it was sent."""
    sent_busy: bool = False
    """Whether the engine was generating when it was sent."""
    answered_at: float | None = None
    """When the engine was first known to be generating for it."""
    unseen_tokens: int = 0
    """A guess at the output that it holds on average, if it shows none."""
    last_token_at: float = 0.0
    # The work may change while it is open, and the totals have to lose what they gained.
    context_tokens: int = field(init=False)
    streams: bool = field(init=False)
    resumable: bool = field(init=False)
    precedence: int = field(init=False)

    def __post_init__(self) -> None:
        work = self.work
        self.context_tokens, self.precedence = work.length, work.precedence
        self.streams, self.resumable = work.streams, work.resumable

    @property
    def sequences(self) -> int:
        return self.work.sequences if self.upto is None else 1

    @property
    def decodes(self) -> bool:
        return self.upto is None and self.work.decodes

    @property
    def unstreamed(self) -> bool:
        """Whether it generates over many steps and shows nothing until the last."""
        return self.decodes and not self.streams

    def generated(self, now: float, step_s: float) -> int:
        """The tokens so far. For an unstreamed request they are guessed from its age."""
        if not self.unstreamed or self.answered_at is None:
            return self.work.generated
        steps = int((now - self.answered_at) / step_s)
        return self.work.sequences * min(steps, self.work.max_tokens or steps)


class Running:
    """The open requests, with running totals, since there can be a thousand."""

    def __init__(self) -> None:
        self.by_work: dict[Work, Request] = {}
        self.prefilling: dict[Request, None] = {}
        self.prefill_tokens = self.prefill_context_tokens = 0
        self.sequences = self.decode_sequences = 0
        self.unresumable_sequences = self.unstreamed_sequences = 0
        self.context_tokens = 0
        """The prompts and output of those that decode."""
        self.precedences: Counter[int] = Counter()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.by_work.values())

    def __len__(self) -> int:
        return len(self.by_work)

    def add(self, request: Request) -> None:
        self.by_work[request.work] = request
        self.prefilling[request] = None
        self.prefill_tokens += request.prefill_tokens
        self.prefill_context_tokens += request.context_tokens
        self._count(request, 1)

    def answered(self, request: Request, now: float) -> None:
        request.answered_at = now
        self._end_prefill(request)

    def add_tokens(self, request: Request, count: int) -> None:
        request.work.generated += count
        if request.decodes:
            self.context_tokens += count

    def remove(self, request: Request) -> None:
        del self.by_work[request.work]
        if request in self.prefilling:
            self._end_prefill(request)
        self._count(request, -1)

    def _end_prefill(self, request: Request) -> None:
        del self.prefilling[request]
        self.prefill_tokens -= request.prefill_tokens
        self.prefill_context_tokens -= request.context_tokens

    def _count(self, request: Request, sign: int) -> None:
        sequences = sign * request.sequences
        self.sequences += sequences
        if request.decodes:
            self.decode_sequences += sequences
            self.context_tokens += sign * (request.work.length + request.unseen_tokens)
            self.precedences[request.precedence] += sign
            self.unresumable_sequences += 0 if request.resumable else sequences
            self.unstreamed_sequences += 0 if request.streams else sequences


class AnswerLengths:
    """How long answers tend to be. Nobody knows the length of one before it ends."""

    def __init__(self, mean: float | None) -> None:
        self.mean = mean or 256.0

    def add(self, tokens: float) -> None:
        # The first to end are the shortest, so each moves the guess only a little.
        self.mean += (tokens - self.mean) / 32

    def remaining(self, generated: float, most: int | None) -> float:
        # Lengths have a long tail, so one that has outlived the mean is not about to end.
        guess = max(self.mean - generated, self.mean / 2)
        return guess if most is None else max(0.0, min(guess, most - generated))
