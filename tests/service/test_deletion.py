"""Deleting a batch, by its owner or by its age."""

from dataclasses import replace

import pytest
from sqlalchemy import func, select, update

from app.access.models import AuditEntry
from app.files.models import File
from app.ledger.models import Batch, Lane, Request
from tests.support.policy import ok, refused
from tests.support.stack import chat_lines
from workers.tasks.clean_up import clean_up

pytestmark = pytest.mark.both_stacks

DAY = 86400


def delete(rig, batch_id, **query):
    return rig.http.delete(f"/slackwater/v1/batches/{batch_id}", params=query)


def ended(rig, **body):
    """A batch with one answer and one failure."""
    batch_id = rig.start(chat_lines(2), **body)
    good, bad = rig.claim()
    rig.answer([good])
    rig.answer([bad], 400, error={"message": "No."})
    rig.work()
    return batch_id


def age(services, column, seconds):
    with services.db.write() as session:
        session.execute(update(column.class_).values({column: column - seconds}))


def rows(services, *tables):
    with services.db.read() as session:
        return [session.scalar(select(func.count()).select_from(table)) for table in tables]


def test_a_deleted_batch_leaves_nothing_and_frees_its_name(rig, services):
    batch_id = ended(rig, slackwater={"name": "n"})
    assert ok(delete(rig, batch_id, with_input=True))["deleted"]
    refused(rig.results(batch_id), 404, "not_found")
    refused(delete(rig, batch_id), 404, "not_found")
    assert ok(rig.http.get("/v1/batches"))["data"] == ok(rig.http.get("/v1/files"))["data"] == []
    rig.work()
    assert (rig.stored(), rows(services, File, Request, Lane, Batch)) == ({}, [0, 0, 0, 1])
    age(services, Batch.deleted_at, 3601)
    clean_up(services, lambda: False)
    assert rows(services, Batch) == [0]
    assert rig.batch(rig.create(chat_lines(1), slackwater={"name": "n"}))


def test_an_unfinished_batch_is_refused_and_an_input_file_stays_unless_asked_for(rig):
    batch_id = ended(rig)
    file_id = rig.batch(batch_id)["input_file_id"]
    running = rig.start(chat_lines(1))
    assert "cancel it" in refused(delete(rig, running), 409, "conflict")
    ok(delete(rig, batch_id))
    rig.work()
    assert len(rig.lines(file_id)) == 2


def test_a_retry_and_a_rerun_outlive_their_source(listing_rig, services):
    rig = listing_rig
    source = ended(rig)
    retry = ok(rig.act(source, "retry"))
    ok(delete(rig, source, with_input=True))
    clean_up(services, lambda: False)
    rig.work()
    rig.answer(rig.claim())
    rig.work()
    assert rig.batch(retry["id"])["request_counts"] == {"total": 1, "completed": 1, "failed": 0}
    assert len(rig.lines(retry["input_file_id"])) == 2

    age(services, Batch.deleted_at, 3601)
    clean_up(services, lambda: False)
    rerun = rig.start(chat_lines(2), slackwater={"reuse_from": retry["id"]})
    assert rig.batch(rerun)["slackwater"]["reused"] == 1


def test_old_batches_and_audit_entries_go_only_if_the_operator_says_so(rig, services):
    ended(rig)
    age(services, Batch.completed_at, 8 * DAY)
    age(services, AuditEntry.at, 8 * DAY)
    recent, unfinished = ended(rig), rig.start(chat_lines(1))
    age(services, Batch.created_at, 9 * DAY)
    before = rows(services, AuditEntry, File)
    clean_up(services, lambda: False)
    assert (len(ok(rig.http.get("/v1/batches"))["data"]), rows(services, AuditEntry, File)) == (
        3,
        before,
    )

    purging = replace(services, settings=replace(services.settings, purge_days=7))
    clean_up(purging, lambda: False)
    assert [batch["id"] for batch in ok(rig.http.get("/v1/batches"))["data"]] == [
        unfinished,
        recent,
    ]
    assert rows(services, AuditEntry, File) == [before[0] - 2, before[1] - 3]
