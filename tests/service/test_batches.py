"""A batch from upload to deletion, through the API, with the workers' steps taken by hand."""

import gzip
from dataclasses import replace

import pytest
from openai.types import Batch as OpenAIBatch
from sqlalchemy import func, select, update

from app.backends.repository import save_idle
from app.backends.status import BackendStatus
from app.fleet import registry
from app.ledger import leases
from app.ledger.models import Batch, Request
from tests.support.stack import chat_lines, jsonl

pytestmark = pytest.mark.both_stacks


@pytest.fixture
def settings(settings):
    return replace(settings, model_aliases={"gpt-4o-mini": "test-model"})


def ids(lines):
    return [line["custom_id"] for line in lines]


def age(services, seconds):
    times = (Batch.created_at, Batch.expires_at, Batch.in_progress_at, Batch.recent_results_at)
    with services.db.write() as session:
        session.execute(update(Batch).values({time: time - seconds for time in times}))


def test_each_request_ends_in_one_line_of_one_file(rig):
    batch_id = rig.create(chat_lines(5), metadata={"queue_class": "background", "run": 7})
    seen = [rig.batch(batch_id)]
    rig.add_backend()
    rig.work()
    seen.append(rig.batch(batch_id))
    claims = rig.claim()
    usage = {"prompt_tokens": 7, "completion_tokens": 3}
    rig.answer([claims[4], claims[0]], choices=[{"text": "a\u2028b\x85\u2029"}], usage=usage)
    rig.answer([claims[3]], 400, error={"message": "It has 9000 tokens \ud800"})
    rig.answer([claims[1]], 400, error={"message": "It has 12 tokens \ud800"})
    rig.answer([claims[2]], choices=[{"finish_reason": "length"}])
    seen.append(rig.batch(batch_id))
    rig.work()
    seen.append(batch := rig.batch(batch_id))

    statuses = [OpenAIBatch.model_validate(batch, strict=True).status for batch in seen]
    assert statuses == ["validating", "in_progress", "finalizing", "completed"]
    assert batch["request_counts"] == {"total": 5, "completed": 3, "failed": 2}
    assert (batch["usage"]["input_tokens"], batch["usage"]["total_tokens"]) == (14, 20)
    assert batch["metadata"] == {"queue_class": "background", "run": "7"}
    ours = batch["slackwater"]
    assert (ours["queue_class"], ours["truncated"]) == ("background", 1)
    assert [(group["count"], group["custom_id"]) for group in ours["common_errors"]] == [(2, "r3")]
    output, errors = rig.lines(batch["output_file_id"]), rig.lines(batch["error_file_id"])
    assert (ids(output), ids(errors)) == (["r0", "r2", "r4"], ["r1", "r3"])
    assert output[0]["response"]["body"]["choices"] == [{"text": "a\u2028b\x85\u2029"}]
    assert (errors[0]["response"]["status_code"], errors[0]["error"]) == (400, None)


def test_a_batch_in_which_all_fails_is_completed_and_says_so(rig):
    batch_id = rig.start(chat_lines(2))
    rig.answer(rig.claim(), 400, error={"message": "no"})
    rig.work()
    batch = rig.batch(batch_id)
    assert (batch["status"], batch["output_file_id"]) == ("completed", None)
    assert batch["slackwater"]["warnings"] == ["Every request failed."]


def test_bad_lines_fail_the_batch_even_while_no_model_is_known(rig):
    batch_id = rig.create(jsonl(chat_lines(1)) + b"\n" + b"{oops}\n" * 120)
    rig.work()
    batch = rig.batch(batch_id)
    assert OpenAIBatch.model_validate(batch).status == "failed"
    assert [error["line"] for error in batch["errors"]["data"][:100]] == list(range(3, 103))
    assert batch["slackwater"]["validation_errors"] == 120
    assert rig.results(batch_id).json()["done"]


def test_a_batch_waits_for_a_list_of_models_and_fails_if_its_own_is_missing(rig, services):
    backend = registry.register(services.db, "a=http://a.invalid")
    save_idle(services.db, backend, BackendStatus(False, "backend_down", "it is down"))
    batch_id = rig.create(chat_lines(1, model="nope"))
    rig.work()
    assert "a: it is down" in rig.batch(batch_id)["slackwater"]["waiting"]["message"]
    rig.add_backend("big", "small")
    rig.work()
    [error] = rig.batch(batch_id)["errors"]["data"]
    assert (error["code"], error["line"]) == ("model_not_found", 1)
    assert "big, small" in error["message"]


