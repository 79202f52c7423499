"""Backpressure: which backend and class a request gets, and when."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from app.backends.addresses import is_chosen
from app.contract.document import Contract, QueueClass
from app.flex.requests import AdmissionOutcome, admission_headers
from app.gateway.directory import Upstream
from app.http.errors import ApiError


@dataclass(slots=True)
class _Gate:
    """One class at one backend."""

    limit: int | None = None
    open: int = 0
    waiting: deque[asyncio.Future[None]] = field(default_factory=deque)

    @property
    def has_room(self) -> bool:
        return self.limit is None or self.open < self.limit

    def let_in(self) -> None:
        while self.waiting and self.has_room:
            turn = self.waiting.popleft()
            if not turn.cancelled():
                self.open += 1
                turn.set_result(None)

    def leave(self) -> None:
        self.open -= 1
        self.let_in()

    async def queue(self) -> None:
        turn = asyncio.get_running_loop().create_future()
        self.waiting.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.leave()
            elif turn in self.waiting:
                self.waiting.remove(turn)
            raise


@dataclass(frozen=True, slots=True)
class Ticket:
    """A place at a backend."""

    backend: Upstream
    queue_class: QueueClass
    headers: dict[str, str]
    """For the reply."""


class Gates:
    def __init__(self) -> None:
        self._gates: defaultdict[tuple[str, str], _Gate] = defaultdict(_Gate)

    @asynccontextmanager
    async def enter(
        self, contract: Contract, name: str, backends: list[Upstream]
    ) -> AsyncIterator[Ticket]:
        """Hold a place in the class `name` at one of `backends`, or raise a 429."""
        outcome: AdmissionOutcome = "accepted"
        while True:
            queue_class = contract.classes[name]
            when_full = queue_class.when_full
            # A backend that takes the class's overflow is kept for that.
            spare = [
                b
                for b in backends
                if when_full.action == "reroute" and is_chosen(b.name, when_full.to)
            ]
            usual = [b for b in backends if b not in spare] or backends
            backend, gate = self._least_busy(usual, name, queue_class)
            if not gate.has_room and spare:
                backend, gate = self._least_busy(spare, name, queue_class)
                outcome = "rerouted"

            if gate.has_room or when_full.action != "downgrade" or not when_full.to:
                break
            name, outcome = when_full.to, "downgraded"

        if gate.has_room:
            gate.open += 1
        elif when_full.action == "queue" and len(gate.waiting) < when_full.queue_limit:
            await gate.queue()
            outcome = "queued" if outcome == "accepted" else outcome
        else:
            raise _full(name, queue_class)
        headers = admission_headers(name, outcome)
        try:
            yield Ticket(backend, queue_class, headers)
        except ApiError as error:
            error.headers |= headers
            raise
        finally:
            gate.leave()

    def _least_busy(
        self, backends: list[Upstream], name: str, queue_class: QueueClass
    ) -> tuple[Upstream, _Gate]:
        choices = [(backend, self._gates[backend.name, name]) for backend in backends]
        for _, gate in choices:
            gate.limit = queue_class.limits.open_requests
            gate.let_in()
        return min(choices, key=lambda choice: choice[1].open + len(choice[1].waiting))


def _full(name: str, queue_class: QueueClass) -> ApiError:
    seconds = queue_class.when_full.retry_after_seconds
    return ApiError(
        429,
        f"The class {name!r} is full: it allows {queue_class.limits.open_requests} open requests. "
        f"Try again in {seconds} s.",
        code="queue_class_full",
        headers={"Retry-After": str(seconds)} | admission_headers(name, "rejected"),
    )
