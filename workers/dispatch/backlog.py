"""Decide the order in which requests are served. This does no I/O, and the time is passed in.

Classes go by priority, except that one a whole request behind its minimum share goes first.
Within a class, tenants and then their batches get equal tokens, or the oldest batch goes first.
Within a batch, requests go in file order. Flex requests go ahead of their own tenant's batches.

The order is worked out lazily, and includes requests that are still in the ledger. So one walk
says both what to send and what to claim, and no request goes early just because it is claimed.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, takewhile
from math import inf
from typing import NamedTuple

from app.contract.document import Contract, QueueClass
from app.ledger.ledger import OpenBatch
from workers.dispatch.fairness import FairQueue
from workers.dispatch.queues import BatchQueue, ClaimedRequest
from workers.engines.vllm.shaping import priority_for

# Preparation follows the exact order for this many requests, as a longer walk costs too much CPU.
_LOOK_AHEAD_REQUESTS = 32
# An empty flex queue stays for this long, with what it has learned of its answers' lengths.
_FLEX_LINGER_SECONDS = 5.0


class Entry(NamedTuple):
    queue: BatchQueue
    request: ClaimedRequest | None  # None stands for a request that is not yet claimed.
    tokens: float


_Orders = list[tuple[float, Iterator[Entry]]]


class Backlog:
    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        self.queues: dict[str, BatchQueue] = {}
        self.started_count = 0
        self.first_unready: Entry | None = None  # The last walk of `ready` stopped here.
        self._tenants: defaultdict[str, FairQueue] = defaultdict(FairQueue)
        self._batches: defaultdict[tuple[str, str], FairQueue] = defaultdict(FairQueue)
        # Each class is this many tokens behind its minimum share.
        self._deficits: defaultdict[str, float] = defaultdict(float)

    def class_of(self, queue: BatchQueue) -> QueueClass:
        return self.contract.job_class(queue.batch.queue_class)

    def priority_of(self, request: ClaimedRequest) -> int:
        queue = request.queue
        return priority_for(queue.batch.endpoint, request.claim.body, self.class_of(queue).priority)

    def requests(self) -> list[ClaimedRequest]:
        return [request for queue in self.queues.values() for request in queue.requests]

    def update(self, now: float, batches: Sequence[OpenBatch]) -> list[ClaimedRequest]:
        """Adopt the ledger's open batches, and return the requests that must no longer run."""
        before = self.queues
        flex = (queue for queue in before.values() if queue.batch.flex)
        lingers_from = now - _FLEX_LINGER_SECONDS
        batches = [
            *(q.batch for q in flex if q.requests or q.progressed_at > lingers_from),
            *batches,
        ]
        self.queues = {one.id: before.get(one.id) or BatchQueue(one, now) for one in batches}
        for batch in batches:
            self.queues[batch.id].batch = batch
        if before.keys() != self.queues.keys():
            self._forget_all_but(batches)
        return [
            request
            for batch_id, queue in before.items()
            for request in queue.requests
            if batch_id not in self.queues or request.claim.lane not in queue.batch.lanes
        ]

    def flex_queue(self, now: float, batch: OpenBatch) -> BatchQueue:
        if batch.id not in self.queues:
            # A walk of the queues may be waiting for the ledger, so they are not changed in place.
            self.queues = {batch.id: BatchQueue(batch, now), **self.queues}
        return self.queues[batch.id]

    def ready(self, now: float) -> Iterator[ClaimedRequest]:
        """Yield requests in order, up to the first that is not claimed or not prepared."""
        self.first_unready = None
        for entry, on_share in self._order(now):
            queue, request, _ = entry
            if request is None or request.call is None:
                self.first_unready = entry
                return
            request.offered_on_share = on_share
            work = request.call.work
            work.priority = self.class_of(queue).priority
            work.precedence = self._most_urgent() if on_share else work.priority
            yield request

    def to_prepare(self, now: float, count: int) -> list[ClaimedRequest]:
        """Choose the unprepared requests that are next in the order, or failing that any others."""
        reach = _LOOK_AHEAD_REQUESTS if self.first_unready else 0
        near = (entry.request for entry, _ in islice(self._order(now), reach))
        if found := [one for one in takewhile(bool, near) if one and not one.call]:
            return found[:count]
        queues = self.queues.values()
        rest = (one for q in queues for one in q.waiting if not one.call and one.is_eligible(now))
        return list(islice(rest, count))

    def to_claim(self, now: float, ahead: int) -> Counter[BatchQueue]:
        """Count what to claim from each batch, so that the next `ahead` requests are here."""
        order = (entry for entry, _ in self._order(now))
        counts = Counter(entry.queue for entry in islice(order, ahead) if not entry.request)
        if counts:
            # Looking twice as far makes for fewer and larger claims.
            counts.update(entry.queue for entry in islice(order, ahead) if not entry.request)
        for queue in self.queues.values():
            worth_asking = queue.drained and queue.next_claim_at <= now and not queue.is_blocked
            if worth_asking and queue.count_elsewhere > 0:
                counts[queue] += 1
        return counts

    def charge(self, now: float, request: ClaimedRequest) -> None:
        """Count the request as open. It pays once, however often it is closed for chat."""
        queue, tokens = request.queue, request.expected_tokens
        name = queue.batch.queue_class
        newly_on_share = request.offered_on_share and not request.sent_on_share
        if request.charged_tokens is None or newly_on_share:
            self._raise_deficits(now, tokens)
            # A class that is served beyond its share does not have to make up for that later.
            self._deficits[name] = max(0.0, self._deficits[name] - tokens)
        if request.charged_tokens is None:
            request.charged_tokens = queue.last_charged_tokens = tokens
            self.started_count += 1
            self._tenants[name].charge(queue.batch.tenant, tokens)
            self._batches[name, queue.batch.tenant].charge(queue.batch.id, tokens)
        request.sent_on_share = request.offered_on_share
        queue.mark_open(now, request)

    def settle(self, now: float, request: ClaimedRequest, prompt: int, output: int) -> None:
        """Replace an answered request's charge with its real prompt and output tokens."""
        assert request.call and request.charged_tokens is not None
        batch, extra_tokens = request.queue.batch, prompt + output - request.charged_tokens
        request.queue.saw_output(output / request.call.work.sequences)
        self._tenants[batch.queue_class].correct(batch.tenant, extra_tokens)
        self._batches[batch.queue_class, batch.tenant].correct(batch.id, extra_tokens)
        self._raise_deficits(now, extra_tokens)
        if request.sent_on_share:
            self._deficits[batch.queue_class] -= extra_tokens

    def room(self, name: str) -> float:
        """Count how many more requests the class may have open."""
        ceiling = self.contract.job_class(name).limits.open_requests
        if ceiling is None:
            return float("inf")
        queues = (queue for queue in self.queues.values() if queue.batch.queue_class == name)
        return ceiling - sum(len(queue.open) for queue in queues)

    def _most_urgent(self) -> int:
        return min(one.priority for one in self.contract.classes_for("jobs").values())

    def _raise_deficits(self, now: float, served_tokens: float) -> None:
        """Only a class that could have taken more work falls behind its share."""
        names: set[str] = set()
        for queue in self.queues.values():
            if queue.batch.queue_class not in names and any(True for _ in queue.upcoming(now)):
                names.add(queue.batch.queue_class)
        for name in names:
            if self.room(name) > 0:
                self._deficits[name] += self.contract.job_class(name).min_share * served_tokens

    def _forget_all_but(self, batches: Sequence[OpenBatch]) -> None:
        present = {(batch.queue_class, batch.tenant) for batch in batches}
        for key in self._batches.keys() - present:
            del self._batches[key]
        for fair in self._batches.values():
            fair.forget_all_but(self.queues)
        for name, fair in self._tenants.items():
            fair.forget_all_but({tenant for of, tenant in present if of == name})
        for name in self._deficits.keys() - {name for name, _ in present}:
            del self._deficits[name]

    def _order(self, now: float) -> Iterator[tuple[Entry, bool]]:
        """Yield each entry and whether it goes on its class's share, as if all before were sent."""
        members: defaultdict[str, list[BatchQueue]] = defaultdict(list)
        for queue in self.queues.values():
            members[queue.batch.queue_class].append(queue)
        classes = {name: self.contract.job_class(name) for name in members}
        orders = {name: self._within_class(now, name, members[name]) for name in members}
        room = {name: self.room(name) for name in members}
        deficits = {name: self._deficits[name] for name in members}
        heads = {n: head for n in orders if room[n] > 0 and (head := next(orders[n], None))}

        def is_on_share(name: str) -> bool:
            _, request, tokens = heads[name]
            return bool(request and request.sent_on_share) or deficits[name] >= tokens

        def urgency(name: str) -> tuple[bool, int, int]:
            return not is_on_share(name), classes[name].priority, heads[name].queue.batch.number

        while heads:
            name = min(heads, key=urgency) if len(heads) > 1 else next(iter(heads))
            entry, on_share = heads[name], is_on_share(name)
            yield entry, on_share
            one = entry.request
            if not one or one.charged_tokens is None or (on_share and not one.sent_on_share):
                for other in heads:
                    deficits[other] += classes[other].min_share * entry.tokens
                deficits[name] = max(0.0, deficits[name] - entry.tokens)
            room[name] -= 1
            if room[name] > 0 and (head := next(orders[name], None)):
                heads[name] = head
            else:
                del heads[name]

    def _within_class(self, now: float, name: str, queues: list[BatchQueue]) -> Iterator[Entry]:
        if self.contract.job_class(name).order == "fcfs":
            yield from chain.from_iterable(_entries(now, queue) for queue in _oldest_first(queues))
            return
        awaited = {queue.batch.tenant for queue in queues if queue.batch.flex and queue.waiting}
        tenants: defaultdict[str, tuple[_Orders, _Orders]] = defaultdict(lambda: ([], []))
        for queue in queues:
            entries, batch = _entries(now, queue), queue.batch
            defers = batch.tenant in awaited and not batch.flex
            for entry in entries:
                if defers or entry.request is None or entry.request.charged_tokens is None:
                    tag = self._batches[name, batch.tenant].tag(batch.id)
                    tenants[batch.tenant][not batch.flex].append((tag, chain([entry], entries)))
                    break
                # A request that was closed goes first. It has paid, and its prompt may be cached.
                yield entry
        fair = self._tenants[name]
        yield from _fairly(
            (fair.tag(who), chain(_fairly(flex), _fairly(lines)) if flex else _fairly(lines))
            for who, (flex, lines) in tenants.items()
        )


def _oldest_first(queues: list[BatchQueue]) -> list[BatchQueue]:
    """Flex requests take the place of their tenant's oldest batch, or else come last."""
    oldest = {q.batch.tenant: q.batch.number for q in reversed(queues) if not q.batch.flex}
    return sorted(
        queues, key=lambda q: oldest.get(q.batch.tenant, inf) if q.batch.flex else q.batch.number
    )


def _entries(now: float, queue: BatchQueue) -> Iterator[Entry]:
    for one in queue.upcoming(now):
        yield Entry(queue, one, one.expected_tokens if one else queue.last_charged_tokens)


def _fairly(orders: Iterable[tuple[float, Iterator[Entry]]]) -> Iterator[Entry]:
    """Merge orders by their tags, which rise with the tokens served. The older wins a tie."""
    heap = [(tag, age, order) for age, (tag, order) in enumerate(orders)]
    return heap[0][2] if len(heap) == 1 else _merge(heap)


def _merge(heap: list[tuple[float, int, Iterator[Entry]]]) -> Iterator[Entry]:
    heapq.heapify(heap)
    while heap:
        tag, age, order = heapq.heappop(heap)
        if entry := next(order, None):
            yield entry
            heapq.heappush(heap, (tag + entry.tokens, age, order))
