"""Deadlines and forecasts through the API, with each worker's step taken by the test."""

import dataclasses
import json
import time
from ipaddress import ip_network

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import select, update

from app.backends.models import Backend
from app.backends.repository import find_backend, list_backends, save_idle
from app.backends.status import BackendStatus
from app.fleet.discovery import discover
from app.fleet.registry import register
from app.forecast.models import Forecaster
from app.forecast.repository import debts_on, save_debts
from app.http.moments import rfc3339
from app.ledger import leases, ledger
from app.ledger.models import Batch
from app.webhooks.models import Delivery
from tests.support.history import record
from tests.support.policy import As, ok, refused
from tests.support.stack import chat_lines, free_port
from workers.tasks.forecast import forecast, forecast_if_due

pytestmark = pytest.mark.both_stacks


@pytest.fixture
def settings(settings):
    return dataclasses.replace(settings, webhook_allowed_networks=(ip_network("127.0.0.1"),))


def within(seconds):
    return rfc3339(time.time() + seconds)


def has_worked(rig, name="a"):
    """At about one line of `chat_lines` a second."""
    figures = {"answers": 3600, "input_tokens": 45 * 3600, "output_tokens": 8 * 3600}
    record(rig.services.db, name, ago=600, seconds=3600, **figures)


def seen(rig, batch_id):
    forecast(rig.services)
    return rig.batch(batch_id)["slackwater"]


def change(who, batch_id, **body):
    return who.request("PATCH", f"/slackwater/v1/batches/{batch_id}", json=body)


def gauge(rig, name):
    families = text_string_to_metric_families(rig.http.get("/metrics").text)
    [samples] = [family.samples for family in families if family.name == f"slackwater_{name}"]
    return {"/".join(sample.labels.values()): sample.value for sample in samples}


def test_a_deadline_that_is_past_ambiguous_or_beyond_the_window_is_refused(rig):
    file_id = rig.upload(chat_lines(1)).json()["id"]
    for deadline, said in {
        "2020-01-01T09:00:00Z": "has passed",
        "2999-01-01T09:00:00": "names no time zone",
        "09:00": "is not an RFC 3339 time",
        "0001-01-01T00:00:00+23:59": "has passed",
        within(2 * 86400): "Give a longer completion_window",
    }.items():
        body = {"input_file_id": file_id, "metadata": {"deadline": deadline}}
        error = rig.http.post("/v1/batches", json=body).json()["error"]
        assert (error["param"], said in error["message"]) == ("metadata.deadline", True)
    plain = rig.batch(rig.create(chat_lines(1)))
    assert plain["slackwater"]["deadline"] == plain["expires_at"]


def test_the_forecast_counts_the_queue_and_makes_a_tight_batch_urgent(rig):
    alone = rig.start(chat_lines(100))
    assert seen(rig, alone)["forecast"] is None
    has_worked(rig)
    first = seen(rig, alone)
    assert first["eta_seconds"] == pytest.approx(100, rel=0.15)
    ends = first["forecast"]
    assert ends["earliest_at"] < ends["expected_at"] < ends["latest_at"]
    assert (ends["outlook"], ends["reason"], first["warnings"]) == ("on_time", None, [])

    rig.start(chat_lines(1000))
    assert seen(rig, alone)["eta_seconds"] == pytest.approx(2 * first["eta_seconds"], rel=0.05)
    urgent = rig.start(chat_lines(100), metadata={"deadline": within(150)})
    assert seen(rig, urgent)["eta_seconds"] < 150
    opened = ledger.open_batches(rig.services.db, "a", ["test-model"])
    assert [(batch.urgent, batch.seconds_left < 150) for batch in opened] == [
        *[(False, False)] * 2,
        (True, True),
    ]


