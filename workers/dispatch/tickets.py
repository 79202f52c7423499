"""The requests that a dispatcher has claimed, by batch. Times are `time.monotonic()`."""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat

from app.ledger.ledger import Claim, OpenBatch
from workers.engines.vllm.call import Call

# What a request is taken to generate until its batch has shown better.
_FIRST_GUESS_TOKENS = 256.0
_BYTES_PER_TOKEN = 4


@dataclass(eq=False, slots=True)
class Ticket:
    claim: Claim
    queue: "BatchQueue"
    claimed_at: float
    call: Call | None = None
    """None until it has been prepared."""
    rough: bool = False
    """It was prepared without tokenizing, which will do only while there is no chat."""
    preparing: bool = False
    gone: bool = False
    """It has been handed to the outbox."""
    not_before: float = 0.0
    deferrals: int = 0
    """Tries that were turned away without costing an attempt."""
    open_seconds: float = 0.0
    paid: float | None = None
    """The tokens that it was charged when it was first sent."""
    owed: bool = False
    """It was last offered on its class's minimum share, and not on urgency."""
    protected: bool = False
    """It was sent on that share, so more urgent work does not take over from it."""

    def wait_until(self, moment: float) -> None:
        """Return to its place among the waiting, where others pass it until then."""
        self.not_before = moment
        self.queue.remove(self)
        self.queue.put(self)

    def is_eligible(self, now: float) -> bool:
        return self.not_before <= now and self.claim.lane not in self.queue.blocked

    @property
    def cost(self) -> float:
        """The tokens that it is expected to take."""
        if self.call is None:
            return self.claim.size / _BYTES_PER_TOKEN + self.queue.mean_output
        work = self.call.work
        most = self.queue.mean_output if work.max_tokens is None else work.max_tokens
        return max(1.0, work.prompt_tokens + min(self.queue.mean_output, most) * work.sequences)


@dataclass(eq=False, slots=True)
class BatchQueue:
    batch: OpenBatch
    moved_at: float
    """When it last claimed into an empty queue, or sent anything."""
    waiting: list[Ticket] = field(default_factory=list)
    """Always in file order, whatever has happened to them."""
    open: set[Ticket] = field(default_factory=set)
    blocked: set[int] = field(default_factory=set)
    """The lanes whose model cannot be served now. They are passed over, and not claimed from."""
    drained: bool = False
    """The last claim came back empty, or took all that was left."""
    claim_at: float = 0.0
    """When a drained batch is worth asking again."""
    retries_due: list[float] = field(default_factory=list)
    """When requests that went back to the ledger with a delay become eligible."""
    mean_output: float = _FIRST_GUESS_TOKENS
    answers: int = 0
    last_cost: float = _FIRST_GUESS_TOKENS
    last_call: Call | None = None

    def put(self, ticket: Ticket) -> None:
        self.open.discard(ticket)
        insort(self.waiting, ticket, key=lambda one: one.claim.position)

    def remove(self, ticket: Ticket) -> None:
        if ticket in self.open:
            self.open.remove(ticket)
        else:
            self.waiting.remove(ticket)

    @property
    def elsewhere(self) -> int:
        """About how many of its unfinished requests are not here."""
        return self.batch.unfinished - len(self.waiting) - len(self.open)

    @property
    def is_blocked(self) -> bool:
        return self.blocked >= self.batch.lanes.keys()

    @property
    def claimable(self) -> OpenBatch:
        lanes = {n: model for n, model in self.batch.lanes.items() if n not in self.blocked}
        return replace(self.batch, lanes=lanes)

    def saw_output(self, tokens: float) -> None:
        self.answers += 1
        self.mean_output += (tokens - self.mean_output) / min(self.answers, 32)

    def upcoming(self, now: float) -> Iterator[Ticket | None]:
        """Its eligible requests in file order. None stands for one that is yet to be claimed."""
        if self.is_blocked:
            return
        # A retry's place is ahead of what has been claimed since.
        yield from (None for due in self.retries_due if due <= now)
        yield from (ticket for ticket in self.waiting if ticket.is_eligible(now))
        if not self.drained:
            yield from repeat(None, self.elsewhere)
