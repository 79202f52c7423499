"""What an operator can do to any tenant's batches, and what each tenant is shown."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.policy import As, chat_line, ok, refused

pytestmark = pytest.mark.both_stacks

ALL, OURS = "/slackwater/v1/tenants/batches", "/slackwater/v1/batches"
USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


@pytest.fixture
def people(rig):
    rig.add_backend()
    boss = As(rig.http).new_key("boss", operator=True)
    return boss, boss.new_key("ann", tenant="a"), boss.new_key("bob", tenant="b")


def start(rig, owner, count=3):
    lines = [chat_line(n, "private") | {"custom_id": f"private{n}"} for n in range(count)]
    file_id = ok(owner.upload(lines))["id"]
    made = ok(owner.post("/v1/batches", input_file_id=file_id, metadata={"private": "private"}))
    rig.work()
    return made["id"]


def test_an_operator_sees_every_tenants_batches_and_nothing_that_they_hold(rig, people):
    boss, ann, bob = people
    first, second = start(rig, ann), start(rig, bob)
    rig.answer(rig.claim(1), 400, error={"message": "private"})
    listed = boss.get(ALL)
    assert [(batch["id"], batch["tenant"]) for batch in ok(listed)["data"]] == [
        (second, "b"),
        (first, "a"),
    ]
    assert [batch["id"] for batch in ok(boss.get(ALL, tenant="a"))["data"]] == [first]
    assert "private" in ann.get(f"/v1/batches/{first}").text
    assert "private" not in listed.text + boss.get(f"{ALL}/{first}").text
    refused(boss.get(f"{OURS}/{first}/results"), 404, "not_found")
    entries = ok(boss.get("/slackwater/v1/audit"))["data"]
    assert [entry["action"] for entry in entries].count("tenants.read") == 1


def test_each_ends_only_its_own_pause_and_the_owner_learns_who_cancelled(rig, people):
    boss, ann, _ = people
    batch_id = start(rig, ann)
    ok(boss.post(f"{ALL}/{batch_id}/pause"))
    assert rig.claim() == []
    assert "operator" in refused(ann.post(f"{OURS}/{batch_id}/resume"), 409, "conflict")
    assert ann.batch(batch_id)["slackwater"]["waiting"]["message"] == "paused by an operator"

    ok(ann.post(f"{OURS}/{batch_id}/pause"))
    assert ok(boss.post(f"{ALL}/{batch_id}/resume"))["slackwater"]["paused_by"] == ["owner"]
    assert rig.claim() == []
    ok(ann.post(f"{OURS}/{batch_id}/resume"))
    rig.answer(rig.claim(1))

    ok(boss.post(f"{ALL}/{batch_id}/cancel"))
    rig.work()
    ours = ann.batch(batch_id)["slackwater"]
    assert (ours["warnings"], ours["not_run"]) == (["An operator cancelled this batch."], 2)
    entries = ok(boss.get("/slackwater/v1/audit", tenant="a"))["data"]
    by_boss = [entry["action"] for entry in entries if entry["actor"] == "boss"]
    assert by_boss == ["tenants.cancel", "tenants.resume", "tenants.pause"]


def test_the_report_and_the_metrics_go_by_tenant_and_a_tenant_sees_only_its_own(rig, people):
    boss, ann, bob = people
    start(rig, ann, 3)
    start(rig, bob, 2)
    rig.answer(rig.claim(2), **USAGE)

    def tokens(who):
        report = ok(who.get("/slackwater/v1/report"))
        by_tenant = {row["tenant"]: row["input_tokens"] for row in report["tenants"]}
        return by_tenant, report["total"]["input_tokens"], len(report["backends"])

    def series(who):
        families = text_string_to_metric_families(who.get("/metrics").text)
        samples = (
            sample for family in families for sample in family.samples if "tenant" in sample.labels
        )
        return {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}

    assert (tokens(boss), tokens(ann)) == (({"a": 14, "b": 14}, 28, 1), ({"a": 14}, 14, 0))
    assert series(ann) == {
        ("slackwater_tenant_requests_total", "a", "answered"): 2,
        ("slackwater_tenant_requests_total", "a", "failed"): 0,
        ("slackwater_tenant_tokens_total", "a", "input"): 14,
        ("slackwater_tenant_tokens_total", "a", "output"): 6,
        ("slackwater_tenant_queued_requests", "a"): 1,
    }
    assert series(boss) == series(ann) | series(bob)