def test_aliases_missing_models_compression_and_no_endpoint(rig):
    bodies = [{"model": "gpt-4o-mini", "input": "a"}, {"input": "b", "dimensions": 2**70}]
    lines = [
        {"custom_id": f"\0{n}", "url": "/v1/embeddings", "body": b} for n, b in enumerate(bodies)
    ]
    batch = rig.batch(rig.start(gzip.compress(jsonl(lines))))
    assert (batch["endpoint"], batch["model"]) == ("/v1/embeddings", "test-model")
    assert [(claim.custom_id, claim.body) for claim in rig.claim()] == [
        ("\x000", {"model": "test-model", "input": "a"}),
        ("\x001", {"model": "test-model", "input": "b", "dimensions": 2**70}),
    ]


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_stopped_batch_keeps_what_finished_even_at_the_last_moment(rig, services, ending):
    batch_id = rig.start(chat_lines(4))
    claims = rig.claim(3)
    rig.answer(claims[:1])
    if ending == "cancelled":
        assert rig.act(batch_id, "cancel").json()["cancelling_at"]
    else:
        age(services, 86401)
    assert rig.claim() == []
    rig.answer(claims[2:])
    rig.give_back(claims[1:2])
    rig.work()

    batch = rig.batch(batch_id)
    assert (batch["status"], batch["request_counts"]["failed"]) == (ending, 2)
    assert ids(rig.lines(batch["output_file_id"])) == ["r0", "r2"]
    assert [
        (line["custom_id"], line["response"], line["error"]["code"])
        for line in rig.lines(batch["error_file_id"])
    ] == [("r1", None, f"batch_{ending}"), ("r3", None, f"batch_{ending}")]
    repeat = rig.act(batch_id, "cancel")
    expected = (200, None) if ending == "cancelled" else (409, "false")
    assert (repeat.status_code, repeat.headers.get("x-should-retry")) == expected


def test_a_batch_can_be_cancelled_or_expire_before_it_is_read(rig, services):
    cancelled, expired = (
        rig.create(chat_lines(1)),
        rig.create(chat_lines(1), completion_window="1m"),
    )
    rig.act(cancelled, "cancel")
    age(services, 61)
    rig.work()
    assert [rig.batch(key)["status"] for key in (cancelled, expired)] == ["cancelled", "expired"]


def test_results_can_be_read_while_it_runs_and_the_cursor_outlives_it(rig):
    def page(**query):
        found = rig.results(batch_id, **query).json()
        return ids(found["data"]), found["next_cursor"], found["has_more"], found["done"]

    batch_id = rig.start(chat_lines(4))
    claims = rig.claim()
    rig.answer([claims[2], claims[0]])
    assert page() == (["r0"], 1, False, False)
    assert page(order="finished") == (["r2", "r0"], 2, False, False)
    rig.answer([claims[3], claims[1]], 500, error={})
    rig.work()
    assert page(cursor=1, limit=2) == (["r1", "r2"], 3, True, False)
    assert page(cursor=3) == (["r3"], 4, False, True)
    assert page(order="finished", cursor=2) == (["r3", "r1"], 4, False, True)


def test_pause_and_resume(rig):
    batch_id = rig.start(chat_lines(1))
    paused = rig.act(batch_id, "pause").json()
    assert (paused["status"], paused["slackwater"]["waiting"]["code"]) == ("in_progress", "paused")
    assert rig.claim() == []
    rig.act(batch_id, "resume")
    assert len(rig.claim()) == 1


def test_a_slow_batch_shows_its_pace_and_its_reason_and_can_be_extended(rig, services):
    batch_id = rig.start(chat_lines(101), completion_window="10m")
    assert rig.batch(batch_id)["slackwater"]["waiting"]["code"] == "no_worker"
    claims = rig.claim(1)
    age(services, 300)
    rig.answer(claims)
    status = BackendStatus(True, "chat_active", "giving way to chat", ["no priority"])
    leases.renew(services.db, rig.lease, status=status)

    ours = rig.batch(batch_id)["slackwater"]
    assert ours["requests_per_second"] == pytest.approx(1 / 60, rel=0.1)
    assert ours["waiting"] == {"code": "chat_active", "message": "giving way to chat"}
    assert rig.act(batch_id, "extend", completion_window="5m").status_code == 400
    extended = rig.act(batch_id, "extend", completion_window="1d12h").json()
    assert extended["expires_at"] - extended["created_at"] == 36 * 3600
    assert extended["slackwater"]["warnings"] == ["a: no priority"]


def test_retry_takes_the_failed_and_unfinished_and_on_request_the_truncated(rig):
    batch_id = rig.start(chat_lines(4))
    claims = rig.claim(3)
    rig.answer(claims[:1], 500, error={})
    rig.answer(claims[1:2])
    rig.answer(claims[2:], choices=[{"finish_reason": "length"}])
    assert rig.act(batch_id, "retry").status_code == 409
    rig.act(batch_id, "cancel")
    rig.work()

    plain = rig.act(batch_id, "retry").json()
    wider = rig.act(batch_id, "retry", truncated=True).json()
    # They were accepted, so the requests have to outlive this.
    rig.http.delete(f"/v1/files/{plain['input_file_id']}")
    rig.work()
    again = rig.claim()
    assert [c.custom_id for c in again if c.batch_id == plain["id"]] == ["r0", "r3"]
    assert [c.custom_id for c in again if c.batch_id == wider["id"]] == ["r0", "r2", "r3"]
    assert (plain["slackwater"]["retry_of"], again[0].body) == (batch_id, claims[0].body)
    assert rig.act(batch_id, "retry").json()["error"]["code"] == "input_deleted"


