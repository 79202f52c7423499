"""The ledger on PostgreSQL, where transactions overlap."""

from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from sqlalchemy import event, func, insert, select, text

from app.batches import service
from app.batches.repository import get_batch
from app.fleet import registry
from app.ledger import leases, ledger
from app.ledger.lifecycle import BatchStatus
from app.ledger.models import Batch, Request, State
from app.ledger.outcomes import Answer
from app.ledger.results import read_results
from tests.support.ledger import seed_batch
from tests.support.stack import wait_until

pytestmark = pytest.mark.scaled_out


def lease_on(services, name):
    registry.register(services.db, f"{name}=http://{name}.invalid")
    return leases.acquire(services.db, name, 600)


def open_batches(services, lease):
    return ledger.open_batches(services.db, lease.backend.name, ["m", "n"])


def finished(claims, body=None):
    return [ledger.Finished(claim, Answer(200, body or {}, "")) for claim in claims]


def reloaded(services, batch):
    with services.db.read() as session:
        return session.get_one(Batch, batch.number)


def test_six_dispatchers_share_three_batches_without_a_deadlock_or_a_double(services):
    batches = [seed_batch(services, [{"model": m} for m in "mn" * 100]) for _ in range(3)]

    def work(lease):
        random, done = Random(lease.backend.id), []
        while offered := open_batches(services, lease):
            random.shuffle(offered)
            claims = [c for batch in offered for c in ledger.claim(services, lease, batch, 9)]
            random.shuffle(claims)
            back = claims[: len(claims) // 4]
            kept = claims[len(back) :]
            ledger.commit(services, lease, finished(kept), [ledger.Returned(c) for c in back])
            done += [(claim.batch_id, claim.position) for claim in kept]
        return done

    with ThreadPoolExecutor(6) as pool:
        shares = list(pool.map(work, [lease_on(services, name) for name in "abcdef"]))
    done = [key for share in shares for key in share]
    assert len(done) == len(set(done)) == 600
    for batch in (reloaded(services, seeded) for seeded in batches):
        assert (batch.status, batch.completed) == (BatchStatus.FINALIZING, 200)
        results, _ = read_results(services, batch, "finished", 0, 999)
        assert len({result.line for result in results}) == 200


def test_a_claim_waits_neither_for_another_claim_nor_for_a_commit(services):
    batch, lease = seed_batch(services, [{"model": "m"}] * 4), lease_on(services, "a")
    with services.db.write() as other:
        other.execute(select(Batch).with_for_update(key_share=True))
        other.execute(select(Request).where(Request.position < 2).with_for_update(key_share=True))
        claims = ledger.claim(services, lease, open_batches(services, lease)[0], 9)
    assert [(claim.batch_id, claim.position) for claim in claims] == [(batch.id, 2), (batch.id, 3)]


def test_a_claim_that_waited_for_a_cancel_takes_nothing(services):
    batch, lease = seed_batch(services, [{"model": "m"}]), lease_on(services, "a")
    [offered] = open_batches(services, lease)

    def is_blocked():
        with services.db.read() as session:
            return session.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted"))

    with ThreadPoolExecutor(1) as pool:
        with services.db.write() as session:
            service.cancel(session, get_batch(session, "default", batch.id, lock=True))
            claiming = pool.submit(ledger.claim, services, lease, offered, 1)
            wait_until(is_blocked)
        assert claiming.result() == []


def test_text_that_postgresql_refuses_is_saved(services, http):
    batch, lease = seed_batch(services, [{"model": "m"}]), lease_on(services, "a")
    [claim] = ledger.claim(services, lease, open_batches(services, lease)[0], 1)
    refusal = Answer(400, {"error": {"message": "bad \0 and \ud800"}}, "")
    ledger.commit(services, lease, [ledger.Finished(claim, refusal)])
    [error] = http.get(f"/v1/batches/{batch.id}").json()["slackwater"]["common_errors"]
    assert error["message"] == "bad \0 and ?"


@pytest.mark.parametrize("statistics", ["none", "from before the batch", "from its start"])
def test_the_work_of_a_turn_does_not_grow_with_the_batch(services, statistics):
    """Counted in rows read, whatever the planner believes about the table."""

    def add_rows(number, positions, state):
        columns = ("batch_number", "position", "lane", "input_offset", "input_length", "state")
        rows = select(number, func.generate_series(*positions), 0, 0, 1, int(state))
        with services.db.write() as session:
            session.execute(insert(Request).from_select(columns, rows))

    def run(statement):
        with services.db.write() as session:
            session.execute(text(statement))

    run("ALTER TABLE requests SET (autovacuum_enabled = false)")
    if statistics == "from before the batch":
        add_rows(0, (0, 5000), State.SUCCEEDED)
        run("ANALYZE requests")
    batch, lease = seed_batch(services, [{"model": "m"}] * 20), lease_on(services, "a")
    add_rows(batch.number, (20, 40_000), State.PENDING)
    if statistics == "from its start":
        run("ANALYZE requests")
    add_rows(batch.number, (-20_000, -1), State.SUCCEEDED)

    read, count = [], "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables"

    @event.listens_for(services.db.engine, "before_cursor_execute")
    @event.listens_for(services.db.engine, "after_cursor_execute")
    def note(_, cursor, *__):
        read.append(cursor.connection.execute(f"{count} WHERE relname = 'requests'").fetchone()[0])

    claims = ledger.claim(services, lease, open_batches(services, lease)[0], 10)
    ledger.commit(services, lease, finished(claims[:5]), [ledger.Returned(c) for c in claims[5:]])
    for order in ("input", "finished"):
        read_results(services, batch, order, 0, 5)
    assert 10 < sum(read[1::2]) - sum(read[::2]) < 200
