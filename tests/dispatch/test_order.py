"""Order and fairness, on the backlog alone and in virtual time."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.contract.document import Contract, Limits, QueueClass
from app.ledger.ledger import Claim, OpenBatch
from workers.dispatch.backlog import Backlog
from workers.governor.work import Work

seeded = settings(derandomize=True, max_examples=20, deadline=None)


@dataclass
class Job:
    """One batch's side of the ledger."""

    id: str
    lines: int = 10**6
    tenant: str = "t"
    queue_class: str = "batch"
    prompt: int = 100
    output: int = 50
    fresh: int = 0
    done: int = 0
    returned: dict = field(default_factory=dict)
    """The not-before time by position."""

    def claim(self, now, count):
        back = sorted(position for position, due in self.returned.items() if due <= now)[:count]
        for position in back:
            del self.returned[position]
        new = range(self.fresh, min(self.lines, self.fresh + count - len(back)))
        self.fresh += len(new)
        return [Claim(self.id, at, 0, "", "", {}, 4 * self.prompt, 0) for at in (*back, *new)]


class World:
    def __init__(self, *jobs, contract=None):
        self.jobs = {job.id: job for job in jobs}
        self.backlog = Backlog(contract or Contract())
        self.now = 0.0
        self.open = []
        self.tokens = Counter()

    def supply(self):
        """This stands in for `LedgerSync` and `Preparer`."""
        batches = [
            OpenBatch(job.id, n, job.tenant, job.queue_class, "", {0: "m"}, job.lines - job.done)
            for n, job in enumerate(self.jobs.values())
            if job.done < job.lines
        ]
        self.backlog.update(self.now, batches)
        while wanted := self.backlog.to_claim(self.now, 3):
            for queue, count in wanted.items():
                queue.add(self.now, self.job(queue).claim(self.now, count))
        while requests := self.backlog.to_prepare(self.now, 4):
            for request in requests:
                request.call = SimpleNamespace(work=Work(self.job(request.queue).prompt))

    def job(self, queue):
        return self.jobs[queue.batch.id]

    def start(self, skip=0):
        # A prepared request's cost can change the order, and so what is wanted.
        self.supply()
        self.supply()
        request = next(islice(self.backlog.ready(self.now), skip, None), None)
        if request:
            self.backlog.charge(self.now, request)
            self.open.append(request)
        return request

    def finish(self, request):
        job = self.job(request.queue)
        self.open.remove(request)
        self.backlog.settle(self.now, request, job.prompt, job.output)
        request.queue.remove(request)
        job.done += 1
        self.tokens[job.id] += job.prompt + job.output

    def pause(self, request, delay=0.0):
        self.open.remove(request)
        request.queue.delay(request, self.now + delay)

    def retry(self, request, delay):
        self.open.remove(request)
        request.queue.remove(request)
        self.job(request.queue).returned[request.claim.position] = self.now + delay
        request.queue.retries_due_at.append(self.now + delay)

    def crash(self):
        for queue in self.backlog.queues.values():
            for request in (*queue.open, *queue.waiting):
                self.job(queue).returned[request.claim.position] = 0.0
        self.backlog, self.open = Backlog(self.backlog.contract), []

    def serve(self, count, at_once=4):
        """The batch of each request that was started."""
        served = []
        while len(served) < count:
            if len(self.open) < at_once and (request := self.start()):
                served.append(request.claim.batch_id)
            elif self.open:
                self.finish(self.open[0])
            else:
                break
        return served

    def share(self, *ids):
        return sum(self.tokens[key] for key in ids) / self.tokens.total()


def only(**fields):
    return Contract(classes={"batch": QueueClass(priority=10, **fields)})


moves = st.sampled_from(
    ["start"] * 5 + ["skip", "finish", "finish", "pause", "defer", "retry", "crash", "wait"]
)


@settings(seeded, max_examples=120)
@given(st.lists(st.tuples(moves, st.integers(0, 3)), min_size=25, max_size=70))
def test_the_earliest_eligible_request_is_always_next_whatever_happened_to_it(script):
    world = World(Job("a", 14), Job("b", 5, tenant="u"), Job("c", 4, queue_class="background"))
    # The oracle: when each request that is neither open nor done becomes eligible.
    idle = {(job.id, at): 0.0 for job in world.jobs.values() for at in range(job.lines)}

    def key(request):
        return request.claim.batch_id, request.claim.position

    def start(skip):
        eligible = sorted(one for one, due in idle.items() if due <= world.now)
        request = world.start(skip)
        if request is None:
            assert skip or not eligible, "a request that could start was blocked"
            return
        ahead = [other for other in eligible if other[0] == key(request)[0]].index(key(request))
        assert ahead <= skip
        del idle[key(request)]

    for move, number in script:
        request = world.open[number % len(world.open)] if world.open else None
        if move in ("start", "skip"):
            start(number if move == "skip" else 0)
        elif move == "wait":
            world.now += 1 + number
        elif move == "crash":
            # A new dispatcher knows nothing of delays that were running, so let them pass.
            world.now += 10
            idle |= dict.fromkeys(map(key, world.open), 0.0)
            world.crash()
        elif request and move == "finish":
            world.finish(request)
        elif request:
            delay = 0 if move == "pause" else number
            (world.retry if move == "retry" else world.pause)(request, delay)
            idle[key(request)] = world.now + delay
    world.now += 10
    while idle:
        start(0)