def test_a_hold_warns_once_with_its_reason_and_a_new_deadline_anew(rig):
    hook = {"name": "a", "url": f"http://127.0.0.1:{free_port()}/"}
    ok(rig.http.post("/v1/webhook_endpoints", json=hook | {"event_types": ["batch.at_risk"]}))
    patient = rig.start(chat_lines(10))
    batch_id = rig.start(chat_lines(100), metadata={"deadline": within(3600)})
    has_worked(rig)

    def events():
        forecast(rig.services)
        with rig.services.db.read() as session:
            bodies = session.scalars(select(Delivery.body).order_by(Delivery.created_at))
            return [(e["data"]["id"], e["data"]["outlook"]) for e in map(json.loads, bodies)]

    assert events() == []
    with rig.services.db.write() as session:
        find_backend(session, "a").set_stops(["hold:all"])
    assert events() == events() == [(batch_id, "at_risk")]
    ours = seen(rig, batch_id)
    assert (ours["forecast"]["expected_at"], ours["eta_seconds"]) == (None, None)
    assert "an operator has stopped" in ours["forecast"]["reason"] in ours["warnings"][0]
    assert "slackwater extend" in seen(rig, patient)["warnings"][0]
    assert gauge(rig, "tenant_batches") == {"at_risk/default": 2}
    assert gauge(rig, "backlog_engine_hours") == {"test-model": 0}

    ok(change(As(rig.http), batch_id, deadline=within(20)))
    assert events() == events() == [(batch_id, "at_risk"), (batch_id, "late")]
    assert gauge(rig, "tenant_batches") == {"at_risk/default": 1, "late/default": 1}
    actions = [entry["action"] for entry in ok(rig.http.get("/slackwater/v1/audit"))["data"]]
    assert actions[:3] == ["batch.at_risk", "batch.change", "batch.at_risk"]
    rig.act(batch_id, "cancel")
    assert seen(rig, batch_id)["forecast"] is None


def test_the_timetable_is_in_the_forecast(rig):
    batch_id = rig.start(chat_lines(100), metadata={"deadline": within(1800)})
    has_worked(rig)
    start, end = (time.strftime("%H:%M", time.gmtime(time.time() + s)) for s in (-600, 7200))
    period = {"hours": f"{start}-{end}", "hold": True}
    ok(As(rig.http).apply(json.dumps({"timetable": {"time_zone": "UTC", "periods": [period]}})))
    rig.work()
    ours = seen(rig, batch_id)
    assert ours["eta_seconds"] == pytest.approx(7270, abs=100)
    assert (ours["forecast"]["outlook"], "timetable" in ours["forecast"]["reason"]) == (
        "late",
        True,
    )


def test_an_owner_changes_deadline_window_and_class_within_the_key_and_all_or_nothing(rig):
    boss = As(rig.http).new_key("boss", operator=True)
    classes = {name: {"priority": n} for n, name in enumerate(("review", "batch", "small", "slow"))}
    classes["small"] |= {"limits": {"queued_tokens": 10}, "when_full": {"action": "reject"}}
    ok(
        boss.apply(
            json.dumps(
                {"classes": {k: v | {"priority": v["priority"] + 5} for k, v in classes.items()}}
            )
        )
    )
    owner = boss.new_key("owner", tenant="a", classes=["batch", "small", "slow"])
    batch_id = ok(owner.submit(chat_lines(5)))["id"]

    wanted = {"deadline": within(2 * 86400), "completion_window": "3d"}
    refused(change(owner, batch_id, **wanted, queue_class="review"), 403, "queue_class_not_allowed")
    refused(change(owner, batch_id, **wanted, queue_class="small"), 400, "batch_too_large")
    assert owner.batch(batch_id)["completion_window"] == "24h"
    changed = ok(change(owner, batch_id, **wanted, queue_class="slow"))
    assert rfc3339(changed["slackwater"]["deadline"]) == wanted["deadline"]
    assert (changed["completion_window"], changed["slackwater"]["queue_class"]) == ("3d", "slow")
    reset = ok(change(owner, batch_id, deadline=None))
    assert reset["slackwater"]["deadline"] == reset["expires_at"]
    owner.cancel(batch_id)
    assert change(owner, batch_id, deadline=within(60)).status_code == 409


