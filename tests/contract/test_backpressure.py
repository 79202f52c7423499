"""What a full job class does, through HTTP. No worker runs, so batches stay until cancelled."""

import pytest
from sqlalchemy import select, update

from app.batches.admission import admit_waiting
from app.contract.live import live_contract
from app.fleet import registry
from app.ledger.models import Batch
from tests.support.policy import As, ok, refused, remove_backend


def holding_100_tokens(when_full):
    return f"""
    classes:
      batch: {{priority: 10, limits: {{queued_tokens: 100}}, when_full: {when_full}}}
      low:
        priority: 20
        limits: {{queued_tokens: 100}}
        when_full: {{action: reject, retry_after_seconds: 9}}
    """


@pytest.fixture
def api(http):
    return As(http)


def waiting_after_a_pass(services):
    with services.db.write() as session:
        admit_waiting(session, live_contract(services).current())
        return list(session.scalars(select(Batch.id).where(~Batch.admitted).order_by(Batch.id)))


def test_reject_says_when_to_come_back_and_finished_lines_make_room(api, services):
    ok(api.apply(holding_100_tokens("{action: reject, retry_after_seconds: 7}")))
    assert "Split the file" in refused(api.submit_tokens(101), 400, "batch_too_large")
    assert ok(api.submit_tokens(80))["slackwater"]["admission"] is None

    reply = api.submit_tokens(60)
    refused(reply, 429, "queue_class_full")
    assert reply.headers["Retry-After"] == "7"
    assert len(ok(api.get("/v1/batches"))["data"]) == 1

    with services.db.write() as session:
        session.execute(update(Batch).values(total=10, completed=4, failed=1))
    ok(api.submit_tokens(60))


def test_queue_is_bounded_and_lets_batches_in_in_order(api, services):
    ok(api.apply(holding_100_tokens("{action: queue, queue_limit: 2}")))
    first, large, small = (ok(api.submit_tokens(tokens)) for tokens in (80, 500, 1))
    assert large["slackwater"]["admission"]["outcome"] == "queued"
    refused(api.submit_tokens(1), 429, "queue_class_full")
    assert waiting_after_a_pass(services) == [large["id"], small["id"]]

    api.cancel(first["id"])
    assert waiting_after_a_pass(services) == [small["id"]]
    ok(api.post(f"/slackwater/v1/batches/{large['id']}/pause"))
    assert waiting_after_a_pass(services) == []


def test_downgrade_tells_the_caller_and_then_the_lower_class_decides(api):
    ok(api.apply(holding_100_tokens("{action: downgrade, to: low}")))
    ok(api.submit_tokens(80))
    assert (
        ok(api.submit_tokens(80))["slackwater"].items()
        >= {
            "queue_class": "low",
            "admission": {
                "outcome": "downgraded",
                "requested_class": "batch",
                "message": "The queue class batch is full, so this batch runs in the class low.",
            },
        }.items()
    )
    assert api.submit_tokens(80).headers["Retry-After"] == "9"


def test_a_rerouted_batch_follows_a_rename_and_is_freed_by_a_removal(api, services):
    def bound_to():
        with services.db.read() as session:
            return session.scalar(select(Batch.backend).where(Batch.id == batch_id))

    registry.register(services.db, "spare=http://127.0.0.1:1")  # Nothing here calls it.
    ok(api.apply(holding_100_tokens("{action: reroute, to: spare}")))
    ok(api.submit_tokens(80))
    batch_id = ok(api.submit_tokens(80))["id"]
    assert bound_to() == "spare"
    registry.register(services.db, "renamed=http://127.0.0.1:1")
    assert bound_to() == "renamed"
    remove_backend(services.db, "renamed")
    assert bound_to() is None


def test_reroute_names_the_backend_and_rejects_once_that_has_gone(api, services):
    text = holding_100_tokens("{action: reroute, to: spare}")
    assert "no backend is named spare" in refused(api.apply(text), 400, "invalid_contract")
    registry.register(services.db, "spare=http://127.0.0.1:1")  # Nothing here calls it.
    ok(api.apply(text))
    ok(api.submit_tokens(80))

    told = ok(api.submit_tokens(80))["slackwater"]["admission"]
    assert told["outcome"] == "rerouted"
    assert "spare" in told["message"]
    assert ok(api.submit_tokens(20))["slackwater"]["admission"] is None

    remove_backend(services.db, "spare")
    refused(api.submit_tokens(80), 429, "queue_class_full")
