"""Decide the order in which requests are served. This does no I/O, and the time is passed in.

Classes go by priority, except that one a whole request behind its minimum share goes first.
Within a class, tenants get equal tokens, or the oldest batch goes first. A tenant's batches share
by how little time each has left, beside its flex requests. Within a batch, requests go in file
order. A batch that the forecast finds urgent goes ahead of all but the minimum shares, on credit.

The order is worked out lazily, and includes requests that are still in the ledger. So one walk
says both what to send and what to claim, and no request goes early just because it is claimed.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice, takewhile
from math import inf
from typing import NamedTuple

from app.contract.document import Contract, QueueClass
from app.forecast.shares import cost_per_token, kept_share
from app.ledger.ledger import OpenBatch
from workers.dispatch.debts import Debts
from workers.dispatch.fairness import FairQueue
from workers.dispatch.queues import BatchQueue, ClaimedRequest
from workers.engines.vllm.shaping import priority_for

# Preparation follows the exact order for this many requests, as a longer walk costs too much CPU.
_LOOK_AHEAD_REQUESTS = 32
# An empty flex queue stays for this long, with what it has learned of its answers' lengths.
_FLEX_LINGER_SECONDS = 5.0
# Somebody waits for a flex request, so those get four of their tenant's tokens in five.
_KIND_COSTS = {True: 0.25, False: 1.0}


class Upcoming(NamedTuple):
    queue: BatchQueue
    request: ClaimedRequest | None  # None stands for a request that is not yet claimed.
    tokens: float


class _Stream(NamedTuple):
    queue_class: str
    urgent: bool


_Order = tuple[float, float, Iterator[Upcoming]]
"""A member's tag, its cost per token and its entries."""


