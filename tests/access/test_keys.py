import dataclasses
import gzip
import json

import pytest
from fastapi.testclient import TestClient

from app.access.auth import ListenRefused, check_listen
from app.access.key_lookup import KeyRing
from app.access.local import foreign_cause
from app.access.peers import IN_PROCESS
from app.access.rate import CallRates
from app.backends.repository import list_backends, save_models
from app.contract.live import live_contract
from app.contract.permissions import class_at_gateway
from app.fleet.registry import register
from app.http.errors import Unauthenticated
from app.main import create_app
from tests.support.policy import CONTRACT, KEYS, As, ok, refused
from workers.tasks.ingest import ingest

FROM_THE_ENVIRONMENT = "a-long-enough-operator-secret"


@pytest.fixture
def boss(http):
    return As(http).new_key("boss", operator=True)


def with_operator_key(services, secret):
    settings = dataclasses.replace(services.settings, operator_key=secret)
    return dataclasses.replace(services, settings=settings)


def test_a_secret_is_shown_once_and_never_stored(boss, services):
    user = boss.new_key("etl", tenant="data")
    assert user.secret not in boss.get(KEYS).text + boss.get("/slackwater/v1/audit").text
    stored = b"".join(path.read_bytes() for path in services.settings.data_dir.glob("*.db*"))
    assert b"etl" in stored
    assert user.secret.encode() not in stored


def test_the_operator_cannot_be_locked_out(http):
    refused(As(http).post(KEYS, name="etl"), 409, "operator_key_required")
    boss = As(http).new_key("boss", operator=True)
    refused(boss.post(KEYS, name="boss"), 409, "name_taken")
    refused(boss.post(f"{KEYS}/boss/revoke"), 409, "operator_key_required")
    heir = boss.new_key("heir", operator=True)
    ok(heir.post(f"{KEYS}/boss/revoke"))
    refused(boss.get(KEYS), 401, "invalid_api_key")


def test_the_environments_key_closes_the_service_and_revoking_does_not_reopen_it(services, http):
    keyed = TestClient(create_app(with_operator_key(services, FROM_THE_ENVIRONMENT)))
    refused(As(keyed).get("/v1/files"), 401, "invalid_api_key")
    boss = As(keyed, FROM_THE_ENVIRONMENT)
    boss.new_key("etl")
    ok(boss.post(f"{KEYS}/etl/revoke"))
    refused(As(http).get("/v1/files"), 401, "invalid_api_key")


def test_the_gateways_copy_follows_revocation(boss, services):
    ring, bot = KeyRing(services.db, None), boss.new_key("bot", gateway_class="agent")
    ring.refresh()
    caller = ring.caller_of(IN_PROCESS, bot.headers)
    assert (ring.is_open, class_at_gateway(live_contract(services).current(), caller)) == (
        False,
        "agent",
    )
    ok(boss.post(f"{KEYS}/bot/revoke"))
    ring.refresh()
    with pytest.raises(Unauthenticated):
        ring.caller_of(IN_PROCESS, bot.headers)


def test_an_unknown_or_forbidden_class_is_refused_with_the_allowed_ones(boss):
    assert "review, batch" in refused(
        boss.post(KEYS, name="a", classes=["agent"]), 400, "unknown_queue_class"
    )
    ok(
        boss.apply(
            "classes: {vip: {priority: 1, tenants: [a]}, batch: {priority: 2}, low: {priority: 3}}"
        )
    )
    user, humble = (
        boss.new_key("b", tenant="b"),
        boss.new_key("a", tenant="a", classes=["vip", "low"]),
    )
    for who, wanted, status, code, allowed in (
        (user, "urgent", 400, "unknown_queue_class", "batch, low."),
        (user, "vip", 403, "queue_class_not_allowed", "batch, low."),
        (humble, "batch", 403, "queue_class_not_allowed", "vip, low."),
    ):
        assert refused(who.submit_tokens(1, wanted), status, code).endswith(allowed)
    assert ok(humble.submit_tokens(1))["slackwater"]["queue_class"] == "low"


def test_quotas_count_all_that_the_tenant_has(boss):
    colleague = boss.new_key("colleague", tenant="a")
    few = boss.new_key("few", tenant="a", quotas={"open_batches": 1})
    small = boss.new_key("small", tenant="a", quotas={"queued_tokens": 100})
    ok(boss.submit_tokens(500))
    batch = ok(colleague.submit_tokens(60))
    refused(few.submit_tokens(1), 429, "quota_exceeded")
    refused(small.submit_tokens(60), 429, "quota_exceeded")
    refused(small.submit_tokens(101), 403, "quota_exceeded")
    colleague.cancel(batch["id"])
    ok(few.submit_tokens(1))
    ok(small.submit_tokens(60))


def test_deleting_a_file_frees_its_part_of_the_storage_quota(boss):
    user = boss.new_key("user", tenant="a", quotas={"stored_bytes": 100})
    file = ok(user.upload(b"x" * 60))
    assert user.upload(b"x" * 60).status_code in (403, 413)
    parts = {"bytes": 60, "filename": "a", "mime_type": "text/plain", "purpose": "batch"}
    refused(user.post("/v1/uploads", **parts), 403, "quota_exceeded")
    ok(user.request("DELETE", f"/v1/files/{file['id']}"))
    ok(user.upload(b"x" * 100))


