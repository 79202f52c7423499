"""Answers that are taken over from an earlier batch, and requests that run out of file order."""

import random
from itertools import groupby

import pytest

from app.batches import indexing
from app.contract.live import live_contract
from app.ledger import results
from tests.support.stack import jsonl

pytestmark = pytest.mark.both_stacks


def lines(*prompts, **body):
    return [
        {"custom_id": f"r{n}", "body": {"messages": [{"role": "user", "content": text}], **body}}
        for n, text in enumerate(prompts)
    ]


def apply(rig, text):
    live = live_contract(rig.services)
    wanted = {"text": text, "base_version": live.version}
    rig.http.post("/slackwater/v1/contract/apply", json=wanted).raise_for_status()
    live.refresh()


def prompt(claim):
    return claim.body["messages"][0]["content"]


def echo(rig, claims, reason="stop", tokens=2):
    for claim in claims:
        message = {"content": f"{prompt(claim)[-3:]} as {claim.custom_id}"}
        choices = [{"message": message, "finish_reason": reason}]
        rig.answer([claim], choices=choices, usage={"completion_tokens": tokens})
    rig.work()


def answers(rig, batch_id):
    data = rig.results(batch_id).json()["data"]
    assert [line["slackwater"]["index"] for line in data] == list(range(len(data)))
    return [line["response"]["body"]["choices"][0]["message"]["content"] for line in data]


@pytest.fixture(autouse=True)
def _small_pages(listing_rig, monkeypatch):
    monkeypatch.setattr(indexing, "PAGE_ROWS", 2)
    monkeypatch.setattr(results, "PAGE_ROWS", 2)


def test_each_answer_is_reused_once_and_failures_run_again(rig):
    earlier = rig.start(lines("a", "a", "b", "bad", seed=1, top_p=1))
    *good, bad = rig.claim()
    rig.answer([bad], 400, error={"message": "No."})
    echo(rig, good)

    again = lines("bad", "b", "a", "a", "a", top_p=1, seed=1)
    later = rig.start(again, slackwater={"reuse_from": earlier})
    claims = rig.claim()
    assert [claim.custom_id for claim in claims] == ["r0", "r4"]
    echo(rig, claims)
    assert answers(rig, later) == ["bad as r0", "b as r2", "a as r0", "a as r1", "a as r4"]
    batch = rig.batch(later)
    assert (batch["request_counts"]["completed"], batch["slackwater"]["reused"]) == (5, 3)
    marks = [line["slackwater"].get("reused_from") for line in rig.lines(batch["output_file_id"])]
    assert marks == [None, earlier, earlier, earlier, None]
    assert len(rig.results(later, order="finished").json()["data"]) == 5

    # The copies outlive the originals, and a batch that needs no engine ends by itself.
    rig.http.delete(f"/v1/files/{rig.batch(earlier)['output_file_id']}")
    rig.work()
    last = rig.start(again, slackwater={"reuse_from": later})
    assert rig.batch(last)["status"] == "completed" and answers(rig, last) == answers(rig, later)
    nothing = rig.start(again, slackwater={"reuse_from": earlier})
    assert "could be reused" in rig.batch(nothing)["slackwater"]["warnings"][-1]


def test_a_retry_raises_limits_and_stands_for_its_original_too(rig):
    limits = [{"max_tokens": 9}, {"max_completion_tokens": 2}, {"max_tokens": 99}, {}]
    requests = [lines("a", "b", "c", "d", **limit)[n] for n, limit in enumerate(limits)]
    earlier = rig.start(requests)
    whole, *cut = rig.claim()
    echo(rig, [whole])
    echo(rig, cut, "length")
    retry = rig.act(earlier, "retry", max_tokens=50).json()["id"]
    rig.work()
    claims = rig.claim()
    raised = [{k: v for k, v in claim.body.items() if "tokens" in k} for claim in claims]
    assert raised == [{"max_completion_tokens": 50}, {"max_tokens": 99}, {"max_tokens": 50}]

    wanted = {
        "input_file_id": rig.upload(requests).json()["id"],
        "slackwater": {"reuse_from": retry},
    }
    assert "Wait for it to end" in rig.http.post("/v1/batches", json=wanted).text
    echo(rig, claims)
    later = rig.batch(rig.start(requests, slackwater={"reuse_from": retry}))["slackwater"]
    # The last had no limit of its own, so a setting of the server's cut it, which may have changed.
    assert (later["reused"], later["truncated"]) == (3, 1)
    echo(rig, rig.claim())

    raised = [line | {"body": claim.body} for line, claim in zip(requests[1:], claims, strict=True)]
    raised += lines("a", max_tokens=50)
    later = rig.batch(rig.start(raised, slackwater={"reuse_from": retry}))["slackwater"]
    assert (later["reused"], later["truncated"]) == (4, 0)


