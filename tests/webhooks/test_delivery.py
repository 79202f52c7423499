"""From the end of a batch to a receiver that checks with the `openai` client."""

import dataclasses
import time

import openai
import pytest
from sqlalchemy import select, update

from app.webhooks import outbox, sending
from app.webhooks.events import EVENT_TYPES
from app.webhooks.models import Delivery, WebhookEndpoint
from tests.support.batch_files import CHAT, jsonl, row
from tests.support.engine import SimEngine
from tests.support.stack import Stack, wait_until
from workers.tasks.notify import notify


@pytest.fixture
def hook(client, receiver):
    return client.webhooks.create(name="mine", url=receiver.url, event_types=["batch.completed"])


def end_batch(services, tenant="default", status="completed"):
    with services.db.write() as session:
        outbox.announce(session, tenant=tenant, batch_id="batch_1", status=status)


def waiting(services):
    with services.db.read() as session:
        return session.scalars(select(Delivery)).all()


def let_time_pass(services, seconds):
    with services.db.write() as session:
        earlier = {"due_at": Delivery.due_at - seconds, "created_at": Delivery.created_at - seconds}
        session.execute(update(Delivery).values(earlier))


def verifies(client, delivery, secret):
    try:
        return client.webhooks.unwrap(*delivery, secret=secret)
    except openai.InvalidWebhookSignatureError:
        return None


def test_each_ending_of_a_real_batch_is_announced(tmp_path, receiver):
    flags = ("--webhook-allow", "127.0.0.1/32")
    with SimEngine() as engine, Stack(tmp_path, engine.url, *flags) as stack:
        client = stack.openai
        # A batch that will expire may first be announced as at risk, which is no ending.
        endings = [event for event in EVENT_TYPES if event != "batch.at_risk"]
        hook = client.webhooks.create(name="endings", url=receiver.url, event_types=endings)

        def submit(content, window="24h"):
            file = client.files.create(file=content, purpose="batch")
            return client.batches.create(
                input_file_id=file.id, endpoint=CHAT, completion_window=window
            ).id

        good = jsonl(row("a", max_tokens=2))
        expected = {submit(good): "batch.completed", submit(b"null"): "batch.failed"}
        wait_until(lambda: len(receiver.deliveries) >= 2)
        engine.hang = True
        expected[client.batches.cancel(submit(good)).id] = "batch.cancelled"
        expected[submit(good, "1s")] = "batch.expired"
        wait_until(lambda: len(receiver.deliveries) >= 4)
    events = [verifies(client, delivery, hook.signing_secret) for delivery in receiver.deliveries]
    assert {event.data.id: event.type for event in events} == expected
    for event in events:
        type(event).model_validate(event.to_dict(), strict=True)


def test_only_the_tenants_chosen_events_go_out_and_only_if_committed(services, hook):
    end_batch(services, tenant="another")
    end_batch(services, status="failed")
    with pytest.raises(RuntimeError), services.db.write() as session:
        outbox.announce(session, tenant="default", batch_id="batch_1", status="completed")
        raise RuntimeError
    assert waiting(services) == []


@pytest.mark.parametrize("status", [500, 404, 307, None])
def test_a_failure_is_retried_later_under_the_same_id(services, client, hook, receiver, status):
    receiver.status = status
    end_batch(services)
    notify(services)
    notify(services)
    assert len(receiver.deliveries) == 1  # not at once, and no redirect followed

    receiver.status = 204
    let_time_pass(services, 60)
    notify(services)
    first, second = receiver.deliveries
    assert (first[0], first[1]["webhook-id"]) == (second[0], second[1]["webhook-id"])
    assert verifies(client, second, hook.signing_secret).data.id == "batch_1"
    assert waiting(services) == []


def test_a_late_attempt_is_signed_anew_and_the_last_is_after_three_days(
    services, client, hook, receiver
):
    receiver.status = 500
    end_batch(services)
    for hours, left in ((71, 1), (2, 0)):
        let_time_pass(services, hours * 3600)
        notify(services)
        assert verifies(client, receiver.deliveries[-1], hook.signing_secret)
        assert len(waiting(services)) == left


def test_a_worker_that_dies_with_a_claim_loses_nothing(services, hook, receiver):
    end_batch(services)
    with services.db.write() as session:
        assert len(outbox.claim(session, 10)) == 1
        assert not outbox.any_due(session)
    let_time_pass(services, 60)
    notify(services)
    assert len(receiver.deliveries) == 1


def test_a_receiver_that_hangs_is_left(client, hook, receiver, monkeypatch):
    monkeypatch.setattr(sending, "TIMEOUT_SECONDS", 0.1)
    receiver.answers.clear()
    with pytest.raises(openai.BadRequestError, match="did not answer"):
        client.webhooks.test(hook.id, event_type="batch.completed")


@pytest.mark.parametrize("host", ["127.0.0.1", "receiver.test"])
def test_the_guard_is_on_the_connection(services, client, receiver, host, caplog):
    url = receiver.url.replace("127.0.0.1", host)
    client.webhooks.create(name="mine", url=url, event_types=["batch.completed"])
    end_batch(services)
    closed = dataclasses.replace(services.settings, webhook_allowed_networks=())
    notify(dataclasses.replace(services, settings=closed))
    assert receiver.connections == 0
    assert "--webhook-allow" in caplog.text

    let_time_pass(services, 60)
    notify(services)
    assert len(receiver.deliveries) == 1


def test_rotation(services, client, hook, receiver):
    def accepted_by(*secrets):
        assert client.webhooks.test(hook.id, event_type="batch.failed").status_code == 200
        return [bool(verifies(client, receiver.deliveries[-1], secret)) for secret in secrets]

    first = hook.signing_secret
    second = client.webhooks.rotate_secret(hook.id).signing_secret
    assert accepted_by(first, second) == [False, True]
    third = client.webhooks.rotate_secret(hook.id, keep_old_secret_active_for_24_hours=True)
    assert accepted_by(second, third.signing_secret) == [True, True]
    with services.db.write() as session:
        session.execute(update(WebhookEndpoint).values(old_secret_expires_at=time.time() - 1))
    assert accepted_by(second, third.signing_secret) == [False, True]


def test_deleting_an_endpoint_drops_what_waits(services, client, hook):
    end_batch(services)
    assert len(waiting(services)) == 1
    client.webhooks.delete(hook.id)
    assert waiting(services) == []
