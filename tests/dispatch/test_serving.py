"""The dispatcher when nothing is broken."""

import asyncio
import subprocess
from dataclasses import replace
from urllib.request import urlopen

import pytest
from redis import Redis

from app.gateway.events import Publisher, channel
from app.gateway.signals import ChatArrived, ChatEnded
from app.ledger.lifecycle import BatchStatus
from app.ledger.models import State
from bench.engine import H100
from tests.support.calls import chat
from tests.support.dispatching import BRISK, NEVER_S, Rig, chats, said
from tests.support.engine import SimEngine, chatting
from tests.support.stack import wait_until
from workers.engines.vllm.metrics import parse_metrics

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


@pytest.fixture
def timed(services):
    """On an engine whose steps take time, so that requests stay open."""
    with SimEngine(H100, slowness=3) as engine, Rig(services, engine) as rig:
        yield rig


def is_under_way(rig, requests):
    """So many are open, and the engine has been making their tokens."""
    if len(rig.open) < requests:
        return False
    made = generated(rig.engine)
    return wait_until(lambda: generated(rig.engine) > made + 4 * requests)


def generated(engine):
    with urlopen(f"{engine.url}/metrics") as page:
        return parse_metrics(page.read().decode()).generated_tokens


def test_each_line_gets_its_own_answer_at_its_classs_priority(rig):
    bodies = chats(40)
    rig.assert_answered(rig.run(bodies), bodies)
    assert len(rig.sent) == 40
    assert rig.engine.priorities == {10}
    assert rig.backend.lease_expires_at is None
    assert rig.backend.learned and "test-model" in rig.backend.models


def test_a_lines_priority_can_only_be_less_urgent(rig):
    rig.run([chat("a", max_tokens=1, priority=0), chat("b", max_tokens=1, priority=30)])
    assert {said(seen): seen.priority for seen in rig.sent} == {"a": 10, "b": 30}


@pytest.mark.parametrize(
    ("endpoint", "body", "field"),
    [
        ("/v1/completions", {"prompt": ["a", "b"], "max_tokens": 2}, "choices"),
        ("/v1/embeddings", {"input": ["a", "b"]}, "data"),
        ("/v1/score", {"query": "q", "documents": ["a", "b"]}, "results"),
    ],
)
def test_other_routes_go_whole_with_unknown_fields(rig, endpoint, body, field):
    [line] = rig.run([{"model": "test-model", "novel": [1], **body}], endpoint=endpoint)
    assert len(line["response"]["body"][field]) == 2
    assert [(seen.body["novel"], seen.priority) for seen in rig.sent] == [([1], 10)]


def test_a_rejected_or_refused_line_fails_only_itself(rig):
    image = [{"type": "image_url", "image_url": {"url": "http://media.invalid/a.png"}}]
    bodies = [chat("a", max_tokens=2), chat("b", temperature=-1), {"model": "test-model"}]
    bodies += [chat(image), chat("word " * 9000), chat("c", max_tokens=2)]
    lines = rig.run(bodies)
    assert [line["response"]["status_code"] for line in lines] == [200, 400, 400, 400, 400, 200]
    assert lines[3]["response"]["body"]["error"]["code"] == "media_url_not_allowed"
    assert len(rig.sent) == 2 + 3 * 2, "what the engine rejects is tried twice"


def test_fcfs_sends_batches_by_age_and_each_in_file_order(rig):
    one_at_a_time = "limits: {open_requests: 1}"
    rig.apply(f"classes: {{batch: {{priority: 10, order: fcfs, {one_at_a_time}}}}}")
    rig.seed(chats(12, "first"))
    rig.run(chats(3, "second"))
    expected = [f"first {n}" for n in range(12)] + [f"second {n}" for n in range(3)]
    assert [said(seen) for seen in rig.sent] == expected


def test_a_small_batch_does_not_wait_behind_a_large_one(rig):
    large = rig.seed(chats(2000, "large"))
    rig.start()
    rig.until(lambda: rig.batch(large).completed)
    small = rig.seed(chats(10, "small"))
    rig.until(lambda: rig.batch(small).completed == 10)
    assert rig.batch(large).completed < 1900


@pytest.mark.parametrize(
    "change", [{"status": BatchStatus.CANCELLING}, {"expires_at": 1.0}, {"paused": True}], ids=str
)
def test_a_batch_that_stops_has_its_requests_closed_and_keeps_what_finished(timed, change):
    batch_id = timed.seed(chats(2) + chats(30, **ENDLESS))
    timed.start()
    timed.until(lambda: timed.batch(batch_id).completed == 2 and timed.open)
    timed.change(batch_id, **change)
    timed.running.result(60)
    wait_until(lambda: not timed.engine.open)
    assert len(timed.lines(batch_id)) == 2
    assert {(row.state, row.attempts) for row in timed.rows(batch_id)[2:]} == {(State.PENDING, 0)}


def test_stopping_gives_everything_back(timed):
    batch_id = timed.seed(chats(3, **ENDLESS))
    timed.start()
    timed.until(lambda: is_under_way(timed, 1))
    timed.stop()
    assert {(row.state, row.attempts) for row in timed.rows(batch_id)} == {(State.PENDING, 0)}
    assert timed.backend.lease_expires_at is None


