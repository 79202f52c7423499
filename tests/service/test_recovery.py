"""Steps that are cut short, fail or run twice, and the reconciler that repeats them."""

import shutil
from contextlib import closing

import pytest
from sqlalchemy import func, select, update

from app.batches import indexing
from app.infra.broker import SHORT_QUEUE, Broker, Task, create_celery
from app.infra.storage import Storage, Writer
from app.ledger import leases, requests, results
from app.ledger.models import Batch, Request
from app.settings import Settings
from tests.support.stack import chat_lines
from workers.tasks import finalize, ingest
from workers.tasks.reconcile import Reconciler

pytestmark = pytest.mark.both_stacks


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    for module in (results, requests, indexing):
        monkeypatch.setattr(module, "PAGE_ROWS", 3)


def after(calls, action=lambda: True):
    """A `stopping` that acts on this call."""
    count = iter(range(1, 1000))
    return lambda: next(count) == calls and action()


def lapse_steps(services):
    with services.db.write() as session:
        session.execute(update(Batch).values(lease_expires_at=0))


def request_rows(services):
    with services.db.read() as session:
        return session.scalar(select(func.count(Request.position)))


def test_an_ingest_that_was_stopped_starts_again(rig, services):
    rig.add_backend()
    rig.create(chat_lines(10))
    ingest.ingest(services, rig.http.get("/v1/batches").json()["first_id"], after(10))
    assert (request_rows(services), rig.claim()) == (6, [])
    rig.work()
    assert [claim.custom_id for claim in rig.claim()] == [f"r{n}" for n in range(10)]


@pytest.mark.parametrize("frozen_at", [7, 12])
def test_a_frozen_ingest_cannot_harm_its_successor(rig, services, frozen_at):
    def take_over():
        ingest.ingest(services, batch_id, lambda: pytest.fail("the lease was still held"))
        lapse_steps(services)
        ingest.ingest(services, batch_id, lambda: False)

    rig.add_backend()
    batch_id = rig.create(chat_lines(10))
    ingest.ingest(services, batch_id, after(frozen_at, take_over))
    assert [claim.custom_id for claim in rig.claim()] == [f"r{n}" for n in range(10)]
    assert sum(key.startswith("inputs/") for key in rig.stored()) == 1


def test_a_cancel_in_the_middle_of_ingest_leaves_nothing(rig, services):
    rig.add_backend()
    batch_id = rig.create(chat_lines(9))
    ingest.ingest(services, batch_id, after(8, lambda: not rig.act(batch_id, "cancel")))
    rig.work()
    assert (rig.batch(batch_id)["status"], request_rows(services)) == ("cancelled", 0)
    assert [key.split("/")[0] for key in rig.stored()] == ["files"]


def test_a_finalize_that_is_stopped_anywhere_loses_and_doubles_nothing(rig, services):
    batch_id = rig.start(chat_lines(10))
    rig.answer(rig.claim(2))
    rig.act(batch_id, "cancel")
    attempts = 0
    while (batch := rig.batch(batch_id))["status"] != "cancelled":
        attempts += 1
        finalize.finalize(services, batch_id, after(attempts))

    lines = rig.lines(batch["output_file_id"]) + rig.lines(batch["error_file_id"])
    assert [line["custom_id"] for line in lines] == [f"r{n}" for n in range(10)]
    assert attempts > 3
    assert sum(key.startswith("files/") for key in rig.stored()) == 3


def test_a_cancel_waits_for_claims_until_their_lease_lapses(rig, services, monkeypatch):
    monkeypatch.setattr(finalize, "_CLAIMS_WAIT_SECONDS", 0.1)
    batch_id = rig.start(chat_lines(2))
    rig.claim()
    rig.act(batch_id, "cancel")
    finalize.finalize(services, batch_id, lambda: False)
    assert rig.batch(batch_id)["status"] == "cancelling"
    leases.renew(services.db, rig.lease, seconds=-1)
    rig.work()
    assert rig.batch(batch_id)["status"] == "cancelled"


def test_a_full_disk_delays_a_batch_and_is_reported(rig, services, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    batch_id = rig.start(chat_lines(2))
    rig.answer(rig.claim())
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "finish", full)
        finalize.finalize(services, batch_id, lambda: False)
        refused = rig.upload(b"more")
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "unavailable")
    assert rig.batch(batch_id)["slackwater"]["waiting"]["code"] == "step_failing"
    lapse_steps(services)
    rig.work()
    assert len(rig.lines(rig.batch(batch_id)["output_file_id"])) == 2


def test_wake_ups_are_repeated_ever_more_slowly_until_the_work_is_taken(rig, services):
    rig.start(chat_lines(1))
    now = 0
    reconciler = Reconciler(services, clock=lambda: now)
    woken_at = []
    for now in range(25):
        woken_at += [now for wake in reconciler.reconcile() if wake == (Task.DISPATCH, "a")]
    assert woken_at == [0, 1, 3, 7, 15, 23]
    rig.claim()
    now = 50
    assert reconciler.reconcile() == []


def test_readiness_names_what_is_down(http, services, scaled_out):
    assert http.get("/readyz").status_code == 200
    if scaled_out:
        services.storage._store = Storage("s3://no-such-bucket")._store
    else:
        shutil.rmtree(services.settings.data_dir / "store")
    reply = http.get("/readyz")
    assert (reply.status_code, "file store" in reply.text) == (503, True)


def test_without_redis_wake_ups_come_in_order_and_once_each(tmp_path):
    settings = Settings(data_dir=tmp_path)
    with closing(Broker(settings)) as broker, create_celery(settings).connection() as connection:
        channel = connection.default_channel
        assert channel.basic_get(SHORT_QUEUE) is None
        for task in (Task.NOTIFY, Task.CLEAN_UP):
            broker.wake(task)
        taken = [channel.basic_get(SHORT_QUEUE, no_ack=True).headers["task"] for _ in range(2)]
        assert channel.basic_get(SHORT_QUEUE) is None
    assert taken == ["notify", "clean_up"]