def test_deleting_the_files_removes_every_copy_but_harms_no_batch(rig, services):
    def kept(word):
        return any(word in content for content in rig.stored().values())

    rig.add_backend()
    batch_id = rig.create(chat_lines(2, user="QUESTION"))
    rig.http.delete(f"/v1/files/{rig.batch(batch_id)['input_file_id']}").raise_for_status()
    rig.work()
    rig.answer(rig.claim(), text="ANSWER")
    rig.work()
    assert (kept(b"QUESTION"), len(rig.results(batch_id).json()["data"])) == (False, 2)
    assert kept(b"ANSWER")

    rig.http.delete(f"/v1/files/{rig.batch(batch_id)['output_file_id']}")
    rig.work()
    assert (rig.stored(), rig.results(batch_id).status_code) == ({}, 410)
    with services.db.read() as session:
        assert session.scalar(select(func.count(Request.position))) == 0
    assert rig.batch(batch_id)["request_counts"]["completed"] == 2


def test_idempotency_keys_names_and_lists(rig):
    def create(key, **body):
        body["input_file_id"] = file_id
        return rig.http.post("/v1/batches", json=body, headers={"Idempotency-Key": key}).json()

    file_id = rig.upload(chat_lines(1)).json()["id"]
    first, second = create("1", slackwater={"name": "nightly"})["id"], create("2")["id"]
    assert create("1", slackwater={"name": "nightly"})["id"] == first
    assert create("1", completion_window="1h")["error"]["code"] == "idempotency_conflict"
    assert create("3", slackwater={"name": "nightly"})["error"]["code"] == "name_taken"
    assert rig.http.get("/slackwater/v1/batches?name=nightly").json()["first_id"] == first
    assert rig.http.get("/slackwater/v1/batches?name=other").json()["data"] == []
    newest = rig.http.get("/v1/batches?limit=1").json()
    rest = rig.http.get(f"/v1/batches?limit=1&after={newest['last_id']}").json()
    assert [(p["last_id"], p["has_more"]) for p in (newest, rest)] == [
        (second, True),
        (first, False),
    ]


def test_bad_requests_get_openai_shaped_refusals(rig):
    file_id = rig.upload(chat_lines(1)).json()["id"]
    evals = rig.upload(chat_lines(1), purpose="evals").json()["id"]

    def create(**body):
        return rig.http.post("/v1/batches", json={"input_file_id": file_id, **body})

    def raw(content):
        headers = {"Content-Type": "application/json"}
        return rig.http.post("/v1/batches", content=content, headers=headers)

    for reply, status, param in [
        (create(input_file_id="file-none"), 404, None),
        (create(input_file_id=evals), 400, "input_file_id"),
        (create(input_file_id=7), 400, "input_file_id"),
        (create(endpoint="/v1/videos"), 400, "endpoint"),
        (create(completion_window="31d"), 400, "completion_window"),
        (create(completion_window="soon"), 400, "completion_window"),
        (create(metadata={"k": "x" * 513}), 400, "metadata.k"),
        (create(metadata={"queue_class": "interactive"}), 400, "metadata.queue_class"),
        (create(slackwater={"nmae": "x"}), 400, "slackwater.nmae"),
        (raw(b'{"input_file_id": "\\ud800"}'), 400, "input_file_id"),
        (raw(b'{"input_file_id": "f", "metadata": {"k": "\\ud800"}}'), 400, "metadata.k"),
        (raw(b"{"), 400, None),
        (raw(b"[]"), 400, None),
        (raw(b"\xff"), 400, None),
        (raw(b"[" * 100_000), 400, None),
        (raw(b" " * 3_000_000), 413, None),
        (rig.http.post("/v1/webhook_endpoints/parts", content=b" " * 3_000_000), 413, None),
        (rig.http.post("/slackwater/v1/keys/%00/revoke"), 400, "key"),
        (rig.http.get("/v1/batches?limit=0"), 400, "limit"),
        (rig.http.get("/v1/batches/%00"), 400, "batch_id"),
        (rig.results("batch_none", cursor=2**64), 400, "cursor"),
        (rig.act("batch_none", "cancel"), 404, None),
        (rig.http.get("/v1/nothing"), 404, None),
        (rig.http.put("/v1/batches"), 405, None),
    ]:
        error = reply.json()["error"]
        assert (reply.status_code, error["param"]) == (status, param), error
        assert error.keys() == {"message", "type", "param", "code"}
        assert reply.headers["x-request-id"]
    assert rig.http.get("/v1/batches").json()["data"] == []


def test_a_bad_first_line_does_not_decide_the_endpoint(rig):
    line = {"url": "/v1/embeddings", "body": {"model": "test-model", "input": "a"}}
    good = jsonl([line | {"custom_id": str(n)} for n in range(5)])
    batch = rig.batch(rig.start(b'{"custom_id": "cut\n' + good, completion_window="24h"))
    assert batch["endpoint"] == "/v1/embeddings"
    assert [error["line"] for error in batch["errors"]["data"]] == [1]
