"""Walks the OpenAPI document, so that a new route is covered, or fails here until it is."""

import dataclasses
import ipaddress
import re
import socket

import pytest

from tests.support.policy import As, chat_line, ok

PUBLIC = {"/healthz", "/readyz"}
OPERATOR_AREAS = ("contract", "keys", "audit", "backends", "hold", "release", "tenants", "suspects")
OPERATOR_AREAS += ("proofs",)


@pytest.fixture
def settings(settings):
    loopback = (ipaddress.ip_network("127.0.0.1/32"),)
    return dataclasses.replace(settings, webhook_allowed_networks=loopback)


@pytest.fixture
def receiver():
    """A port of our own for the webhook to name. Nothing should ever call it."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/"


def operations(http):
    for path, methods in ok(http.get("/openapi.json"))["paths"].items():
        for method, operation in methods.items():
            if path not in PUBLIC:
                yield method.upper(), path, operation


def is_for_operators(path):
    return path.startswith(tuple(f"/slackwater/v1/{area}" for area in OPERATOR_AREAS))


def test_every_route_with_no_key_a_plain_key_and_another_tenants_key(http, receiver):
    boss = As(http).new_key("boss", operator=True)
    owner, stranger = boss.new_key("owner", tenant="a"), boss.new_key("stranger", tenant="b")
    revoked = boss.new_key("revoked", tenant="a", operator=True)
    ok(boss.post("/slackwater/v1/keys/revoked/revoke"))

    file_id = ok(owner.upload([chat_line(0)]))["id"]
    batch = {"input_file_id": file_id, "completion_window": "48h"}
    upload = {"bytes": 1, "filename": "a", "mime_type": "text/plain", "purpose": "batch"}
    webhook = {"name": "a", "url": receiver, "event_types": ["batch.completed"]}
    ids = {
        "file_id": file_id,
        "batch_id": ok(owner.post("/v1/batches", **batch, slackwater={"name": "mine"}))["id"],
        "upload_id": ok(owner.post("/v1/uploads", **upload))["id"],
        "webhook_id": ok(owner.post("/v1/webhook_endpoints", **webhook))["id"],
        "key": "owner",
        "proof_id": "none",
    }
    bodies = {
        "/v1/batches": batch,
        "/slackwater/v1/check": {"input_file_id": file_id},
        "/slackwater/v1/batches/{batch_id}/extend": {"completion_window": "72h"},
        "/v1/uploads/{upload_id}/complete": {"part_ids": ["part_1"]},
        "/v1/webhook_endpoints/{webhook_id}/test": {"event_type": "batch.completed"},
    }
    before = ok(boss.get("/slackwater/v1/audit"))

    def call(who, method, path, **replaced):
        body = bodies.get(path, {}) if method in ("POST", "PATCH") else None
        url = path.format(**ids | replaced)
        return who.request(method, url, json=body, params={"name": "mine"})

    walked = list(operations(http))
    assert len(walked) > 35
    for method, path, operation in walked:
        route = f"{method} {path}"
        assert operation.get("security"), route
        for nobody in (As(http), As(http, "sw-wrong"), revoked):
            assert call(nobody, method, path).status_code == 401, route
        if is_for_operators(path):
            assert call(owner, method, path).status_code == 403, route
            continue
        for other in (stranger, boss):
            reply = call(other, method, path)
            if "{" in path or (method == "POST" and path in bodies):
                assert reply.status_code == 404, route
                if "{" in path:
                    # Exactly as for an id that does not exist.
                    missing = call(owner, method, path, **dict.fromkeys(ids, "x"))
                    assert re.sub("|".join(ids.values()), "x", reply.text) == missing.text, route
            elif method == "GET":
                assert reply.status_code == 200, route
                assert not any(id in reply.text for id in ids.values()), route
        if method == "GET":
            assert call(owner, method, path).status_code == 200, route

    entries = ok(boss.get("/slackwater/v1/audit"))["data"]
    assert {entry["action"] for entry in entries[: -len(before["data"])]} == {"file.download"}
