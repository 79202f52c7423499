"""Replicas behind a DNS name. The resolver is the test's, and no replica is called."""

import socket

import pytest
from sqlalchemy import update

from app.access.caller import LOCAL_CALLER
from app.backends.addresses import parse_address, replica_url
from app.backends.models import Backend
from app.backends.repository import list_backends, save_idle
from app.backends.status import BackendStatus
from app.fleet import controls, discovery, registry
from app.fleet.schemas import BackendList
from app.http.errors import Conflict
from app.ledger import leases, ledger
from app.ledger.intake import ramp_limit
from tests.support.policy import As, ok
from tests.support.stack import chat_lines

GROUP = "pool=dns+http://vllm.invalid:8000/v1"


def look_up(services, *hosts):
    discovery.discover(services.db, lambda _: [f"127.0.0.{host}" for host in hosts])
    return states(services)


def fleet(services):
    with services.db.read() as session:
        return BackendList.read(session)


def states(services):
    return {
        backend.name.removeprefix("pool@127.0.0."): backend.state
        for backend in fleet(services).data
    }


def rows(services):
    with services.db.read() as session:
        return list_backends(session)


def age(services, column, seconds):
    with services.db.write() as session:
        session.execute(update(Backend).values({column: column - seconds}))


def act(services, action, name):
    with services.db.write() as session:
        action(session, LOCAL_CALLER, name)


@pytest.mark.both_stacks
def test_replicas_join_leave_return_and_are_forgotten(services):
    registry.register(services.db, GROUP, "env:POOL_KEY")
    assert look_up(services, 1, 2) == {"1": "active", "2": "active"}
    assert (rows(services)[0].url, rows(services)[0].credential) == (
        "http://127.0.0.1:8000",
        "env:POOL_KEY",
    )
    assert look_up(services, 2, 3) == {"1": "drained", "2": "active", "3": "ramping"}
    assert look_up(services, 1, 2) == {"1": "ramping", "2": "active", "3": "drained"}
    age(services, Backend.missing_since, 590)
    assert "3" in look_up(services, 1, 2)
    age(services, Backend.missing_since, 11)
    assert "3" not in look_up(services, 1, 2)


def test_a_failed_look_up_changes_nothing_and_is_reported(services):
    def failing(_):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure")

    registry.register(services.db, GROUP)
    look_up(services, 1)
    discovery.discover(services.db, failing)
    assert states(services) == {"1": "active"}
    assert fleet(services).warnings == ["vllm.invalid could not be looked up: Temporary failure"]
    assert look_up(services) == {"1": "drained"}
    assert fleet(services).warnings == ["vllm.invalid has no addresses"]
    look_up(services, 1)
    assert fleet(services).warnings == []


@pytest.mark.both_stacks
def test_what_is_said_of_a_group_holds_for_its_replicas_present_and_future(services):
    registry.register(services.db, GROUP)
    look_up(services, 1)
    act(services, controls.hold, "pool")
    registry.register(services.db, GROUP, "env:NEW")
    assert look_up(services, 1, 2) == {"1": "held", "2": "held"}
    assert {row.credential for row in rows(services)} == {"env:NEW"}
    registry.register(services.db, "pool=dns+http://vllm.invalid:9000")
    assert look_up(services, 1) == {"1": "held"}
    assert rows(services)[0].url == "http://127.0.0.1:9000"
    with pytest.raises(Conflict, match="DNS would bring"):
        act(services, controls.remove, "pool@127.0.0.1")
    act(services, controls.remove, "pool")
    assert look_up(services, 1) == {}


def test_a_groups_release_leaves_a_replicas_own_hold(services):
    registry.register(services.db, GROUP)
    look_up(services, 1, 2)
    for action, name in (("hold", "pool@127.0.0.1"), ("hold", "pool"), ("release", "pool")):
        act(services, getattr(controls, action), name)
    assert states(services) == {"1": "held", "2": "active"}


def test_a_full_class_is_rerouted_to_a_group_until_that_is_removed(rig, services):
    registry.register(services.db, GROUP)
    look_up(services, 1, 2)
    for replica in rows(services):
        save_idle(services.db, replica, BackendStatus(True, "", ""), models={"test-model": {}})
    full = "limits: {queued_tokens: 1}, when_full: {action: reroute, to: pool}"
    ok(As(rig.http).apply(f"classes: {{batch: {{priority: 10, {full}}}}}"))
    batch_id = rig.start(chat_lines(2))

    def takers():
        names = (backend.name for backend in rows(services))
        return [name for name in names if ledger.open_batches(services.db, name, ["test-model"])]

    assert rig.batch(batch_id)["slackwater"]["admission"]["outcome"] == "rerouted"
    assert takers() == ["pool@127.0.0.1", "pool@127.0.0.2"]
    act(services, controls.remove, "pool")
    assert takers() == ["a"]


def test_no_engine_becomes_two_backends(services):
    registry.register(services.db, "own=http://127.0.0.1:8000")
    registry.register(services.db, GROUP)
    assert look_up(services, 1, 2) == {"own": "active", "2": "active"}
    with pytest.raises(ValueError, match=r"already the backend 'pool@127\.0\.0\.2'"):
        registry.register(services.db, "again=http://127.0.0.2:8000")
    with pytest.raises(ValueError, match="Remove it first"):
        registry.register(services.db, "own=dns+http://other.invalid")


@pytest.mark.both_stacks
def test_a_new_replica_claims_little_until_it_has_answered_for_a_while(rig, services):
    registry.register(services.db, GROUP)
    look_up(services)
    look_up(services, 1)
    age(services, Backend.ramp_from, 3600)
    [replica] = rows(services)
    status = BackendStatus(True, "no_work", "idle")
    save_idle(services.db, replica, status, models={"test-model": {}})
    assert states(services) == {"1": "ramping"}

    # From here on the test is the clock.
    age(services, Backend.ramp_from, -3600)
    rig.create(chat_lines(20))
    rig.work()
    rig.lease = leases.acquire(services.db, replica.name, seconds=600)
    first = rig.claim()
    assert (len(first), rig.claim()) == (2, [])
    rig.answer(first[:1])
    assert len(rig.claim()) == 1
    age(services, Backend.ramp_from, 7200)
    assert len(rig.claim()) == 17


def test_the_ramp_doubles_every_ten_seconds_and_ends():
    limits = [ramp_limit(Backend(ramp_from=100.0), 100.0 + t) for t in (0, 10, 30, 70, 80)]
    assert limits == [2, 4, 16, 256, None]


def test_a_server_with_both_kinds_of_address_counts_once(monkeypatch):
    found = [(0, 0, 0, "", ("::1", 0, 0, 0)), (0, 0, 0, "", ("127.0.0.1", 0))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert discovery.resolve("both") == ["127.0.0.1"]
    found.pop()
    assert discovery.resolve("six") == ["::1"]
    assert replica_url("dns+https://six/llm", "::1") == "https://[::1]/llm"
    assert parse_address("dns+http://six:80/v1") == ("six:80", "dns+http://six:80")
