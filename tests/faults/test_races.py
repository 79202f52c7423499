"""Interleavings that a fault run hits only now and then, each arranged step by step."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from sqlalchemy import update

from app.batches import creation, deletion
from app.files import service as files
from app.files.service import Draft
from app.ledger import leases, segments
from app.ledger.models import Batch
from tests.support.stack import chat_lines
from workers.tasks.finalize import finalize

pytestmark = pytest.mark.both_stacks


def end_and_delete(rig, batch_id):
    rig.act(batch_id, "cancel")
    rig.work()
    batch = rig.batch(batch_id)
    for file_id in (batch["input_file_id"], batch["error_file_id"]):
        rig.http.delete(f"/v1/files/{file_id}").raise_for_status()
    rig.work()
    assert rig.stored() == {}


def meanwhile(pool, action, *arguments):
    """Start it, and give it the time to finish unless it has to wait for a lock."""
    future = pool.submit(action, *arguments)
    wait([future], timeout=0.4)
    return future


def test_a_dispatcher_that_wakes_after_the_deletion_leaves_no_answers(rig, services):
    batch_id = rig.start(chat_lines(2))
    claims = rig.claim()
    leases.renew(services.db, rig.lease, seconds=-1)
    end_and_delete(rig, batch_id)

    with pytest.raises(leases.LeaseLost):
        rig.answer(claims)

    rig.work()
    assert rig.stored() == {}


def test_a_late_write_that_arrives_and_yet_times_out_is_discarded(rig, services, monkeypatch):
    def times_out(*arguments):
        store(*arguments)
        raise TimeoutError

    batch_id, store = rig.start(chat_lines(2)), segments.store
    claims = rig.claim()
    leases.renew(services.db, rig.lease, seconds=-1)
    end_and_delete(rig, batch_id)
    monkeypatch.setattr(segments, "store", times_out)

    with pytest.raises(TimeoutError):
        rig.answer(claims)

    assert rig.stored() == {}


def test_a_finalize_that_wakes_after_the_deletion_leaves_no_lines(rig, services, monkeypatch):
    def frozen(*arguments, **named):
        monkeypatch.setattr(segments, "store", store)
        with services.db.write() as session:
            session.execute(update(Batch).values(lease_expires_at=0))
        end_and_delete(rig, batch_id)
        woke.set()
        return store(*arguments, **named)

    batch_id, store, woke = rig.start(chat_lines(2)), segments.store, threading.Event()
    rig.act(batch_id, "cancel")
    monkeypatch.setattr(segments, "store", frozen)

    finalize(services, batch_id, lambda: False)

    rig.work()
    assert woke.is_set()
    assert rig.stored() == {}


def test_a_file_whose_commit_is_still_under_way_is_not_erased(rig, services):
    """As when the connection breaks after COMMIT was sent, and the server goes on."""
    draft = Draft(services, "default")
    draft.write(b"results")
    draft.finish()
    with ThreadPoolExecutor() as pool:
        with services.db.write() as session:
            file = draft.publish(session, "output.jsonl", "batch_output", None)
            session.flush()
            closing = meanwhile(pool, draft.close)
        closing.result()

    assert rig.stored() == {file.key: b"results"}


def test_a_retry_that_was_accepted_keeps_its_requests(rig, services, monkeypatch):
    def add_while_pruning(*arguments):
        add(*arguments)
        pruned.append(meanwhile(pool, deletion.prune, services, 1))

    batch_id, add, pruned = rig.start(chat_lines(3)), creation._add, []
    rig.act(batch_id, "cancel")
    rig.work()
    rig.http.delete(f"/v1/files/{rig.batch(batch_id)['input_file_id']}")
    monkeypatch.setattr(creation, "_add", add_while_pruning)
    with ThreadPoolExecutor() as pool:
        rig.act(batch_id, "retry").raise_for_status()
        pruned[0].result()

    rig.work()
    assert [claim.custom_id for claim in rig.claim()] == ["r0", "r1", "r2"]


def test_a_batch_that_was_accepted_as_its_file_expired_gets_to_read_it(rig, services, monkeypatch):
    def add_while_removing(session, contract, caller, batch, replaces):
        add(session, contract, caller, batch, replaces)
        # The row is locked, and from now on its time is up.
        monkeypatch.setattr(files, "_REMOVABLE", files._REMOVABLE[1:])
        removed.append(meanwhile(pool, files.remove, services, batch.input_file_id))

    add, removed = creation._add, []
    rig.add_backend()
    monkeypatch.setattr(creation, "_add", add_while_removing)
    with ThreadPoolExecutor() as pool:
        rig.create(chat_lines(3))
        removed[0].result()

    rig.work()
    assert [claim.custom_id for claim in rig.claim()] == ["r0", "r1", "r2"]