def test_the_check_says_what_would_meet_a_deadline_and_each_remedy_does(rig):
    def check(lines=100, **body):
        prompts = [
            {"custom_id": n, "body": {"prompt": [1] * 45, "max_tokens": 8}} for n in range(lines)
        ]
        body |= {"input_file_id": rig.upload(prompts).json()["id"], "endpoint": "/v1/completions"}
        return ok(rig.http.post("/slackwater/v1/check", json=body))

    rig.add_backend()
    assert (check()["forecast"], check()["notes"][0][:11]) == (None, "No forecast")
    with rig.services.db.write() as session:
        session.execute(update(Backend).values(learned={"step_costs": [0.0, 1e-3, 5e-3]}))
    assert check()["estimated_seconds"] == pytest.approx(8.5, abs=0.1)
    has_worked(rig)
    assert (check()["estimated_seconds"], check()["remedies"]) == (pytest.approx(100, abs=3), [])

    report = check(deadline=(soon := within(60)))
    later, fewer, more = report["remedies"]
    assert (report["forecast"]["outlook"], "more replicas" in more) == ("late", True)
    assert check(deadline=later.split()[4])["forecast"]["outlook"] == "on_time"
    assert check(int(fewer.split()[2]), deadline=soon)["forecast"]["outlook"] == "on_time"


def test_the_signal_wakes_a_group_that_has_no_replica(rig):
    db = rig.services.db
    register(db, "pool=dns+http://pool.invalid:8000")
    discover(db, lambda _: [])
    unread = rig.create(chat_lines(360))
    rig.work()
    assert "no backend" in seen(rig, unread)["forecast"]["reason"]
    assert gauge(rig, "backlog_engine_hours")[""] > 0
    rig.act(unread, "cancel")

    discover(db, lambda _: ["127.0.0.1"])
    with db.read() as session:
        [replica] = list_backends(session)
    save_idle(db, replica, BackendStatus(True, "no_work", ""), models={"test-model": {}})
    has_worked(rig, replica.name)
    forecast(rig.services)
    with db.write() as session:
        session.execute(update(Backend).values(missing_since=1))
    discover(db, lambda _: [])
    assert ok(rig.http.get("/slackwater/v1/backends"))["data"] == []
    assert gauge(rig, "backlog_engine_hours") == {"test-model": 0}

    batch_id = rig.create(chat_lines(360))
    rig.work()
    assert seen(rig, batch_id)["waiting"]["code"] == "no_backend"
    for name in ("backlog_engine_hours", "late_engine_hours"):
        assert gauge(rig, name) == {"test-model": pytest.approx(0.1, rel=0.15)}


def test_workers_take_turns_and_debts_last_until_the_queue_is_empty(rig):
    db, batch_id = rig.services.db, rig.start(chat_lines(10))
    has_worked(rig)
    lease = leases.acquire(db, "a")
    save_debts(db, lease, debts := {("batch", "default"): 500.0})
    leases.release(db, lease)

    def after_a_turn(due_at):
        with db.write() as session:
            session.execute(update(Forecaster).values(due_at=due_at))
        forecast_if_due(rig.services)
        with db.read() as session:
            return bool(rig.batch(batch_id)["slackwater"]["forecast"]), debts_on(
                session, [lease.backend]
            )

    assert after_a_turn(time.time() + 60) == (False, debts)
    assert after_a_turn(0) == (True, debts)
    rig.act(batch_id, "cancel")
    assert after_a_turn(0) == (False, {})


def test_of_a_long_queue_a_dispatcher_sees_each_tenants_front_and_what_it_has_begun(
    rig, monkeypatch
):
    monkeypatch.setattr(ledger, "_MOST_OPEN_LANES", 2)
    ids = [rig.start(chat_lines(1), completion_window=f"{days}d") for days in (4, 2, 3, 9)]
    with rig.services.db.write() as session:
        session.execute(update(Batch).where(Batch.id == ids[3]).values(tenant="other"))

    def shown(**options):
        opened = ledger.open_batches(rig.services.db, "a", ["test-model"], **options)
        return [ids.index(batch.id) for batch in opened]

    assert (shown(), shown(begun=[1]), shown(by_arrival=["batch"])) == ([1, 3], [0, 1, 3], [0, 1])
    rig.claim()
    assert shown() == [2, 3]
