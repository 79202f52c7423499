import dataclasses
import re
import socket
from contextlib import closing
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from app.backends import slots
from app.backends.repository import save_idle
from app.backends.status import BackendStatus
from app.fleet import registry
from app.history import store
from app.infra.services import Services
from app.main import create_app
from tests.support.history import chat, record
from tests.support.policy import As, ok, remove_backend

LOCAL = {"base_url": "http://127.0.0.1", "client": ("127.0.0.1", 1)}


def scrape(client):
    """Values by name and label values."""
    return {
        (sample.name.removeprefix("slackwater_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
    }


def add_backend(db, name, reachable=True):
    backend = registry.register(db, f"{name}=http://{name}.invalid")
    save_idle(db, backend, BackendStatus(reachable, "no_work", "idle"))


@pytest.mark.both_stacks
def test_another_process_reports_the_same_and_thinning_lowers_no_counter(http, services):
    add_backend(services.db, "a")
    record(services.db, ago=500 * 86400, output_tokens=70)
    record(services.db, reason="chat_active", output_tokens=30, **chat(10, 0.2, 0.02))
    ok(As(http).submit_tokens(1000, "review"))
    ok(http.post("/slackwater/v1/hold"))
    found = scrape(http)
    assert found["output_tokens_total", "a"] == 100
    assert found["backend_seconds_total", "a", "chat_active"] == 10
    assert found["chat_ttft_seconds_sum", "a", "batch"] == pytest.approx(2)
    assert found["chat_ttft_seconds_count", "a", "none"] == 0
    assert (found["queued_batches", "review"], found["queued_batches", "batch"]) == (1, 0)
    assert (found["queued_tokens", "review"], found["batches", "validating"]) == (1000, 1)
    assert (found["backend_up", "a"], found["backend_held", "a"]) == (1, 1)

    store.thin(services.db)
    with closing(Services.open(services.settings)) as other:
        assert scrape(TestClient(create_app(other), **LOCAL)) == found


@pytest.mark.both_stacks
def test_percentiles_are_recent_the_histogram_is_for_ever_and_both_need_the_plugin(http, services):
    add_backend(services.db, "a")
    add_backend(services.db, "outside")
    record(services.db, "outside", **chat(10, 0.2, 0.02))
    record(services.db, ago=3600, timed={"ttft": [99] * 50})
    record(services.db, timed={"ttft": [0.1] * 9 + [0.4]})
    found = scrape(http)
    assert {key[1:]: value for key, value in found.items() if "percentile" in key[0]} == {
        ("a", "batch", "50"): pytest.approx(0.1, rel=0.1),
        ("a", "batch", "95"): pytest.approx(0.4, rel=0.1),
    }
    name = "chat_ttft_measured_seconds_bucket"
    assert [found[name, "a", edge, "batch"] for edge in ("0.128", "32.8", "+Inf")] == [9, 10, 60]
    assert {key[1] for key in found if key[0] == name} == {"a"}


def test_users_add_no_series_but_their_tenants_and_see_only_their_own(http, services):
    add_backend(services.db, "a")
    boss = As(http).new_key("boss", operator=True)
    before = scrape(boss).keys()
    users = [boss.new_key(f"user-{n}", tenant=f"tenant-{n}") for n in range(3)]
    for user in users:
        ok(user.submit_tokens(10))
        user.get(f"/no/such/page/{user.secret}")
    assert scrape(boss).keys() ^ before == {
        ("tenant_queued_requests", f"tenant-{n}") for n in range(3)
    }
    assert scrape(users[0]).keys() == {("tenant_queued_requests", "tenant-0")}
    assert http.get("/metrics").status_code == 401


def test_a_removed_backend_leaves_no_series(http, services):
    add_backend(services.db, "gone")
    record(services.db, "gone", answers=1, timed={"ttft": [0.1]})
    assert ("answers_total", "gone") in scrape(http)
    remove_backend(services.db, "gone")
    assert not any("gone" in key for key in scrape(http))


def test_the_manual_lists_every_metric(http):
    served = re.findall(r"^# TYPE slackwater_(\w+)", http.get("/metrics").text, re.M)
    manual = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text()
    assert served and [name for name in served if f"`{name}`" not in manual] == []


def test_readiness_names_the_parts_that_work_would_wait_for(settings):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"redis://127.0.0.1:{deaf.getsockname()[1]}"
        with closing(Services.open(dataclasses.replace(settings, redis_url=url))) as services:
            http = TestClient(create_app(services), **LOCAL)
            add_backend(services.db, "a", reachable=False)
            assert ok(http.get("/readyz"))["down"] == ["backends", "broker", "workers"]
            add_backend(services.db, "b")
            slots.announce(services.db, "worker", 2)
            assert ok(http.get("/readyz"))["down"] == ["broker"]
            assert scrape(http)["part_up", "broker"] == 0