def test_a_new_contract_reaches_requests_that_are_already_claimed(timed):
    timed.apply("classes: {batch: {priority: 10, limits: {open_requests: 1}}}")
    batch_id = timed.seed(chats(1, **ENDLESS) + chats(2, max_tokens=9) + chats(2, "short"))
    timed.start()
    timed.until(lambda: timed.status["batch_reasons"].get(batch_id, [0])[0] == "class_ceiling")
    assert len(timed.sent) == 1
    timed.apply("classes: {batch: {priority: 12, limits: {max_tokens: 5, timeout_seconds: 60}}}")
    timed.until(lambda: timed.batch(batch_id).completed == 2)
    timed_out, *refused, _, _ = timed.finish(batch_id, skip_s=30)
    assert timed_out["error"]["code"] == "request_timeout"
    assert [line["response"]["status_code"] for line in refused] == [400, 400]
    assert {seen.priority for seen in timed.sent if "short" in str(said(seen))} == {12}


def test_a_more_urgent_class_takes_over_and_the_closed_work_starts_again(services):
    with (
        SimEngine(replace(H100, max_sequences=4), slowness=20) as engine,
        Rig(services, engine) as rig,
    ):
        rig.apply(
            "{backends: {main: {max_num_seqs: 4}},"
            " classes: {batch: {priority: 10}, review: {priority: 8}}}"
        )
        bodies = chats(4, max_tokens=400, ignore_eos=True)
        slow = rig.seed(bodies)
        rig.start()
        rig.until(lambda: rig.status["reason"] == "engine_full" and is_under_way(rig, 2))
        urgent = rig.seed(chats(1, "urgent"), queue_class="review")
        rig.until(lambda: rig.batch(urgent).completed)
        assert rig.batch(slow).completed == 0
        engine.slowness = 0
        rig.assert_answered(rig.finish(slow), bodies)
        assert any(seen.disconnected for seen in rig.sent)


def test_a_chat_that_the_gateway_announces_closes_work_which_ends_whole(services, tmp_path):
    socket = tmp_path / "r"
    url = f"unix://{socket}"
    command = ["redis-server", "--port", "0", "--unixsocket", "r", "--save", ""]
    services = replace(services, settings=replace(services.settings, redis_url=url))
    with (
        subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server,
        SimEngine(replace(H100, max_sequences=6), slowness=20) as engine,
        Rig(services, engine) as rig,
    ):
        try:
            wait_until(socket.exists)
            rig.apply("backends: {main: {max_num_seqs: 6}}")
            bodies = chats(3, max_tokens=400, ignore_eos=True, stop="@@")
            batch_id = rig.seed(bodies)
            rig.start()
            with Redis.from_url(url) as redis:
                rig.until(lambda: redis.pubsub_numsub(channel("main"))[0][1])
            rig.until(lambda: is_under_way(rig, 3))
            lines = asyncio.run(finish_after_chats(url, rig, batch_id))
            rig.assert_answered(lines, bodies)
        finally:
            server.terminate()
    assert any(seen.disconnected for seen in rig.sent)


async def finish_after_chats(url, rig, batch_id):
    """Announce chats until a request has been closed, and then let the batch finish."""
    publisher = Publisher(url)
    sending = asyncio.create_task(publisher.run())
    for chat_id in "abcde":
        publisher.publish("main", ChatArrived(chat_id, 50))
    await asyncio.to_thread(wait_until, lambda: len(rig.open) < 3)
    for chat_id in "abcde":
        publisher.publish("main", ChatEnded(chat_id, 0, None))
    rig.engine.slowness = 0
    lines = await asyncio.to_thread(rig.finish, batch_id, skip_s=0.5)
    sending.cancel()
    return lines


def test_the_end_of_a_batch_flows_to_the_backend_that_has_run_out(timed, services):
    timed.apply("classes: {batch: {priority: 10, limits: {open_requests: 1}}}")
    batch_id = timed.seed(chats(1, **ENDLESS) + chats(7))
    timed.start(rebalance_after_s=0, outage_check_interval_s=NEVER_S)
    timed.until(lambda: timed.open)
    assert {row.state for row in timed.rows(batch_id)} == {State.CLAIMED}
    with SimEngine() as engine, Rig(services, engine, "other") as other:
        other.start()
        other.until(lambda: timed.batch(batch_id).completed == 7, skip_s=0.5)
    assert len(timed.sent) == len(timed.open) == 1


def test_claims_that_cannot_start_here_go_to_another_backend(timed, services):
    batch_id = timed.seed(chats(6))
    timed.apply("backends: {main: {max_num_seqs: 2}}")
    with chatting(timed.engine.url, tokens=8000), SimEngine() as engine:
        wait_until(lambda: generated(timed.engine))
        timed.start(outage_check_interval_s=NEVER_S, rebalance_after_s=NEVER_S)
        timed.until(lambda: {row.state for row in timed.rows(batch_id)} == {State.CLAIMED})
        timed.advance(BRISK.stall_s + 1)
        with Rig(services, engine, "other") as other:
            other.start()
            lines = other.finish(batch_id)
        timed.engine.slowness = 0
    assert {line["slackwater"]["backend"] for line in lines} == {"other"}
