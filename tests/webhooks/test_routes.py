import openai
import pytest

from app.webhooks import endpoints
from app.webhooks.events import EVENT_TYPES

URL = "https://receiver.test/hook"


def create(client, **fields):
    return client.webhooks.create(
        **{"name": "mine", "url": URL, "event_types": ["batch.failed"]} | fields
    )


def test_life_of_an_endpoint(client):
    made = create(client)
    assert made.signing_secret.endswith(made.signing_secret_hint[-4:])
    changed = client.webhooks.update(made.id, event_types=["batch.expired"])
    assert (changed.url, changed.event_types) == (URL, ["batch.expired"])
    assert client.webhooks.retrieve(made.id) == changed
    assert made.signing_secret not in changed.to_json()
    assert client.webhooks.delete(made.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.webhooks.retrieve(made.id)


def test_lists(client):
    ids = [create(client).id for _ in range(5)]
    assert [each.id for each in client.webhooks.list(limit=2)] == ids[::-1]
    assert client.webhooks.event_types.list().data == list(EVENT_TYPES)


@pytest.mark.parametrize(
    "fields",
    [
        {"url": "http://127.0.0.2/"},
        {"url": "hook"},
        {"event_types": ["video.failed"]},
        {"name": ""},
    ],
)
def test_bad_fields_are_named(client, fields):
    made = create(client)
    for call in (
        lambda: create(client, **fields),
        lambda: client.webhooks.update(made.id, **fields),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            call()
        assert refusal.value.param.startswith(*fields)


def test_the_number_of_endpoints_is_bounded(client, monkeypatch):
    monkeypatch.setattr(endpoints, "MAX_ENDPOINTS", 1)
    create(client)
    with pytest.raises(openai.BadRequestError, match="Delete one"):
        create(client)


def test_a_trial_reports_the_status_or_the_cause(client, receiver):
    receiver.status = 418
    hook = create(client, url=receiver.url)
    assert client.webhooks.test(hook.id, event_type="batch.failed").status_code == 418
    for url, cause in (
        ("https://unknown.test/", "name is not known"),
        (receiver.url.replace("http", "https"), "TLS"),
    ):
        client.webhooks.update(hook.id, url=url)
        with pytest.raises(openai.BadRequestError, match=cause):
            client.webhooks.test(hook.id, event_type="batch.failed")
