"""Give each flex request to one dispatcher at a time, until it ends. This does no I/O.

The router only chooses the backend. In what order requests run, and when, is for its dispatcher.
"""

import json
import time
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import count

from app.backends.addresses import is_chosen
from app.flex.messages import Events, Finished, Message, Offer, Returned, Run, Withdraw
from app.flex.queues import Depth
from app.flex.requests import Ending, FlexRequest, QueueKey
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
class Peer:
    """A dispatcher."""

    send: Callable[[Message], None]
    offer: Offer | None = None
    entries: dict[int, "_Entry"] = field(default_factory=dict)
    """By ticket."""
    # These count the requests that it has and is not running.
    waiting: Counter[QueueKey] = field(default_factory=Counter)
    waiting_bytes: Counter[QueueKey] = field(default_factory=Counter)

    def serves(self, key: QueueKey) -> bool:
        offer = self.offer
        return bool(offer and key.model in offer.models and is_chosen(offer.backend, key.backend))

    def has_room(self, key: QueueKey) -> bool:
        limit = self.offer.limit if self.offer else 0
        in_window = self.waiting[key] < _WINDOW_REQUESTS and self.waiting_bytes[key] < _WINDOW_BYTES
        return self.serves(key) and in_window and (limit is None or len(self.entries) < limit)


@dataclass(eq=False, slots=True)
class _Entry:
    request: FlexRequest
    number: int
    arrived_at: float
    waited_s: float = 0.0
    attempts: int = 0
    not_before: float | None = None  # While this is set, it is neither placed nor in its queue.
    peer: Peer | None = None
    ticket: int = 0
    running: bool = False
    patience_s: float = _FIRST_PATIENCE_SECONDS
    move_at: float = 0.0
    streamed_bytes: int = 0