def test_an_answer_is_reused_only_if_a_backend_shows_the_same_weights_now(rig):
    def reused():
        batch_id = rig.start(lines("a"), slackwater={"reuse_from": earlier})
        return rig.batch(batch_id)["slackwater"]["reused"]

    earlier = rig.start(lines("a"))
    echo(rig, rig.claim())
    rig.engine.card = {"root": "/models/newer"}
    assert not reused()
    rig.engine.card = {"max_model_len": 99, "created": 1}
    assert reused()
    apply(rig, "backends: {a: {revision: v2}}")
    assert not reused()
    apply(rig, "{}")
    assert reused()
    rig.engine.stop()  # It may be loading other weights.
    assert not reused()


def test_what_a_url_leads_to_may_have_changed(rig):
    apply(rig, "requests: {media_hosts: [cdn.test]}")
    urls = ["https://cdn.test/a.png", "data:image/png;base64,AAAA"]
    requests = lines(*([{"type": "image_url", "image_url": {"url": url}}] for url in urls))
    earlier = rig.start(requests)
    rig.answer(rig.claim())
    rig.work()
    rig.start(requests, slackwater={"reuse_from": earlier})
    assert [claim.custom_id for claim in rig.claim()] == ["r0"]


def test_an_ingest_that_dies_after_reusing_shows_nothing_and_starts_afresh(rig, monkeypatch):
    earlier = rig.start(lines("a", "b", "c"))
    echo(rig, rig.claim())
    seen = []

    def dying_once(lease, weights, reuse=indexing.reuse_answers):
        finished = reuse(lease, weights)
        seen.append(rig.results(lease.batch.id).json()["data"])
        if len(seen) == 1:
            raise indexing.LeaseLost
        return finished

    monkeypatch.setattr(indexing, "reuse_answers", dying_once)
    later = rig.start(lines("c", "b", "a"), slackwater={"reuse_from": earlier})
    assert seen == [[], []] and answers(rig, later) == ["c as r2", "b as r1", "a as r0"]
    assert sum(f"results/{later}" in key for key in rig.stored()) == 2


def test_grouped_requests_run_together_and_are_reported_in_file_order(rig):
    documents = [f"Document {n}. " * 60 for n in range(3)]
    texts = [f"{document} {n}-{q}" for n, document in enumerate(documents) for q in range(4)]
    random.Random(1).shuffle(texts)
    batch_id = rig.start(jsonl(lines(*texts)), slackwater={"group_prefixes": True})
    claims = rig.claim()
    assert len(list(groupby(prompt(claim)[:10] for claim in claims))) == 3
    echo(rig, claims[:5])
    rig.give_back(claims[5:])
    rig.act(batch_id, "cancel")
    rig.work()
    data = rig.results(batch_id).json()["data"]
    assert [(line["custom_id"], line["slackwater"]["index"]) for line in data] == [
        (f"r{n}", n) for n in range(12)
    ]
    left = [line["custom_id"] for line in rig.lines(rig.batch(batch_id)["error_file_id"])]
    assert left == sorted((claim.custom_id for claim in claims[5:]), key=lambda one: int(one[1:]))

    retry = rig.act(batch_id, "retry").json()["id"]
    rig.work()
    echo(rig, rig.claim())
    assert answers(rig, retry) == [f"{texts[int(key[1:])][-3:]} as {key}" for key in left]
    later = rig.start(lines(*texts), slackwater={"group_prefixes": True, "reuse_from": retry})
    assert answers(rig, later) == [f"{text[-3:]} as r{n}" for n, text in enumerate(texts)]
