"""Give each flex request to one dispatcher at a time, until it ends. This does no I/O.

The router only chooses the backend. In what order requests run, and when, is for its dispatcher.
"""

import json
import time
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import count

from app.backends.addresses import is_chosen
from app.flex.messages import Answered, Events, GivenBack, Message, Offer, Run, Withdraw
from app.flex.queues import FlexDepth
from app.flex.requests import FlexRequest, FlexResult, QueueKey
from app.history.usage import Account, answer_figures
from app.http.errors import ApiError

# A dispatcher is given this much of each queue beyond what it is running. The rest stays here,
# where any backend can have it.
_WINDOW_REQUESTS = 128
_WINDOW_BYTES = 8 * 1024**2
# A request that has not started moves to a less busy backend after this long, which then doubles.
_FIRST_PATIENCE_SECONDS = 1.0
# One that was paused stays longer, since moving it throws its tokens away.
_PAUSED_PATIENCE_SECONDS = 30.0
# An empty queue keeps its dispatchers for this long, so a caller's next request finds them ready.
_LINGER_SECONDS = 30.0
_TRY_AGAIN = {"Retry-After": "1"}


@dataclass(eq=False, slots=True)
class LinkedBackend:
    send: Callable[[Message], None]
    offer: Offer = field(init=False)
    """Its dispatcher's latest. The router counts on a backend only from the first."""
    entries: dict[int, "_Entry"] = field(default_factory=dict)
    """By ticket."""
    # These count the requests that it has and is not running.
    waiting: Counter[QueueKey] = field(default_factory=Counter)
    waiting_bytes: Counter[QueueKey] = field(default_factory=Counter)

    def serves(self, key: QueueKey) -> bool:
        return key.model in self.offer.models and is_chosen(self.offer.backend, key.backend)

    def has_room(self, key: QueueKey) -> bool:
        limit = self.offer.limit
        in_window = self.waiting[key] < _WINDOW_REQUESTS and self.waiting_bytes[key] < _WINDOW_BYTES
        return self.serves(key) and in_window and (limit is None or len(self.entries) < limit)

    def count_waiting(self, request: FlexRequest, sign: int) -> None:
        self.waiting[request.queue] += sign
        self.waiting_bytes[request.queue] += sign * len(request.body)


@dataclass(eq=False, slots=True)
class _Entry:
    request: FlexRequest
    number: int
    arrived_at: float
    waited_s: float = 0.0
    attempts: int = 0
    not_before: float | None = None  # While this is set, it is neither placed nor in its queue.
    backend: LinkedBackend | None = None
    ticket: int = 0
    running: bool = False
    patience_s: float = _FIRST_PATIENCE_SECONDS
    move_at: float = 0.0
    streamed_bytes: int = 0