def test_submissions_downloads_and_operator_actions_are_audited(boss):
    user = boss.new_key("user", tenant="a")
    batch = ok(user.submit_tokens(1))
    user.get(f"/v1/files/{batch['input_file_id']}/content")
    ok(boss.apply("default_class: review"))
    ok(boss.post(f"{CONTRACT}/rollback", base_version=1))
    entries = ok(boss.get("/slackwater/v1/audit"))["data"]
    assert [(entry["actor"], entry["action"]) for entry in reversed(entries)] == [
        ("local", "key.create"),
        ("boss", "key.create"),
        ("user", "file.upload"),
        ("user", "batch.create"),
        ("user", "file.download"),
        ("boss", "contract.apply"),
        ("boss", "contract.rollback"),
    ]
    page = ok(boss.get("/slackwater/v1/audit", tenant="a", after=entries[2]["id"], limit=1))
    assert ([entry["target"] for entry in page["data"]], page["has_more"]) == ([batch["id"]], True)


def test_without_keys_only_loopback_may_be_listened_on(services, http):
    """The check only reads the name. Nothing is bound."""
    for host in ("127.0.0.1", "127.8.8.8", "::1", "localhost"):
        check_listen(services, host)
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "localhost.example.test"):
        with pytest.raises(ListenRefused, match="loopback only"):
            check_listen(services, host)
    with pytest.raises(ListenRefused, match="16 characters"):
        check_listen(with_operator_key(services, "short"), "0.0.0.0")
    check_listen(with_operator_key(services, FROM_THE_ENVIRONMENT), "0.0.0.0")
    As(http).new_key("boss", operator=True)
    check_listen(services, "0.0.0.0")


@pytest.mark.parametrize(
    ("peer", "host", "origin", "foreign"),
    [
        ("127.0.0.1", "localhost:8080", None, None),
        ("::ffff:127.0.0.1", "127.0.0.1:8080", "http://127.0.0.1:8080", None),
        ("::1", "[::1]:8080", None, None),
        ("192.0.2.1", "localhost", None, "another machine"),
        ("127.0.0.1", None, None, "Host"),
        ("127.0.0.1", "127.0.0.1.example.test", None, "Host"),
        ("127.0.0.1", "example.test@localhost", None, "Host"),
        ("127.0.0.1", "example.test:8080", "http://example.test:8080", "Host"),
        ("127.0.0.1", "localhost:8080", "http://localhost:3000", "Origin"),
        ("127.0.0.1", "localhost:8080", "null", "Origin"),
    ],
)
def test_what_counts_as_foreign(peer, host, origin, foreign):
    cause = foreign_cause(peer, host, origin)
    assert cause is None if foreign is None else foreign in cause


def test_a_web_page_cannot_drive_a_service_without_keys(http):
    foreign = [{"Origin": "https://example.test"}, {"Host": "example.test"}]
    for headers in foreign:
        reply = http.post(KEYS, json={"name": "page", "operator": True}, headers=headers)
        refused(reply, 403, "foreign_request")
    boss = As(http).new_key("boss", operator=True)
    for headers in foreign:
        assert len(ok(http.get(KEYS, headers=headers | boss.headers))["data"]) == 1


def test_a_key_that_calls_too_often_is_told_to_wait_and_others_are_not(boss, http):
    user, now = boss.new_key("user"), 0
    http.app.state.call_rates = CallRates(per_minute=2, clock=lambda: now)
    ok(user.get("/v1/files"))
    ok(user.get("/v1/batches"))
    refused(reply := user.get("/v1/files"), 429, "rate_limit_exceeded")
    ok(boss.get("/v1/files"))
    now += int(reply.headers["Retry-After"])
    ok(user.get("/v1/files"))


@pytest.mark.parametrize("quotas", [{"stored_bytes": 30_000}, {"queued_tokens": 7_500}])
def test_quotas_count_a_file_as_it_is_unpacked(boss, services, quotas):
    user = boss.new_key("user", tenant="a", quotas=quotas)
    register(services.db, "a=http://a.invalid")
    with services.db.read() as session:
        [backend] = list_backends(session)
    save_models(services.db, backend, {"m": {}})
    line = {"custom_id": "a", "body": {"model": "m", "prompt": "x" * 20_000}}
    file = ok(user.upload(gzip.compress(json.dumps(line).encode())))

    def validated():
        wanted = {"input_file_id": file["id"], "completion_window": "24h"}
        batch = ok(user.post("/v1/batches", endpoint="/v1/completions", **wanted))
        ingest(services, batch["id"], lambda: False)
        return ok(user.get(f"/v1/batches/{batch['id']}"))

    assert validated()["status"] == "in_progress"
    assert [error["code"] for error in validated()["errors"]["data"]] == ["quota_exceeded"]
