"""The router alone, in virtual time."""

import json
from random import Random

import pytest

from app.flex.messages import Events, Finished, Offer, Returned, Run, Withdraw
from app.flex.requests import FlexRequest, QueueKey
from app.flex.router import Peer, Router

KEY = QueueKey("t", "batch", "/v1/chat/completions", "m")


class Dispatcher:
    def __init__(self, world, name, **offer):
        self.world, self.name, self.held = world, name, {}
        self.peer = Peer(self._hear)
        world.router.peers.append(self.peer)
        self.offer(**offer)

    def _hear(self, message):
        if isinstance(message, Withdraw):
            del self.held[message.ticket]
        else:
            self.held[message.ticket] = message

    @property
    def first(self) -> Run:
        return next(iter(self.held.values()))

    def say(self, message):
        if isinstance(message, Finished | Returned):
            self.held.pop(message.ticket, None)
        self.world.router.receive(self.world.now, self.peer, message)

    def offer(self, models=("m",), limit=None, has_chat=False, running=()):
        self.say(Offer(self.name, list(models), limit, has_chat, list(running)))

    def answer(self, run, offset=0):
        self.say(Finished(run.ticket, 200, 3, 2, 0.5, offset, run.payload))


class World:
    def __init__(self):
        self.now = 0.0
        self.router = Router(lambda key: "giving way to chat", self.now)

    def ask(self, body=b"body", key=KEY, stream=False, limit_s=540):
        request = FlexRequest(key, body, stream, False, "admitted", limit_s, 30)
        self.router.add(self.now, request)
        return request

    def wait(self, seconds):
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            self.router.tick(self.now)


@pytest.fixture
def world():
    return World()


def error_of(request):
    return request.ending.status, json.loads(request.ending.body)["error"]["code"]


def test_a_dispatcher_is_given_a_window_and_the_rest_follows_in_order(world):
    requests, one = [world.ask(b"%d" % n) for n in range(200)], Dispatcher(world, "a")
    assert [run.payload for run in one.held.values()] == [r.body for r in requests[:128]]
    one.offer(running=list(one.held)[:10])
    assert len(one.held) == 138
    while one.held:
        one.answer(one.first)
    assert [request.ending.body for request in requests] == [r.body for r in requests]


def test_models_reroutes_and_ramps_decide_who_may_have_a_request(world):
    other, ramping = Dispatcher(world, "a", models=["x"]), Dispatcher(world, "b", limit=2)
    world.ask(key=KEY._replace(backend="c"))
    for _ in range(3):
        world.ask()
    assert (len(other.held), len(ramping.held), len(Dispatcher(world, "c").held)) == (0, 2, 2)


def test_a_request_avoids_chat_and_leaves_a_backend_where_it_does_not_start(world):
    busy, idle = Dispatcher(world, "a", has_chat=True), Dispatcher(world, "b")
    request = world.ask()
    stale = idle.first
    world.wait(1)
    assert (len(busy.held), len(idle.held)) == (1, 0)
    idle.answer(stale)
    assert request.ending is None
    busy.offer(running=busy.held)
    world.wait(100)
    assert len(busy.held) == 1


def test_only_time_without_the_engine_counts_towards_the_limit(world):
    one, request = Dispatcher(world, "a"), world.ask(limit_s=10)
    world.wait(6)
    one.offer(running=one.held)
    world.wait(100)
    one.offer()
    world.wait(4)
    assert request.ending is None
    world.wait(0.25)
    assert error_of(request) == (429, "resource_unavailable")
    assert b"giving way to chat" in request.ending.body
    assert (request.ending.retry_after_seconds, one.held) == (30, {})


@pytest.mark.parametrize("how", ["lost", "returned", "started again"])
def test_a_stream_that_has_begun_is_never_run_again(world, how):
    one, request = Dispatcher(world, "a"), world.ask(stream=True)
    other, ticket = Dispatcher(world, "b"), one.first.ticket
    one.say(Events(ticket, 0, b"Hel"))
    if how == "lost":
        world.router.lose(world.now, one.peer)
    else:
        one.say(Returned(ticket, 1, 1.0, False) if how == "returned" else Events(ticket, 0, b"Hel"))
    assert (request.events, other.held) == ([b"Hel"], {})
    assert error_of(request) == (503, "stream_interrupted")


def test_a_request_that_was_open_at_a_crash_goes_to_no_other_backend(world):
    one, request = Dispatcher(world, "a"), world.ask()
    other = Dispatcher(world, "b")
    one.say(Returned(one.first.ticket, 0, 0.0, True))
    assert (error_of(request), other.held) == ((502, "backend_failed"), {})


def test_a_retry_waits_out_its_delay_and_keeps_its_number(world):
    one = Dispatcher(world, "a")
    world.ask()
    first = one.first
    one.say(Returned(first.ticket, 1, 2.0, False))
    world.wait(1.75)
    assert not one.held
    world.wait(0.25)
    assert (one.first.number, one.first.attempts) == (first.number, 1)


@pytest.mark.parametrize("seed", range(20))
def test_whatever_happens_each_request_ends_once_and_nothing_is_left(world, seed):
    random, requests, peers = Random(seed), [], []
    for step in range(600):
        action, one = random.random(), random.choice(peers) if peers else None
        if action < 0.3:
            requests.append(world.ask(b"%d" % step, limit_s=random.choice([2, 20])))
        elif action < 0.35 and requests:
            world.router.withdraw(world.now, random.choice(requests))
        elif action < 0.4 or one is None:
            peers.append(Dispatcher(world, f"b{step}", limit=random.choice([None, 2])))
        elif action < 0.44:
            peers.remove(one)
            world.router.lose(world.now, one.peer)
        elif action < 0.6:
            running = [ticket for ticket in one.held if random.random() < 0.5]
            one.offer(models=random.choice([["m"], ["m"], []]), running=running)
        elif action < 0.7 and one.held:
            one.say(Returned(one.first.ticket, 1, random.choice([0.0, 1.0]), False))
        elif action < 0.85 and one.held:
            one.answer(one.first)
        else:
            world.wait(0.5)
        held = [run.payload for peer in peers for run in peer.held.values()]
        assert len(held) == len(set(held))
    for one in peers:
        one.offer()
    world.wait(60)

    assert all(r.ending.status in (429, 499) or r.ending.body == r.body for r in requests)
    counts = world.router.counts.values()
    assert sum(c["answers"] + c["refused"] + c["withdrawn"] for c in counts) == len(requests)
    assert not any(one.held or +one.peer.waiting or -one.peer.waiting for one in peers)
    assert (world.router.queues, world.router.tenants["t"].requests) == ([], 0)
