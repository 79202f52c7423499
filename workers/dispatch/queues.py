"""The requests that a dispatcher has claimed, in one queue for each batch."""

from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat

from app.ledger.ledger import Claim, OpenBatch
from workers.dispatch.callers import FlexCaller
from workers.engines.vllm.call import Call

# A request is assumed to generate this much until its batch has some answers.
_FIRST_GUESS_TOKENS = 256.0
_BYTES_PER_TOKEN = 4
# A drained batch is asked again after this long, since other backends may give requests back.
_DRAINED_SECONDS = 0.5


@dataclass(eq=False, slots=True)
class ClaimedRequest:
    claim: Claim
    queue: "BatchQueue"
    claimed_at: float
    caller: FlexCaller | None = None  # This is None for a batch's line.
    # Only its `BatchQueue` writes these.
    not_before: float = 0.0
    removed: bool = False
    # Only `Preparer` writes this.
    call: Call | None = None  # This is None until the request has been prepared.
    # Only `Backlog` writes these. "On share" means for its class's `min_share`, not its priority.
    charged_tokens: float | None = None  # This is None until the request is first sent.
    offered_on_share: bool = False
    sent_on_share: bool = False  # More urgent work does not preempt such a request.
    # Only `OpenRequests` writes the first of these, and only `Retries` the second.
    open_s: float = 0.0
    free_retries: int = 0

    @property
    def key(self) -> tuple[str, int]:
        return self.claim.batch_id, self.claim.position

    def is_eligible(self, now: float) -> bool:
        return self.not_before <= now and self.claim.lane not in self.queue.blocked_lanes

    @property
    def expected_tokens(self) -> float:
        output = self.queue.mean_output_tokens
        if self.call is None:
            return self.claim.size / _BYTES_PER_TOKEN + output
        work = self.call.work
        most = output if work.max_tokens is None else work.max_tokens
        return max(1.0, work.prompt_tokens + min(output, most) * work.sequences)


@dataclass(eq=False, slots=True)
class BatchQueue:
    batch: OpenBatch
    progressed_at: float  # This is when it last sent a request, or claimed into an empty queue.
    waiting: list[ClaimedRequest] = field(default_factory=list)  # It is always in file order.
    open: set[ClaimedRequest] = field(default_factory=set)
    drained: bool = False  # The last claim came back empty, or took all that was left.
    next_claim_at: float = 0.0  # A drained batch is not asked again before this.
    retries_due_at: list[float] = field(default_factory=list)  # These retries wait in the ledger.
    mean_output_tokens: float = _FIRST_GUESS_TOKENS
    answers: int = 0
    last_charged_tokens: float = _FIRST_GUESS_TOKENS  # Only `Backlog` writes this.
    blocked_lanes: set[int] = field(default_factory=set)  # Only `Attribution` writes this.
    last_prompt: bytes = b""  # Only `Preparer` writes this.

    def add(self, asked_at: float, claims: list[Claim]) -> None:
        self.drained = not claims or len(claims) == self.count_elsewhere
        self.next_claim_at = asked_at + _DRAINED_SECONDS
        # The ledger gives the earliest eligible requests, so the retries that were due come first.
        due = sum(moment <= asked_at for moment in self.retries_due_at)
        self.retries_due_at = sorted(self.retries_due_at)[min(due, len(claims) or due) :]
        if not self.waiting:
            self.progressed_at = asked_at
        for claim in claims:
            self.add_one(asked_at, claim)

    def add_one(self, now: float, claim: Claim, caller: FlexCaller | None = None) -> ClaimedRequest:
        if not self.waiting:
            self.progressed_at = now
        self.mark_waiting(request := ClaimedRequest(claim, self, now, caller))
        return request

    def mark_waiting(self, request: ClaimedRequest) -> None:
        self.open.discard(request)
        insort(self.waiting, request, key=lambda other: other.claim.position)

    def mark_open(self, now: float, request: ClaimedRequest) -> None:
        self.waiting.remove(request)
        self.open.add(request)
        self.progressed_at = now

    def delay(self, request: ClaimedRequest, until: float) -> None:
        """Put the request back in its position, where later ones pass it until that time."""
        request.not_before = until
        if request in self.open:
            self.mark_waiting(request)

    def remove(self, request: ClaimedRequest) -> None:
        (self.open if request in self.open else self.waiting).remove(request)
        request.removed = True

    def saw_output(self, tokens: float) -> None:
        self.answers += 1
        self.mean_output_tokens += (tokens - self.mean_output_tokens) / min(self.answers, 32)

    @property
    def requests(self) -> tuple[ClaimedRequest, ...]:
        return (*self.open, *self.waiting)

    @property
    def count_elsewhere(self) -> int:
        """Estimate how many of the batch's unfinished requests this dispatcher has not claimed."""
        return self.batch.unfinished - len(self.waiting) - len(self.open)

    @property
    def is_blocked(self) -> bool:
        return self.blocked_lanes >= self.batch.lanes.keys()

    @property
    def claimable(self) -> OpenBatch:
        lanes = {n: model for n, model in self.batch.lanes.items() if n not in self.blocked_lanes}
        return replace(self.batch, lanes=lanes)

    def upcoming(self, now: float) -> Iterator[ClaimedRequest | None]:
        """Yield the eligible requests in file order, with None for each that is not yet claimed."""
        if self.is_blocked:
            return
        # A retry goes ahead of whatever has been claimed since it failed.
        yield from (None for due_at in self.retries_due_at if due_at <= now)
        yield from (request for request in self.waiting if request.is_eligible(now))
        if not self.drained:
            yield from repeat(None, self.count_elsewhere)
