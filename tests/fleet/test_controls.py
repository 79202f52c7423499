"""Hold, drain and the workers' slots, with each step taken by the test."""

import pytest
from sqlalchemy import update

from app.access.caller import LOCAL_CALLER
from app.backends import slots
from app.backends.models import Worker
from app.backends.status import BackendStatus
from app.fleet import controls, registry
from app.infra.broker import Task
from app.ledger import leases, ledger
from tests.support.stack import chat_lines
from workers.tasks.reconcile import Reconciler

pytestmark = pytest.mark.both_stacks

DOWN = BackendStatus(False, "backend_down", "down")


def switch(rig, action, **body):
    return rig.http.post(f"/slackwater/v1/{action}", json=body or None)


def fleet(rig):
    return rig.http.get("/slackwater/v1/backends").json()


def states(rig):
    return {backend["name"]: backend["state"] for backend in fleet(rig)["data"]}


def woken(services):
    return [wake[1] for wake in Reconciler(services).reconcile() if wake[0] == Task.DISPATCH]


def drain(services, name):
    with services.db.write() as session:
        controls.drain(session, LOCAL_CALLER, name)


def test_a_hold_takes_the_work_from_a_dispatcher_and_starts_no_other(rig, services):
    batch_id = rig.start(chat_lines(4))
    rig.claim(2)
    [batch] = ledger.open_batches(services.db, "a", ["test-model"])
    assert switch(rig, "hold").json()["held"]

    assert ledger.open_batches(services.db, "a", ["test-model"]) == []
    assert ledger.claim(services, rig.lease, batch, 2) == []
    leases.release(services.db, rig.lease)
    assert (woken(services), leases.acquire(services.db, "a")) == ([], None)
    assert rig.batch(batch_id)["slackwater"]["waiting"]["code"] == "held"

    switch(rig, "release")
    rig.lease = None
    assert woken(services) == ["a"]
    assert [(claim.position, claim.attempts) for claim in rig.claim()] == [(n, 0) for n in range(4)]
    audit = rig.http.get("/slackwater/v1/audit").json()["data"]
    assert [entry["action"] for entry in audit[:2]] == ["backend.release", "backend.hold"]


def test_a_hold_of_all_covers_later_backends_and_one_can_be_released(rig):
    rig.add_backend()
    switch(rig, "hold")
    rig.add_backend(name="b")
    assert states(rig) == {"a": "held", "b": "held"}
    switch(rig, "release", backend="b")
    rig.add_backend(name="a")
    rig.add_backend(name="c")
    assert states(rig) == {"a": "held", "b": "active", "c": "held"}
    switch(rig, "release")
    switch(rig, "hold", backend="b")
    rig.add_backend(name="d")
    assert states(rig) == {"a": "active", "b": "held", "c": "active", "d": "active"}


@pytest.mark.parametrize(
    ("body", "status"), [({"backend": "b"}, 404), ({"backend": ""}, 404), ({"name": "a"}, 400)]
)
def test_a_mistaken_release_releases_nothing(rig, body, status):
    rig.add_backend()
    switch(rig, "hold")
    assert switch(rig, "release", **body).status_code == status
    assert states(rig) == {"a": "held"}


@pytest.mark.parametrize("only", [{}, {"only": "hold"}])
@pytest.mark.parametrize("before", ["hold", "drain"])
def test_a_hold_that_comes_and_goes_leaves_what_was_there(rig, services, before, only):
    rig.add_backend()
    rig.add_backend(name="b")
    with services.db.write() as session:
        getattr(controls, before)(session, LOCAL_CALLER, "a")
    expected = states(rig)
    for choice in [{}, {"backend": "b"}, *[{"backend": "a"}] * (before == "drain")]:
        switch(rig, "hold", **choice)
        for _ in range(2 if only else 1):
            switch(rig, "release", **choice, **only)
        assert states(rig) == expected != {"a": "active", "b": "active"}


def test_with_no_hold_of_all_a_release_without_a_name_ends_the_others(rig):
    rig.add_backend()
    switch(rig, "hold", backend="a")
    switch(rig, "release")
    assert states(rig) == {"a": "active"}


def test_a_draining_backend_finishes_its_claims_and_takes_no_more(rig, services):
    first = rig.start(chat_lines(4))
    claims = rig.claim(2)
    rig.start(chat_lines(1))
    drain(services, "a")

    assert [batch.id for batch in ledger.open_batches(services.db, "a", ["test-model"])] == [first]
    assert (rig.claim(), states(rig)) == ([], {"a": "draining"})
    rig.answer(claims)
    assert ledger.open_batches(services.db, "a", ["test-model"]) == []
    leases.release(services.db, rig.lease)
    assert rig.batch(first)["request_counts"]["completed"] == 2
    assert rig.batch(first)["slackwater"]["waiting"]["code"] == "draining"

    switch(rig, "release")
    assert (states(rig), woken(services)) == ({"a": "drained"}, [])
    switch(rig, "release", backend="a")
    assert (states(rig), woken(services)) == ({"a": "active"}, ["a"])


def test_a_shortage_of_slots_is_named_until_another_worker_comes(rig, services):
    rig.add_backend("test-model", "other", name="b")
    shared, starved = rig.start(chat_lines(2)), rig.start(chat_lines(2, model="other"))
    slots.announce(services.db, "first", 1)
    rig.claim()

    lack = "the workers have 1 dispatcher slot for 2 backends"
    assert rig.batch(starved)["slackwater"]["waiting"]["code"] == "no_worker_slot"
    assert lack in rig.batch(shared)["slackwater"]["warnings"][0]
    assert lack in fleet(rig)["warnings"][0]
    assert woken(services) == []

    slots.announce(services.db, "second", 1)
    assert (fleet(rig)["warnings"], woken(services)) == ([], ["b"])


def test_a_backend_that_is_down_gives_its_slot_to_one_that_is_up(rig, services):
    rig.start(chat_lines(2))
    rig.add_backend(name="b")
    slots.announce(services.db, "only", 1)
    rig.claim()
    leases.renew(services.db, rig.lease, status=DOWN)
    woken(services)
    assert woken(services) == ["b"]
    with pytest.raises(leases.LeaseLost):
        leases.renew(services.db, rig.lease)


def test_a_dead_workers_slots_do_not_count_and_its_row_goes(services):
    slots.announce(services.db, "dead", 4)
    with services.db.write() as session:
        session.execute(update(Worker).values(expires_at=0))
        assert slots.live_slots(session) == 0
    slots.announce(services.db, "live", 2)
    with services.db.read() as session:
        assert (slots.live_slots(session), session.query(Worker).count()) == (2, 1)


def test_a_new_key_restarts_the_dispatcher_and_the_same_one_does_not(rig, services):
    rig.start(chat_lines(1))
    rig.claim()
    registry.register(services.db, "a=http://a.invalid")
    leases.renew(services.db, rig.lease)
    registry.register(services.db, "a=http://a.invalid", "env:OTHER")
    with pytest.raises(leases.LeaseLost):
        leases.renew(services.db, rig.lease)