class Router:
    def __init__(self, why_waiting: Callable[[QueueKey], str], now: float) -> None:
        self.peers: list[Peer] = []
        self.counts: defaultdict[tuple[Account, str | None], Counter[str]] = defaultdict(Counter)
        """Of the requests that have ended, by the backend that answered, until they are saved."""
        # These two count the requests that have not ended: by tenant, and by class.
        self.tenants: defaultdict[str, Depth] = defaultdict(Depth)
        self.classes: defaultdict[str, Depth] = defaultdict(Depth)
        self._why_waiting, self._ticked_at = why_waiting, now
        self._entries: dict[FlexRequest, _Entry] = {}
        self._unplaced: dict[QueueKey, list[_Entry]] = {}
        self._used_at: dict[QueueKey, float] = {}
        self._tickets, self._last_number = count(1), 0

    @property
    def queues(self) -> list[QueueKey]:
        return list(self._unplaced)

    def add(self, now: float, request: FlexRequest) -> None:
        # The time of day puts the requests of several processes in the order of their arrival.
        self._last_number = max(self._last_number + 1, time.time_ns())
        entry = self._entries[request] = _Entry(request, self._last_number, now)
        self._count_held(request, 1)
        self._unplaced.setdefault(request.queue, []).append(entry)
        self._used_at[request.queue] = now
        self._place(now, request.queue)

    def withdraw(self, now: float, request: FlexRequest) -> None:
        """Its caller has gone. This does nothing to a request that has ended."""
        if entry := self._entries.get(request):
            self._end(now, entry, Ending(499, b""), {"withdrawn": 1})

    def count_refusal(self, tenant: str, queue_class: str) -> None:
        self.counts[Account(tenant, queue_class, flex=True), None]["refused"] += 1

    def refuse_all(self, now: float, error: ApiError) -> None:
        self.peers = []
        for entry in list(self._entries.values()):
            self._fail(now, entry, error)

    def receive(self, now: float, peer: Peer, message: Message) -> None:
        if isinstance(message, Offer):
            self._note_offer(now, peer, message)
        elif entry := peer.entries.get(message.ticket):
            if isinstance(message, Returned):
                self._take_back(entry, tell=False)
                self._returned(now, entry, message)
            elif isinstance(message, Events):
                self._stream(now, entry, message)
            elif isinstance(message, Finished):
                self._finished(now, entry, message, peer)

    def lose(self, now: float, peer: Peer) -> None:
        self.peers = [other for other in self.peers if other is not peer]
        for entry in list(peer.entries.values()):
            self._take_back(entry, tell=False)
            self._try_again(now, entry)

    def tick(self, now: float) -> None:
        for entry in list(self._entries.values()):
            key, peer = entry.request.queue, entry.peer
            self._used_at[key] = now
            if entry.running:
                continue
            entry.waited_s += now - max(self._ticked_at, entry.arrived_at)
            if entry.waited_s > entry.request.wait_limit_s:
                self._fail(now, entry, self._timed_out(entry.request))
            elif entry.not_before is not None and entry.not_before <= now:
                self._try_again(now, entry)
            elif peer and not entry.streamed_bytes:
                self._consider_moving(now, entry, peer)
        self._ticked_at = now
        for key in self.queues:
            if now - self._used_at[key] > _LINGER_SECONDS:
                del self._unplaced[key], self._used_at[key]

    def depths(self) -> Iterator[tuple[QueueKey, Depth]]:
        found = {key: Depth() for key in self._unplaced}
        for entry in self._entries.values():
            depth = found[entry.request.queue]
            depth.requests += 1
            depth.tokens += entry.request.tokens
            depth.running += entry.running
            depth.longest_wait_seconds = max(depth.longest_wait_seconds, entry.waited_s)
        yield from found.items()

    def _note_offer(self, now: float, peer: Peer, offer: Offer) -> None:
        peer.offer, running = offer, set(offer.running)
        for ticket, entry in peer.entries.items():
            if entry.running != (ticket in running):
                entry.running, entry.move_at = not entry.running, now + _PAUSED_PATIENCE_SECONDS
                _count_waiting(peer, entry, -1 if entry.running else 1)
        for key in self._unplaced:
            self._place(now, key)

    def _stream(self, now: float, entry: _Entry, message: Events | Finished) -> bool:
        if message.offset != entry.streamed_bytes:
            self._fail(now, entry, _interrupted())
            return False
        entry.streamed_bytes += len(message.payload)
        entry.request.events.append(message.payload)
        entry.request.changed.set()
        return True

    def _finished(self, now: float, entry: _Entry, message: Finished, peer: Peer) -> None:
        assert peer.offer
        body, answered = message.payload, message.status == HTTPStatus.OK
        if answered and entry.request.stream:
            if not self._stream(now, entry, message):
                return
            body = b""
        waited_s = max(0.0, now - entry.arrived_at - message.run_seconds)
        figures = answer_figures(message.input_tokens, message.output_tokens, waited_s)
        busy = message.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
        ending = Ending(message.status, body, entry.request.retry_after_seconds if busy else None)
        self._take_back(entry, tell=False)
        self._end(now, entry, ending, figures if answered else {"failed": 1}, peer.offer.backend)

    def _returned(self, now: float, entry: _Entry, message: Returned) -> None:
        entry.attempts = message.attempts
        if message.suspect:
            # It may have been the cause, and must not go on to bring down another backend.
            cause = "The engine crashed or hung while this request was open."
            self._fail(now, entry, ApiError(502, cause, code="backend_failed", headers=_TRY_AGAIN))
        elif message.delay_seconds and not entry.streamed_bytes:
            entry.not_before = now + message.delay_seconds
        else:
            self._try_again(now, entry)

    def _try_again(self, now: float, entry: _Entry) -> None:
        if entry.streamed_bytes:
            # Another run would not continue the text that the caller has seen.
            self._fail(now, entry, _interrupted())
            return
        entry.not_before = None
        insort(self._unplaced[entry.request.queue], entry, key=lambda one: one.number)
        self._place(now, entry.request.queue)

    def _place(self, now: float, key: QueueKey) -> None:
        unplaced = self._unplaced[key]
        while unplaced and (peer := self._least_busy(key)):
            self._give(now, unplaced.pop(0), peer)

    def _give(self, now: float, entry: _Entry, peer: Peer) -> None:
        request, key = entry.request, entry.request.queue
        entry.peer, entry.ticket, entry.move_at = peer, next(self._tickets), now + entry.patience_s
        peer.entries[entry.ticket] = entry
        _count_waiting(peer, entry, 1)
        where = key.tenant, key.queue_class, key.endpoint
        how = entry.attempts, request.stream, request.include_usage, request.body
        peer.send(Run(*(entry.ticket, entry.number, *where, *how)))

    def _least_busy(self, key: QueueKey) -> Peer | None:
        def load(peer: Peer) -> tuple[int, bool, int]:
            return peer.waiting[key], bool(peer.offer and peer.offer.has_chat), len(peer.entries)

        return min((peer for peer in self.peers if peer.has_room(key)), key=load, default=None)

    def _consider_moving(self, now: float, entry: _Entry, peer: Peer) -> None:
        key = entry.request.queue
        other = self._least_busy(key) if now >= entry.move_at else None
        if not peer.serves(key):
            self._take_back(entry, tell=True)
            self._try_again(now, entry)
        elif other and 2 * other.waiting[key] < peer.waiting[key]:
            entry.patience_s *= 2
            self._take_back(entry, tell=True)
            self._give(now, entry, other)

    def _take_back(self, entry: _Entry, *, tell: bool) -> None:
        if peer := entry.peer:
            del peer.entries[entry.ticket]
            if not entry.running:
                _count_waiting(peer, entry, -1)
            entry.peer, entry.running = None, False
            if tell:
                peer.send(Withdraw(entry.ticket))

    def _fail(self, now: float, entry: _Entry, error: ApiError) -> None:
        ending = Ending(
            error.status, json.dumps(error.body()).encode(), int(error.headers["Retry-After"])
        )
        refused = error.status == HTTPStatus.TOO_MANY_REQUESTS
        self._end(now, entry, ending, {"refused" if refused else "failed": 1})

    def _end(
        self,
        now: float,
        entry: _Entry,
        ending: Ending,
        figures: dict[str, float],
        backend: str | None = None,
    ) -> None:
        request, key = entry.request, entry.request.queue
        self._take_back(entry, tell=True)
        if entry in self._unplaced[key]:
            self._unplaced[key].remove(entry)
        del self._entries[request]
        self._count_held(request, -1)
        self.counts[Account(key.tenant, key.queue_class, flex=True), backend].update(figures)
        request.ending = ending
        request.changed.set()
        self._place(now, key)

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


def _count_waiting(peer: Peer, entry: _Entry, sign: int) -> None:
    peer.waiting[entry.request.queue] += sign
    peer.waiting_bytes[entry.request.queue] += sign * len(entry.request.body)


def _interrupted() -> ApiError:
    message = "The answer was interrupted, and what was streamed is not all of it. Send it again."
    return ApiError(503, message, code="stream_interrupted", headers=_TRY_AGAIN)
