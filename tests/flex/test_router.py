"""The router alone, in virtual time."""

import json
from dataclasses import replace
from random import Random

import pytest

from app.flex.messages import Answered, Events, GivenBack, Offer, Run, Withdraw
from app.flex.requests import FlexRequest, QueueKey
from app.flex.router import LinkedBackend, Router

KEY = QueueKey("t", "batch", "/v1/chat/completions", "m")


class Dispatcher:
    def __init__(self, world, name, **offer):
        self.world, self.name, self.held = world, name, {}
        self.peer = LinkedBackend(self._hear)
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
        if isinstance(message, Answered | GivenBack):
            self.held.pop(message.ticket, None)
        self.world.router.receive(self.peer, message)

    def offer(self, models=("m",), limit=None, has_chat=False, running=()):
        self.say(
            Offer(
                backend=self.name,
                models=list(models),
                limit=limit,
                has_chat=has_chat,
                running=list(running),
            )
        )

    def answer(self, run):
        figures = {"input_tokens": 3, "output_tokens": 2, "run_seconds": 0.5}
        self.say(Answered(ticket=run.ticket, offset=0, payload=run.payload, status=200, **figures))

    def give_back(self, attempts=1, delay_seconds=0.0, suspect=False):
        how = {"attempts": attempts, "delay_seconds": delay_seconds, "suspect": suspect}
        self.say(GivenBack(ticket=self.first.ticket, **how))


class World:
    def __init__(self):
        self.now = 0.0
        self.router = Router(lambda key: "giving way to chat", lambda: self.now)

    def ask(self, body=b"body", key=KEY, stream=False, limit_s=540):
        request = FlexRequest(
            queue=key,
            body=body,
            headers={},
            stream=stream,
            include_usage=False,
            admission="accepted",
            wait_limit_s=limit_s,
            retry_after_seconds=30,
        )
        self.router.add(request)
        return request

    def wait(self, seconds):
        for _ in range(round(seconds * 4)):
            self.now += 0.25
            self.router.tick()


@pytest.fixture
def world():
    return World()


def error_of(request):
    return request.result.status, json.loads(request.result.body)["error"]["code"]


def test_a_dispatcher_is_given_a_window_and_the_rest_follows_in_order(world):
    requests, one = [world.ask(b"%d" % n) for n in range(200)], Dispatcher(world, "a")
    assert [run.payload for run in one.held.values()] == [r.body for r in requests[:128]]
    one.offer(running=list(one.held)[:10])
    assert len(one.held) == 138
    while one.held:
        one.answer(one.first)
    assert [request.result.body for request in requests] == [r.body for r in requests]


def test_models_reroutes_and_ramps_decide_who_may_have_a_request(world):
    other, ramping = Dispatcher(world, "a", models=["x"]), Dispatcher(world, "b", limit=2)
    world.ask(key=replace(KEY, backend="c"))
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
    assert request.result is None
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
    assert request.result is None
    world.wait(0.25)
    assert error_of(request) == (429, "resource_unavailable")
    assert b"giving way to chat" in request.result.body
    assert (request.result.retry_after_seconds, one.held) == (30, {})


@pytest.mark.parametrize("how", ["lost", "returned", "started again"])
def test_a_stream_that_has_begun_is_never_run_again(world, how):
    one, request = Dispatcher(world, "a"), world.ask(stream=True)
    other = Dispatcher(world, "b")
    one.say(start := Events(ticket=one.first.ticket, offset=0, payload=b"Hel"))
    if how == "lost":
        world.router.lose(one.peer)
    elif how == "returned":
        one.give_back(delay_seconds=1.0)
    else:
        one.say(start)
    assert (request.events, other.held) == ([b"Hel"], {})
    assert error_of(request) == (503, "stream_interrupted")


def test_a_request_that_was_open_at_a_crash_goes_to_no_other_backend(world):
    one, request = Dispatcher(world, "a"), world.ask()
    other = Dispatcher(world, "b")
    one.give_back(attempts=0, suspect=True)
    assert (error_of(request), other.held) == ((502, "backend_failed"), {})


def test_a_retry_waits_out_its_delay_and_keeps_its_number(world):
    one = Dispatcher(world, "a")
    world.ask()
    first = one.first
    one.give_back(delay_seconds=2.0)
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
            world.router.withdraw(random.choice(requests))
        elif action < 0.4 or one is None:
            peers.append(Dispatcher(world, f"b{step}", limit=random.choice([None, 2])))
        elif action < 0.44:
            peers.remove(one)
            world.router.lose(one.peer)
        elif action < 0.6:
            running = [ticket for ticket in one.held if random.random() < 0.5]
            one.offer(models=random.choice([["m"], ["m"], []]), running=running)
        elif action < 0.7 and one.held:
            one.give_back(delay_seconds=random.choice([0.0, 1.0]))
        elif action < 0.85 and one.held:
            one.answer(one.first)
        else:
            world.wait(0.5)
        held = [run.payload for peer in peers for run in peer.held.values()]
        assert len(held) == len(set(held))
    for end in peers:
        end.offer()
    world.wait(60)

    assert all(r.result.status in (429, 499) or r.result.body == r.body for r in requests)
    counts = world.router.counts.values()
    assert sum(c["answers"] + c["refused"] + c["withdrawn"] for c in counts) == len(requests)
    assert not any(end.held or +end.peer.waiting or -end.peer.waiting for end in peers)
    assert (world.router.queues, world.router.tenants["t"].requests) == ([], 0)
