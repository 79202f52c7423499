import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import event, select, text, update

from app.backends.repository import list_backends
from app.batches.view import describe
from app.fleet import registry
from app.history.report import impact_report
from app.ledger import leases, ledger
from app.ledger.leases import LeaseLost
from app.ledger.lifecycle import MOVES, BatchStatus, IllegalMove
from app.ledger.models import Batch, Request, State
from app.ledger.outcomes import Answer, token_counts
from app.ledger.results import read_results
from tests.support.ledger import seed_batch
from tests.support.policy import remove_backend
from workers.tasks.reconcile import Reconciler

pytestmark = [pytest.mark.both_stacks, pytest.mark.usefixtures("lost_wake_ups")]


def lease_on(services, name, seconds=600):
    registry.register(services.db, f"{name}=http://{name}.invalid")
    return leases.acquire(services.db, name, seconds)


def claim(services, lease, limit, models=("m",)):
    batches = ledger.open_batches(services.db, lease.backend.name, models)
    return ledger.claim(services, lease, batches[-1], limit) if batches else []


def finished(claims):
    return [ledger.Finished(taken, Answer(200, {}, "req")) for taken in claims]


def positions(claims):
    return [taken.position for taken in claims]


def reloaded(services, batch):
    with services.db.read() as session:
        return session.get_one(Batch, batch.number)


def test_a_backend_has_one_dispatcher_at_a_time(services):
    lease = lease_on(services, "a")
    assert leases.acquire(services.db, "a") is None
    leases.release(services.db, lease, learned={"limit": 3})
    assert leases.acquire(services.db, "a").backend.learned == {"limit": 3}


@pytest.mark.parametrize("how", ["taken over", "revoked", "removed", "moved"])
def test_a_dispatcher_whose_lease_has_ended_can_change_nothing(services, how):
    batch = seed_batch(services, [{"model": "m"}] * 3)
    frozen = lease_on(services, "a", seconds=-1)
    held = claim(services, frozen, 2)
    [offered] = ledger.open_batches(services.db, "a", ["m"])
    {
        "taken over": lambda: leases.acquire(services.db, "a"),
        "revoked": lambda: leases.revoke_expired(services.db),
        "removed": lambda: remove_backend(services.db, "a"),
        "moved": lambda: registry.register(services.db, "a=http://elsewhere.invalid"),
    }[how]()

    for write in (
        lambda: ledger.commit(services, frozen, finished(held)),
        lambda: ledger.claim(services, frozen, offered, 1),
        lambda: leases.renew(services.db, frozen),
        lambda: leases.release(services.db, frozen),
    ):
        with pytest.raises(LeaseLost):
            write()
    assert reloaded(services, batch).completed == 0
    again = claim(services, lease_on(services, "b"), 9)
    assert [(taken.position, taken.attempts) for taken in again] == [(0, 0), (1, 0), (2, 0)]


def test_a_backend_claims_only_its_models_and_in_file_order(services):
    seed_batch(services, [{"model": model} for model in "xyzxyzxyz"])
    assert positions(claim(services, lease_on(services, "a"), 4, ["x", "z"])) == [0, 2, 3, 5]
    assert positions(claim(services, lease_on(services, "b"), 9, ["x", "y"])) == [1, 4, 6, 7]


def test_a_delayed_request_blocks_nobody_and_then_goes_first(services):
    seed_batch(services, [{"model": "m"}] * 5)
    lease = lease_on(services, "a")
    ledger.commit(services, lease, returned=[ledger.Returned(*claim(services, lease, 1), 1, 600)])
    assert positions(claim(services, lease, 2)) == [1, 2]
    with services.db.write() as session:
        session.execute(update(Request).values(not_before=Request.not_before - 601))
    assert [(c.position, c.attempts) for c in claim(services, lease, 2)] == [(0, 1), (3, 0)]


@pytest.mark.parametrize(
    "hindrance", [{"paused": True}, {"admitted": False}, {"backend": "b"}, {"window": -1}]
)
def test_a_batch_that_may_not_run_here_is_not_offered(services, hindrance):
    seed_batch(services, [{"model": "m"}], **hindrance)
    assert ledger.open_batches(services.db, "a", ["m"]) == []


def test_a_claim_that_cannot_be_read_can_be_given_back(services):
    batch, lease = seed_batch(services, [{"model": "m"}]), lease_on(services, "a")
    [offered] = ledger.open_batches(services.db, "a", ["m"])
    services.storage.delete(batch.input_key)
    with pytest.raises(FileNotFoundError):
        claim(services, lease, 1)
    ledger.return_orphaned_claims(services.db, lease, offered, held=())
    with services.db.read() as session:
        assert session.scalar(select(Request.state)) == State.PENDING


MOVES_OF_TWO_BACKENDS = st.lists(
    st.tuples(
        st.sampled_from("ab"),
        st.sampled_from(["claim", "claim", "finish", "finish twice", "return", "crash"]),
        st.integers(1, 4),
    ),
    max_size=14,
)


@settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(MOVES_OF_TWO_BACKENDS)
def test_claims_are_the_earliest_free_and_each_request_ends_once(services, moves):
    batch = seed_batch(services, [{"model": "m"}] * 10)
    lease = {name: lease_on(services, name) for name in "ab"}
    held, free = {"a": [], "b": []}, set(range(10))
    drain = [("a", "claim", 10), ("a", "finish", 10), ("b", "finish", 10)]
    for name, move, count in [*moves, *drain]:
        some = held[name][-count:]
        if move == "claim":
            claims = claim(services, lease[name], count)
            assert positions(claims) == sorted(free)[:count]
            free -= set(positions(claims))
            held[name] += claims
        elif move == "crash":
            leases.release(services.db, lease[name])
            lease[name] = lease_on(services, name)
            free |= set(positions(held[name]))
            held[name] = []
        elif move == "return":
            ledger.commit(services, lease[name], returned=[ledger.Returned(c) for c in some])
            free |= set(positions(some))
            del held[name][-count:]
        else:
            for _ in move.split():
                ledger.commit(services, lease[name], finished(some))
            del held[name][-count:]
    for holder in lease.values():
        leases.release(services.db, holder)

    batch = reloaded(services, batch)
    assert (batch.status, batch.completed) == (BatchStatus.FINALIZING, 10)
    by_input, by_finish = (
        read_results(services, batch, o, 0, 99)[0] for o in ("input", "finished")
    )
    assert [b'"custom_id":"r%d"' % n in one.line for n, one in enumerate(by_input)] == [True] * 10
    assert sorted(result.line for result in by_finish) == sorted(result.line for result in by_input)


def test_the_work_of_a_turn_does_not_grow_with_the_batch(services, scaled_out):
    """Counted in SQLite's instructions or PostgreSQL's rows, which no load can disturb."""
    batch = seed_batch(services, [{"model": "m"}] * 40)
    lease = lease_on(services, "a")
    executed = []

    @event.listens_for(services.db.engine, "checkout")
    def count(connection, *_):
        if not scaled_out:
            connection.set_progress_handler(lambda: executed.append(1), 20)

    def rows_read():
        with services.db.read() as session:
            session.execute(text("SELECT pg_stat_force_next_flush()"))
        with services.db.read() as session:
            total = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables"
            return session.scalar(text(f"{total} WHERE relname = 'requests'"))

    def turn():
        executed.clear()
        read_before = rows_read() if scaled_out else 0
        claims = claim(services, lease, 4)
        ledger.commit(services, lease, finished(claims[:2]), map(ledger.Returned, claims[2:]))
        for order in ("input", "finished"):
            read_results(services, batch, order, 0, 2)
        with services.db.write() as session:
            describe(services, session, [session.get_one(Batch, batch.number)])
            leases.revoke(session, list_backends(session)[1])
        Reconciler(services).reconcile()
        return rows_read() - read_before if scaled_out else len(executed)

    lease_on(services, "b")
    # Often enough for PostgreSQL to settle on plans for a small table.
    small = max(turn() for _ in range(12))
    with services.db.write() as session:
        session.execute(
            text(f"""
                WITH RECURSIVE n(i) AS (SELECT -40000 UNION ALL SELECT i + 1 FROM n WHERE i < 40000)
                INSERT INTO requests
                    (batch_number, position, lane, input_offset, input_length, state)
                SELECT {batch.number}, i, 0, 0, 1,
                    CASE WHEN i < 0 THEN {State.SUCCEEDED} ELSE {State.PENDING} END
                FROM n WHERE i NOT BETWEEN 0 AND 39
            """)
        )
    assert 0 < turn() < 1.5 * small


@pytest.mark.parametrize("status", list(BatchStatus))
def test_an_illegal_move_raises_and_changes_nothing(status):
    batch = Batch(status=status, lease_token=0)
    for target in set(BatchStatus) - MOVES.get(status, set()):
        with pytest.raises(IllegalMove):
            batch.move(target, 1.0)
    assert (batch.status, batch.lease_token) == (status, 0)


@pytest.mark.parametrize(
    ("usage", "counts"),
    [
        ({"prompt_tokens": 5, "prompt_tokens_details": {"cached_tokens": 2}}, (5, 0, 2, 0)),
        (
            {
                "input_tokens": 5,
                "output_tokens": 4,
                "output_tokens_details": {"reasoning_tokens": 3},
            },
            (5, 4, 0, 3),
        ),
        ({"prompt_tokens": "5", "completion_tokens": 2**70}, (0, 0, 0, 0)),
        ([], (0, 0, 0, 0)),
    ],
)
def test_usage_is_read_from_any_reply(usage, counts):
    assert token_counts({"usage": usage}) == counts


def test_the_report_counts_each_saved_answer_once_whatever_becomes_of_the_dispatcher(services):
    seed_batch(services, [{"model": "m"}] * 3)
    lease = lease_on(services, "a")
    answer = Answer(200, {"usage": {"prompt_tokens": 5, "completion_tokens": 2}}, "id")
    done = [ledger.Finished(taken, answer) for taken in claim(services, lease, 2)]
    for _ in range(2):
        ledger.commit(services, lease, done)
    with services.db.read() as session:
        total = impact_report(session, "1h").total
    assert (total.answers, total.input_tokens, total.output_tokens) == (2, 10, 4)
    assert total.reasons == []