class Backlog:
    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        self.queues: dict[str, BatchQueue] = {}
        self.started_count = 0
        self.first_unready: Upcoming | None = None  # The last walk of `ready` stopped here.
        self._tenants: defaultdict[str, FairQueue] = defaultdict(FairQueue)
        # A tenant's tokens go to flex or to batches, and then to a queue of that kind.
        self._kinds: defaultdict[tuple[str, str], FairQueue] = defaultdict(FairQueue)
        self._batches: defaultdict[tuple[str, str, bool], FairQueue] = defaultdict(FairQueue)
        self.debts = Debts()
        self._first_class = ""  # This is the most urgent that has work.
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
        rivals = {q.batch.account for q in before.values()} if self.debts.tokens else set()
        self.debts.cancel_out([account for account in rivals if account[0] == self._first_class])
        flex = (queue for queue in before.values() if queue.batch.flex)
        lingers_from = now - _FLEX_LINGER_SECONDS
        batches = [
            *(q.batch for q in flex if q.requests or q.progressed_at > lingers_from),
            *batches,
        ]
        self.queues = {new.id: before.get(new.id) or BatchQueue(new, now) for new in batches}
        for batch in batches:
            self.queues[batch.id].batch = batch
        if before.keys() != self.queues.keys():
            self._forget_all_but(batches)
        names = {batch.queue_class for batch in batches}
        self._first_class = min(
            names, key=lambda n: self.contract.job_class(n).priority, default=""
        )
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
            goes_first = on_share or queue.batch.urgent
            work.precedence = self._most_urgent() if goes_first else work.priority
            yield request

    def to_prepare(self, now: float, count: int) -> list[ClaimedRequest]:
        """Choose the unprepared requests that are next in the order, or failing that any others."""
        reach = _LOOK_AHEAD_REQUESTS if self.first_unready else 0
        near = (entry.request for entry, _ in islice(self._order(now), reach))
        if found := [claimed for claimed in takewhile(bool, near) if claimed and not claimed.call]:
            return found[:count]
        waiting = chain.from_iterable(queue.waiting for queue in self.queues.values())
        rest = (request for request in waiting if not request.call and request.is_eligible(now))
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
        batch, name = queue.batch, queue.batch.queue_class
        newly_on_share = request.offered_on_share and not request.sent_on_share
        if request.charged_tokens is None or newly_on_share:
            self._raise_deficits(now, tokens, batch.urgent)
            is_debtor = request.offered_on_share and batch.account in self.debts.tokens
            if is_debtor and name != self._first_class:
                # The turns that a debtor gives up are its class's too, or no other class is repaid.
                self._deficits[name] -= tokens * self.debts.cost_per_token(batch.account)
            elif not batch.urgent:
                # A class that is served beyond its share does not have to make up for that later.
                self._deficits[name] -= min(tokens, max(0.0, self._deficits[name]))
        if request.charged_tokens is None:
            request.charged_tokens = queue.last_charged_tokens = tokens
            self.started_count += 1
            if batch.urgent:
                self.debts.borrow(batch.account, tokens)
            else:
                turns = [fair.charge(who, tokens * cost) for fair, who, cost in self._levels(batch)]
                self.debts.repay(name, turns[0])
        request.sent_on_share = request.offered_on_share
        queue.mark_open(now, request)

    def settle(self, now: float, request: ClaimedRequest, prompt: int, output: int) -> None:
        """Replace an answered request's charge with its real prompt and output tokens."""
        assert request.call and request.charged_tokens is not None
        batch, extra_tokens = request.queue.batch, prompt + output - request.charged_tokens
        request.queue.saw_output(output / request.call.work.sequences)
        if batch.urgent:
            self.debts.borrow(batch.account, extra_tokens)
        else:
            for fair, member, cost in self._levels(batch):
                fair.correct(member, extra_tokens * cost)
        self._raise_deficits(now, extra_tokens, batch.urgent)
        if request.sent_on_share:
            self._deficits[batch.queue_class] -= extra_tokens

    def room(self, name: str) -> float:
        """Count how many more requests the class may have open."""
        ceiling = self.contract.job_class(name).limits.open_requests
        if ceiling is None:
            return inf
        queues = (queue for queue in self.queues.values() if queue.batch.queue_class == name)
        return ceiling - sum(len(queue.open) for queue in queues)

    def _most_urgent(self) -> int:
        return min(own.priority for own in self.contract.classes_for("jobs").values())

    def _levels(self, batch: OpenBatch) -> list[tuple[FairQueue, Hashable, float]]:
        """Where a batch's tokens are charged, to whom and at what cost, from the top down."""
        tenant_cost = self.debts.cost_per_token(batch.account)
        return [
            (self._tenants[batch.queue_class], batch.tenant, tenant_cost),
            (self._kinds[batch.account], batch.flex, _KIND_COSTS[batch.flex]),
            (self._batches[*batch.account, batch.flex], batch.id, _cost(batch)),
        ]

    def _share(self, name: str, beside_urgent: bool) -> float:
        own = self.contract.job_class(name)
        return kept_share(own) if beside_urgent else own.min_share

    def _raise_deficits(self, now: float, served_tokens: float, urgent: bool) -> None:
        """Only a class that could have taken more work falls behind its share."""
        names: set[str] = set()
        for queue in self.queues.values():
            name = queue.batch.queue_class
            if (
                name not in names
                and not queue.batch.urgent
                and any(True for _ in queue.upcoming(now))
            ):
                names.add(name)
        for name in names:
            if self.room(name) > 0:
                self._deficits[name] += self._share(name, urgent) * served_tokens
        # The share that a class leaves unused pays off its debts.
        for name in {name for name, _ in self.debts.tokens} - names:
            self.debts.repay(name, self._share(name, False) * max(0.0, served_tokens))

    def _forget_all_but(self, batches: Sequence[OpenBatch]) -> None:
        present = {batch.account for batch in batches}
        for account in self._kinds.keys() - present:
            del self._kinds[account]
        for key in [key for key in self._batches if key[:2] not in present]:
            del self._batches[key]
        for fair in self._batches.values():
            fair.forget_all_but(self.queues)
        for name, fair in self._tenants.items():
            fair.forget_all_but({tenant for of, tenant in present if of == name})
        for name in self._deficits.keys() - {name for name, _ in present}:
            del self._deficits[name]

    def _order(self, now: float) -> Iterator[tuple[Upcoming, bool]]:
        """Yield each entry and whether it goes on its class's share, as if all before were sent."""
        members: defaultdict[tuple[str, bool], list[BatchQueue]] = defaultdict(list)
        for queue in self.queues.values():
            members[queue.batch.queue_class, queue.batch.urgent].append(queue)
        orders = {
            _Stream(name, urgent): _by_deadline(now, queues)
            if urgent
            else self._within_class(now, name, queues)
            for (name, urgent), queues in members.items()
        }
        room = {name: self.room(name) for name, _ in orders}
        deficits = {name: self._deficits[name] for name in room}
        heads = {
            stream: head
            for stream, order in orders.items()
            if room[stream.queue_class] > 0 and (head := next(order, None))
        }

        def is_on_share(stream: _Stream) -> bool:
            _, request, tokens = heads[stream]
            was_on_share = bool(request and request.sent_on_share)
            return not stream.urgent and (was_on_share or deficits[stream.queue_class] >= tokens)

        def rank(stream: _Stream) -> tuple[bool, bool, float, int]:
            queue = heads[stream].queue
            place = queue.batch.seconds_left if stream.urgent else self.class_of(queue).priority
            return not is_on_share(stream), not stream.urgent, place, queue.batch.number

        while heads:
            name, urgent = stream = min(heads, key=rank) if len(heads) > 1 else next(iter(heads))
            entry, on_share = heads[stream], is_on_share(stream)
            yield entry, on_share
            sent = entry.request
            if not sent or sent.charged_tokens is None or (on_share and not sent.sent_on_share):
                for other in (other.queue_class for other in heads if not other.urgent):
                    deficits[other] += self._share(other, urgent) * entry.tokens
                if not urgent:
                    deficits[name] -= min(entry.tokens, max(0.0, deficits[name]))
            room[name] -= 1
            if room[name] <= 0:
                heads = {other: head for other, head in heads.items() if other.queue_class != name}
            elif head := next(orders[stream], None):
                heads[stream] = head
            else:
                del heads[stream]

    def _within_class(self, now: float, name: str, queues: list[BatchQueue]) -> Iterator[Upcoming]:
        if self.contract.job_class(name).order == "fcfs":
            for turn in _oldest_first(queues):
                yield from self._among(now, name, turn)
        else:
            yield from self._among(now, name, queues)

    def _among(self, now: float, name: str, queues: list[BatchQueue]) -> Iterator[Upcoming]:
        awaited = {queue.batch.tenant for queue in queues if queue.batch.flex and queue.waiting}
        tenants: defaultdict[str, defaultdict[bool, list[_Order]]]
        tenants = defaultdict(lambda: defaultdict(list))
        for queue in queues:
            entries, batch = _entries(now, queue), queue.batch
            defers = batch.tenant in awaited and not batch.flex
            for entry in entries:
                if defers or entry.request is None or entry.request.charged_tokens is None:
                    tag = self._batches[name, batch.tenant, batch.flex].tag(batch.id)
                    order = tag, _cost(batch), chain([entry], entries)
                    tenants[batch.tenant][batch.flex].append(order)
                    break
                # A request that was closed goes first. It has paid, and its prompt may be cached.
                yield entry

        def of_tenant(tenant: str) -> _Order:
            fair, kinds = self._kinds[name, tenant], tenants[tenant].items()
            merged = _fairly(
                (fair.tag(flex), _KIND_COSTS[flex], _fairly(its)) for flex, its in kinds
            )
            return (
                self._tenants[name].tag(tenant),
                self.debts.cost_per_token((name, tenant)),
                merged,
            )

        yield from _fairly(map(of_tenant, tenants))


