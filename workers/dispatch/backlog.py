"""The order in which requests are served. No I/O, and the time is passed in.

Classes go by urgency, but for one that has fallen a whole request behind its minimum share.
Within a class, tenants and then their batches share by tokens, or the oldest batch goes first.
Within a batch it is always file order.

The order is worked out lazily and covers requests that are still in the ledger. So the same walk
says what to send now and what to claim next, and nothing goes early just for being at hand.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, takewhile
from typing import NamedTuple

from app.contract.document import Contract, QueueClass
from app.ledger import suspects
from app.ledger.ledger import Claim, OpenBatch
from workers.dispatch.shares import Shares
from workers.dispatch.tickets import BatchQueue, Ticket

# Requests that another backend holds, or that wait out a delay, can come back at any time.
_DRAINED_SECONDS = 0.5
# Preparation follows the order this far. Beyond, a walk for each few requests would be too dear.
_NEAR_PLACES = 32


class Place(NamedTuple):
    queue: BatchQueue
    ticket: Ticket | None
    """None if it is yet to be claimed."""
    cost: float


class Backlog:
    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        self.queues: dict[str, BatchQueue] = {}
        self.exact = True
        """Whether a request has to be tokenized before it is sent."""
        self.starts = 0
        self.missing: Place | None = None
        """What ended the last walk of `ready`, for not being claimed or not being prepared."""
        self._tenants: defaultdict[str, Shares] = defaultdict(Shares)
        self._batches: defaultdict[tuple[str, str], Shares] = defaultdict(Shares)
        self._arrears: defaultdict[str, float] = defaultdict(float)
        """By class, the tokens by which it is behind its minimum share."""

    def class_of(self, queue: BatchQueue) -> QueueClass:
        return self.contract.job_class(queue.batch.queue_class)

    def update(self, now: float, batches: Sequence[OpenBatch]) -> list[Ticket]:
        """Take the ledger's list. Returns the tickets that are no longer to be run."""
        before = self.queues
        self.queues = {one.id: before.get(one.id) or BatchQueue(one, now) for one in batches}
        for batch in batches:
            self.queues[batch.id].batch = batch
        if before.keys() != self.queues.keys():
            self._forget_the_absent(batches)
        return [
            ticket
            for batch_id, queue in before.items()
            for ticket in (*queue.open, *queue.waiting)
            if batch_id not in self.queues or ticket.claim.lane not in queue.batch.lanes
        ]

    def add(self, now: float, queue: BatchQueue, claims: Sequence[Claim]) -> list[Ticket]:
        """Take the answer to a claim that was made at `now`."""
        queue.drained = not claims or len(claims) == queue.elsewhere
        queue.claim_at = now + _DRAINED_SECONDS
        # Claims are the earliest eligible, so they cover as many retries as were due.
        due = sum(moment <= now for moment in queue.retries_due)
        queue.retries_due = sorted(queue.retries_due)[min(due, len(claims) or due) :]
        if not queue.waiting:
            queue.moved_at = now
        tickets = [Ticket(claim, queue, now) for claim in claims]
        for ticket in tickets:
            queue.put(ticket)
        return tickets

    def ready(self, now: float) -> Iterator[Ticket]:
        """What may be sent, in order, as far as it has been claimed and prepared."""
        self.missing = None
        for place, owed in self._order(now):
            queue, ticket, _ = place
            if ticket is None or ticket.call is None or not self._is_prepared(ticket):
                self.missing = place
                return
            ticket.owed = owed
            work = ticket.call.work
            work.priority = self.class_of(queue).priority
            work.precedence = self._most_urgent() if owed else work.priority
            yield ticket

    def unprepared(self, now: float, count: int) -> list[Ticket]:
        """The next to prepare: first those that hold up the order, then any that are claimed."""
        reach = _NEAR_PLACES if self.exact or self.missing else 0
        near = (place.ticket for place, _ in islice(self._order(now), reach))
        if found := [one for one in takewhile(bool, near) if one and not self._is_prepared(one)]:
            return found[:count]
        queues = self.queues.values()
        rest = (one for q in queues for one in q.waiting if not one.call and one.is_eligible(now))
        return list(islice(rest, count))

    def wanted(self, now: float, appetite: int) -> Counter[BatchQueue]:
        """How many to claim from each batch, so that the next `appetite` in order are at hand."""
        order = (place for place, _ in self._order(now))
        wanted = Counter(place.queue for place in islice(order, appetite) if not place.ticket)
        if wanted:
            # Twice as far, so that claims come in chunks.
            wanted.update(place.queue for place in islice(order, appetite) if not place.ticket)
        for queue in self.queues.values():
            worth_asking = queue.drained and queue.claim_at <= now and not queue.is_blocked
            if worth_asking and queue.elsewhere > 0:
                wanted[queue] += 1
        return wanted

    def send(self, now: float, ticket: Ticket) -> None:
        """It has been opened. It pays once, however often it is sliced, paused and resumed."""
        queue, cost = ticket.queue, ticket.cost
        name = queue.batch.queue_class
        if ticket.paid is None or (ticket.owed and not ticket.protected):
            self._count_towards_shares(now, name, cost)
        if ticket.paid is None:
            ticket.paid = queue.last_cost = cost
            self.starts += 1
            self._tenants[name].charge(queue.batch.tenant, cost)
            self._batches[name, queue.batch.tenant].charge(queue.batch.id, cost)
        ticket.protected = ticket.owed
        queue.waiting.remove(ticket)
        queue.open.add(ticket)
        queue.moved_at = now

    def settle(self, now: float, ticket: Ticket, prompt_tokens: int, output_tokens: int) -> None:
        """It has been answered: replace what it was charged with what it took."""
        assert ticket.call and ticket.paid is not None
        batch, extra = ticket.queue.batch, prompt_tokens + output_tokens - ticket.paid
        ticket.queue.saw_output(output_tokens / ticket.call.work.sequences)
        self._tenants[batch.queue_class].correct(batch.tenant, extra)
        self._batches[batch.queue_class, batch.tenant].correct(batch.id, extra)
        for name in self._contending(now):
            self._arrears[name] += self.contract.job_class(name).min_share * extra
        if ticket.protected:
            self._arrears[batch.queue_class] -= extra

    def room(self, name: str) -> float:
        """How many more requests the class may have open."""
        ceiling = self.contract.job_class(name).limits.open_requests
        if ceiling is None:
            return float("inf")
        queues = (queue for queue in self.queues.values() if queue.batch.queue_class == name)
        return ceiling - sum(len(queue.open) for queue in queues)

    def suspect_places(self) -> int:
        """How many more suspects may be claimed."""
        claims = (t.claim for queue in self.queues.values() for t in (*queue.waiting, *queue.open))
        taken = sum(suspects.places(one.crashes) for one in claims if one.crashes is not None)
        return max(0, suspects.AT_ONCE - taken)

    def _most_urgent(self) -> int:
        return min(one.priority for one in self.contract.classes_for("jobs").values())

    def _is_prepared(self, ticket: Ticket) -> bool:
        return bool(ticket.call) and not ticket.preparing and not (ticket.rough and self.exact)

    def _count_towards_shares(self, now: float, served: str, tokens: float) -> None:
        for name in self._contending(now):
            self._arrears[name] += self.contract.job_class(name).min_share * tokens
        # Service beyond its share is not held against a class later.
        self._arrears[served] = max(0.0, self._arrears[served] - tokens)

    def _contending(self, now: float) -> set[str]:
        """The classes that would take more if they got it. Only they fall behind."""
        names: set[str] = set()
        for queue in self.queues.values():
            if queue.batch.queue_class not in names and any(True for _ in queue.upcoming(now)):
                names.add(queue.batch.queue_class)
        return {name for name in names if self.room(name) > 0}

    def _forget_the_absent(self, batches: Sequence[OpenBatch]) -> None:
        groups = {(batch.queue_class, batch.tenant) for batch in batches}
        for group in self._batches.keys() - groups:
            del self._batches[group]
        for shares in self._batches.values():
            shares.forget_all_but(self.queues)
        for name, shares in self._tenants.items():
            shares.forget_all_but({tenant for of, tenant in groups if of == name})
        for name in self._arrears.keys() - {name for name, _ in groups}:
            del self._arrears[name]

    def _order(self, now: float) -> Iterator[tuple[Place, bool]]:
        """Each place, and whether its class is owed it, supposing that all before it are sent."""
        members: defaultdict[str, list[BatchQueue]] = defaultdict(list)
        for queue in self.queues.values():
            members[queue.batch.queue_class].append(queue)
        classes = {name: self.contract.job_class(name) for name in members}
        lines = {name: self._within_class(now, name, members[name]) for name in members}
        room = {name: self.room(name) for name in members}
        arrears = {name: self._arrears[name] for name in members}
        heads = {
            name: head for name in lines if room[name] > 0 and (head := next(lines[name], None))
        }

        def is_owed(name: str) -> bool:
            head = heads[name]
            return bool(head.ticket and head.ticket.protected) or arrears[name] >= head.cost

        def urgency(name: str) -> tuple[bool, int, int]:
            return not is_owed(name), classes[name].priority, heads[name].queue.batch.number

        while heads:
            name = min(heads, key=urgency) if len(heads) > 1 else next(iter(heads))
            place, owed = heads[name], is_owed(name)
            yield place, owed
            ticket = place.ticket
            if not ticket or ticket.paid is None or (owed and not ticket.protected):
                for other in heads:
                    arrears[other] += classes[other].min_share * place.cost
                arrears[name] = max(0.0, arrears[name] - place.cost)
            room[name] -= 1
            if room[name] > 0 and (head := next(lines[name], None)):
                heads[name] = head
            else:
                del heads[name]

    def _within_class(self, now: float, name: str, queues: list[BatchQueue]) -> Iterator[Place]:
        if self.contract.job_class(name).order == "fcfs":
            yield from chain.from_iterable(_places(now, queue) for queue in queues)
            return
        tenants: defaultdict[str, list[tuple[float, Iterator[Place]]]] = defaultdict(list)
        for queue in queues:
            places, batch = _places(now, queue), queue.batch
            for place in places:
                if place.ticket is None or place.ticket.paid is None:
                    tag = self._batches[name, batch.tenant].tag(batch.id)
                    tenants[batch.tenant].append((tag, chain([place], places)))
                    break
                # Sliced or paused: it has had its turn, and its blocks are still in the cache.
                yield place
        shares = self._tenants[name]
        yield from _fairly(
            (shares.tag(tenant), _fairly(lines)) for tenant, lines in tenants.items()
        )


def _places(now: float, queue: BatchQueue) -> Iterator[Place]:
    for ticket in queue.upcoming(now):
        yield Place(queue, ticket, ticket.cost if ticket else queue.last_cost)


def _fairly(lines: Iterable[tuple[float, Iterator[Place]]]) -> Iterator[Place]:
    """Merge lines by their tags, each rising by what it is served. Ties go to the older."""
    heap = [(tag, age, line) for age, (tag, line) in enumerate(lines)]
    return heap[0][2] if len(heap) == 1 else _merge(heap)


def _merge(heap: list[tuple[float, int, Iterator[Place]]]) -> Iterator[Place]:
    heapq.heapify(heap)
    while heap:
        tag, age, line = heapq.heappop(heap)
        if place := next(line, None):
            yield place
            heapq.heappush(heap, (tag + place.cost, age, line))