def test_a_newcomer_is_served_at_once_behind_a_million_lines():
    world = World(Job("large"))
    world.serve(200)
    world.jobs["small"] = Job("small", 10)
    served = world.serve(30)
    assert "small" in served[:2]
    assert served.count("small") == 10


def test_having_been_absent_earns_nothing():
    world = World(Job("early"), Job("stuck", 1, tenant="u"))
    world.serve(2)
    world.retry(next(sent for sent in world.open if sent.claim.batch_id == "stuck"), 10**6)
    world.serve(300)
    world.jobs["late"] = Job("late", tenant="v")
    assert 40 <= world.serve(100).count("early") <= 60


@pytest.mark.parametrize("at_once", [1, 32])
def test_tenants_get_equal_tokens_whatever_their_sizes_and_number_of_batches(at_once):
    world = World(
        Job("long", tenant="a", prompt=3000, output=5),
        Job("short", tenant="b", prompt=20, output=10),
        Job("wordy", tenant="b", prompt=20, output=900),
    )
    world.serve(2500, at_once)
    assert world.share("long") == pytest.approx(0.5, abs=0.024)
    assert world.share("short") == pytest.approx(0.25, abs=0.025)


def test_urgency_goes_first_and_each_class_keeps_its_minimum_share():
    world = World(
        Job("background", queue_class="background", prompt=400),
        Job("batch"),
        Job("review", queue_class="review"),
    )
    assert world.serve(5) == ["review"] * 5
    world.serve(900)
    assert world.share("background") == pytest.approx(0.05, abs=0.01)
    assert world.share("batch") == pytest.approx(0.10, abs=0.01)


def test_work_that_runs_on_its_share_is_not_taken_over():
    world = World(Job("batch"), Job("background", queue_class="background"))
    while (request := world.start()).claim.batch_id == "batch":
        assert request.call.work.precedence >= 8
        world.finish(request)
    assert request.call.work.precedence == 8
    world.pause(request)
    assert world.start() is request


def test_work_that_was_taken_over_waits_for_the_more_urgent():
    world = World(Job("background", queue_class="background"))
    request = world.start()
    world.jobs["batch"] = Job("batch")
    world.pause(request)
    assert world.serve(5) == ["batch"] * 5


def test_fcfs_keeps_arrival_order():
    world = World(Job("a", 20), Job("b", 2, tenant="u"), Job("c", 3), contract=only(order="fcfs"))
    assert "".join(world.serve(99)) == "a" * 20 + "bb" + "ccc"


def test_a_class_at_its_ceiling_leaves_the_rest_to_others():
    classes = {
        "batch": QueueClass(priority=10, limits=Limits(open_requests=2)),
        "background": QueueClass(priority=20),
    }
    world = World(Job("a"), Job("b", queue_class="background"), contract=Contract(classes=classes))
    assert "".join(world.serve(6, at_once=6)) == "aabbbb"


jobs = st.tuples(
    st.sampled_from("tuv"),
    st.sampled_from(["review", "batch", "background"]),
    st.integers(50, 150),
    st.integers(100, 300),
)


@settings(seeded, max_examples=15)
@given(st.lists(jobs, min_size=2, max_size=4), st.integers(1, 16))
def test_nothing_starves(described, at_once):
    world = World(*(Job(str(n), 10**6, *fields) for n, fields in enumerate(described)))
    for _ in range(2):
        assert set(world.serve(200, at_once)) == set(world.jobs)


def add_flex(world, tenant, count):
    name = f"flex {tenant}"
    world.jobs[name] = Job(name, lines=0, tenant=tenant)
    batch = OpenBatch(name, 0, tenant, "batch", "", {0: "m"}, 0, flex=True)
    queue = world.backlog.flex_queue(world.now, batch)
    for at in range(count):
        queue.add_one(world.now, Claim(name, at, 0, "", "", {}, 400, 0))


def next_batches(world, count):
    return [world.start().claim.batch_id for _ in range(count)]


def test_flex_has_most_of_its_own_tenants_share_but_not_all_and_none_of_anothers():
    world = World(Job("ours", tenant="a"), Job("theirs", tenant="b"))
    paused = world.start()
    paused.queue.mark_waiting(paused)
    world.start(skip=1)
    add_flex(world, "a", 200)

    served = next_batches(world, 200)
    assert "flex a" in served[:2]
    assert Counter(served) == pytest.approx({"flex a": 80, "ours": 20, "theirs": 100}, abs=4)


def test_in_order_of_arrival_flex_takes_the_place_of_its_tenants_oldest_batch():
    contract = Contract(classes={"batch": QueueClass(priority=10, order="fcfs")})
    world = World(Job("first", 1, "a"), Job("second", 1, "b"), contract=contract)
    for tenant in ("b", "c"):
        add_flex(world, tenant, 1)

    assert next_batches(world, 4) == ["first", "flex b", "second", "flex c"]