def _cost(batch: OpenBatch) -> float:
    return cost_per_token(batch.seconds_left, batch.seconds_to_deadline)


def _by_deadline(now: float, queues: list[BatchQueue]) -> Iterator[Upcoming]:
    for queue in sorted(queues, key=lambda queue: queue.batch.seconds_left):
        yield from _entries(now, queue)


def _oldest_first(queues: list[BatchQueue]) -> list[list[BatchQueue]]:
    """Flex requests share the turn of their tenant's oldest batch, or else come last."""
    oldest = {q.batch.tenant: q.batch.number for q in reversed(queues) if not q.batch.flex}
    turns = defaultdict(list)
    for queue in queues:
        batch = queue.batch
        turns[oldest.get(batch.tenant, inf) if batch.flex else batch.number].append(queue)
    return [turns[number] for number in sorted(turns)]


def _entries(now: float, queue: BatchQueue) -> Iterator[Upcoming]:
    for request in queue.upcoming(now):
        tokens = request.expected_tokens if request else queue.last_charged_tokens
        yield Upcoming(queue, request, tokens)


def _fairly(orders: Iterable[_Order]) -> Iterator[Upcoming]:
    """Merge orders by their tags, which rise with the tokens served. The older wins a tie."""
    heap = [(tag, age, cost, order) for age, (tag, cost, order) in enumerate(orders)]
    return heap[0][3] if len(heap) == 1 else _merge(heap)


def _merge(heap: list[tuple[float, int, float, Iterator[Upcoming]]]) -> Iterator[Upcoming]:
    heapq.heapify(heap)
    while heap:
        tag, age, cost, order = heapq.heappop(heap)
        if entry := next(order, None):
            yield entry
            heapq.heappush(heap, (tag + entry.tokens * cost, age, cost, order))