class Router:
    def __init__(self, why_waiting: Callable[[QueueKey], str], clock: Callable[[], float]) -> None:
        self.counts: defaultdict[tuple[Account, str | None], Counter[str]] = defaultdict(Counter)
        """Of the requests that have ended, by the backend that answered, until they are saved."""
        # These two count the requests that have not ended: by tenant, and by class.
        self.tenants: defaultdict[str, FlexDepth] = defaultdict(FlexDepth)
        self.classes: defaultdict[str, FlexDepth] = defaultdict(FlexDepth)
        self._why_waiting, self._clock, self._ticked_at = why_waiting, clock, clock()
        self._backends: list[LinkedBackend] = []
        self._entries: dict[FlexRequest, _Entry] = {}
        self._unplaced: defaultdict[QueueKey, list[_Entry]] = defaultdict(list)
        self._used_at: dict[QueueKey, float] = {}
        self._tickets, self._last_number = count(1), 0

    @property
    def queues(self) -> list[QueueKey]:
        return list(self._used_at)

    def add(self, request: FlexRequest) -> None:
        # The time of day puts the requests of several processes in the order of their arrival.
        self._last_number = max(self._last_number + 1, time.time_ns())
        entry = self._entries[request] = _Entry(request, self._last_number, self._clock())
        self._count_held(request, 1)
        self._used_at[request.queue] = entry.arrived_at
        self._queue(entry)

    def withdraw(self, request: FlexRequest) -> None:
        """Its caller has gone. This does nothing to a request that has ended."""
        if entry := self._entries.get(request):
            self._end(entry, FlexResult(499, b""), {"withdrawn": 1})

    def count_refusal(self, tenant: str, queue_class: str) -> None:
        self.counts[Account(tenant, queue_class, flex=True), None]["refused"] += 1

    def refuse_all(self, error: ApiError) -> None:
        self._backends, self._used_at = [], {}
        for entry in list(self._entries.values()):
            self._fail(entry, error)

    def receive(self, backend: LinkedBackend, message: Message) -> None:
        if isinstance(message, Offer):
            self._note_offer(backend, message)
        elif entry := backend.entries.get(message.ticket):
            if isinstance(message, GivenBack):
                self._given_back(entry, message)
            elif isinstance(message, Answered):
                self._answered(entry, message, backend.offer.backend)
            elif isinstance(message, Events):
                self._stream(entry, message)

    def lose(self, backend: LinkedBackend) -> None:
        self._backends = [other for other in self._backends if other is not backend]
        for entry in list(backend.entries.values()):
            self._take_back(entry, tell=False)
            self._queue(entry)

    def tick(self) -> None:
        now = self._clock()
        for entry in list(self._entries.values()):
            self._used_at[entry.request.queue] = now
            if entry.running:
                continue
            entry.waited_s += now - max(self._ticked_at, entry.arrived_at)
            if entry.waited_s > entry.request.wait_limit_s:
                self._fail(entry, self._timed_out(entry.request))
            elif entry.not_before is not None and entry.not_before <= now:
                self._queue(entry)
            elif entry.backend and not entry.streamed_bytes:
                self._consider_moving(entry, entry.backend)
        self._ticked_at = now
        for key in self.queues:
            if now - self._used_at[key] > _LINGER_SECONDS:
                del self._unplaced[key], self._used_at[key]

    def depths(self) -> dict[QueueKey, FlexDepth]:
        found = {key: FlexDepth() for key in self.queues}
        for entry in self._entries.values():
            depth = found[entry.request.queue]
            depth.requests += 1
            depth.tokens += entry.request.tokens
            depth.running += entry.running
            depth.longest_wait_seconds = max(depth.longest_wait_seconds, entry.waited_s)
        return found

    def _note_offer(self, backend: LinkedBackend, offer: Offer) -> None:
        backend.offer, running = offer, set(offer.running)
        if backend not in self._backends:
            self._backends.append(backend)
        for ticket, entry in backend.entries.items():
            if entry.running != (ticket in running):
                entry.running = not entry.running
                entry.move_at = self._clock() + _PAUSED_PATIENCE_SECONDS
                backend.count_waiting(entry.request, -1 if entry.running else 1)
        for key in self.queues:
            self._place(key)

    def _stream(self, entry: _Entry, message: Events) -> bool:
        if message.offset != entry.streamed_bytes:
            self._fail(entry, _interrupted())
            return False
        entry.streamed_bytes += len(message.payload)
        entry.request.events.append(message.payload)
        entry.request.changed.set()
        return True

    def _answered(self, entry: _Entry, message: Answered, backend_name: str) -> None:
        body, ok = message.payload, message.status == HTTPStatus.OK
        if ok and entry.request.stream:
            if not self._stream(entry, message):
                return
            body = b""
        waited_s = max(0.0, self._clock() - entry.arrived_at - message.run_seconds)
        figures = answer_figures(message.input_tokens, message.output_tokens, waited_s)
        busy = message.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
        retry_after_seconds = entry.request.retry_after_seconds if busy else None
        result = FlexResult(message.status, body, retry_after_seconds)
        self._take_back(entry, tell=False)
        self._end(entry, result, figures if ok else {"failed": 1}, backend_name)

    def _given_back(self, entry: _Entry, message: GivenBack) -> None:
        self._take_back(entry, tell=False)
        entry.attempts = message.attempts
        if message.suspect:
            # It may have been the cause, and must not go on to bring down another backend.
            cause = "The engine crashed or hung while this request was open."
            self._fail(entry, ApiError(502, cause, code="backend_failed", headers=_TRY_AGAIN))
        elif message.delay_seconds and not entry.streamed_bytes:
            entry.not_before = self._clock() + message.delay_seconds
        else:
            self._queue(entry)

    def _queue(self, entry: _Entry) -> None:
        if entry.streamed_bytes:
            # Another run would not continue the text that the caller has seen.
            self._fail(entry, _interrupted())
            return
        entry.not_before = None
        insort(self._unplaced[entry.request.queue], entry, key=lambda other: other.number)
        self._place(entry.request.queue)

    def _place(self, key: QueueKey) -> None:
        unplaced = self._unplaced[key]
        while unplaced and (backend := self._least_busy(key)):
            self._give(unplaced.pop(0), backend)

    def _give(self, entry: _Entry, backend: LinkedBackend) -> None:
        request = entry.request
        entry.backend, entry.ticket = backend, next(self._tickets)
        entry.move_at = self._clock() + entry.patience_s
        backend.entries[entry.ticket] = entry
        backend.count_waiting(request, 1)
        run = Run(
            ticket=entry.ticket,
            number=entry.number,
            queue=request.queue,
            attempts=entry.attempts,
            stream=request.stream,
            include_usage=request.include_usage,
            headers=request.headers,
            payload=request.body,
        )
        backend.send(run)

    def _least_busy(self, key: QueueKey) -> LinkedBackend | None:
        return min(
            (backend for backend in self._backends if backend.has_room(key)),
            key=lambda backend: (
                backend.waiting[key],
                backend.offer.has_chat,
                len(backend.entries),
            ),
            default=None,
        )

    def _consider_moving(self, entry: _Entry, backend: LinkedBackend) -> None:
        key = entry.request.queue
        other = self._least_busy(key) if self._clock() >= entry.move_at else None
        if not backend.serves(key):
            self._take_back(entry, tell=True)
            self._queue(entry)
        elif other and 2 * other.waiting[key] < backend.waiting[key]:
            entry.patience_s *= 2
            self._take_back(entry, tell=True)
            self._give(entry, other)

    def _take_back(self, entry: _Entry, *, tell: bool) -> None:
        if backend := entry.backend:
            del backend.entries[entry.ticket]
            if not entry.running:
                backend.count_waiting(entry.request, -1)
            entry.backend, entry.running = None, False
            if tell:
                backend.send(Withdraw(ticket=entry.ticket))

    def _fail(self, entry: _Entry, error: ApiError) -> None:
        body, retry_after_seconds = json.dumps(error.body()), int(error.headers["Retry-After"])
        outcome = "refused" if error.status == HTTPStatus.TOO_MANY_REQUESTS else "failed"
        self._end(entry, FlexResult(error.status, body.encode(), retry_after_seconds), {outcome: 1})

    def _end(
        self, entry: _Entry, result: FlexResult, figures: dict[str, float], by: str | None = None
    ) -> None:
        """`by` names the backend that answered."""
        request, key = entry.request, entry.request.queue
        self._take_back(entry, tell=True)
        if entry in self._unplaced[key]:
            self._unplaced[key].remove(entry)
        del self._entries[request]
        self._count_held(request, -1)
        self.counts[Account(key.tenant, key.queue_class, flex=True), by].update(figures)
        request.result = result
        request.changed.set()
        self._place(key)

    def _count_held(self, request: FlexRequest, sign: int) -> None:
        for depth in (self.tenants[request.queue.tenant], self.classes[request.queue.queue_class]):
            depth.requests += sign
            depth.tokens += sign * request.tokens

    def _timed_out(self, request: FlexRequest) -> ApiError:
        key = request.queue
        message = (
            f"This request waited for {request.wait_limit_s:g} s, which is the limit of the queue "
            f"class {key.queue_class}. The last reason: {self._why_waiting(key)}."
        )
        headers = {"Retry-After": str(request.retry_after_seconds)}
        # OpenAI gives this code when its own flex tier has no room.
        return ApiError(429, message, code="resource_unavailable", headers=headers)


def _interrupted() -> ApiError:
    message = "The answer was interrupted, and what was streamed is not all of it. Send it again."
    return ApiError(503, message, code="stream_interrupted", headers=_TRY_AGAIN)
