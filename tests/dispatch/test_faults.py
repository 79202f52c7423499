"""The dispatcher when the backend, the ledger or its own lease fails."""

import threading
from collections import Counter

import pytest
from aiohttp import web

from app.backends.pacing import Reason
from app.fleet.registry import register
from app.ledger import leases, ledger
from app.ledger.models import State
from bench.engine import H100
from tests.support.calls import text_of
from tests.support.dispatching import Rig, chats, is_line, said
from tests.support.engine import SimEngine, error
from tests.support.stack import wait_until
from workers.dispatch import outbox
from workers.dispatch.idle import monitor_idle_backends
from workers.dispatch.surplus import SurplusClaims
from workers.engines.vllm.shaping import CHAT

ONE_AT_A_TIME = "classes: {batch: {priority: 10, limits: {open_requests: 1}}}"


def failing(times, reply):
    """Answer the lines named in `times` with `reply()`, so many times each."""
    left = Counter(times)

    def intercept(seen):
        if is_line(seen) and left[said(seen)] > 0:
            left[said(seen)] -= 1
            return reply()
        return None

    return intercept


def test_a_passing_fault_is_retried_and_a_lasting_one_fails_only_its_line(rig):
    rig.engine.intercept = failing({"line 1": 2, "line 3": 99}, lambda: error(500, "boom"))
    lines = rig.run_skipping_backoffs(chats(6))
    assert [line["response"]["status_code"] for line in lines] == [200, 200, 200, 500, 200, 200]
    assert lines[3]["response"]["body"]["error"]["message"] == "boom"
    tries = Counter(map(said, rig.sent))
    assert (tries["line 0"], tries["line 1"], tries["line 3"]) == (1, 3, 5)
    assert len({seen.headers["x-request-id"] for seen in rig.sent}) == len(rig.sent)


def test_a_proxys_200_is_retried_and_never_reported_as_a_success(rig):
    rig.engine.tokenize = False
    maintenance = lambda: web.json_response({"message": "maintenance"})  # noqa: E731
    rig.engine.intercept = failing({"line 0": 1, "line 1": 99}, maintenance)
    passing, lasting = rig.run_skipping_backoffs(chats(2))
    assert passing["response"]["body"]["choices"]
    assert lasting["response"] is None and "not with an answer" in lasting["error"]["message"]


def test_a_retry_goes_ahead_of_lines_that_were_claimed_after_it(rig):
    rig.apply(ONE_AT_A_TIME)
    rig.engine.intercept = failing({"line 0": 1}, lambda: error(500, "boom"))
    rig.run(chats(120, max_tokens=1))
    order = [int(said(seen).split()[1]) for seen in rig.sent]
    assert order[-1] == 119
    assert [n for n in order if n] == list(range(1, 120))


@pytest.mark.parametrize("status", [429, 503, 403])
def test_a_line_that_is_turned_away_blocks_nobody(rig, status):
    rig.apply(ONE_AT_A_TIME)
    rig.engine.intercept = failing({"line 0": 99}, lambda: error(status, "no"))
    batch_id = rig.seed(chats(4))
    rig.start(first_backoff_s=60)
    rig.until(lambda: rig.batch(batch_id).completed == 3)
    assert [said(seen) for seen in rig.sent] == [f"line {n}" for n in range(4)]


def test_retry_after_is_obeyed(rig):
    slow_down = lambda: error(429, "no", headers={"Retry-After": "100"})  # noqa: E731
    refuse_once, sent_at = failing({"line 0": 1}, slow_down), []

    def intercept(seen):
        if is_line(seen):
            sent_at.append(rig.clock.now())
        return refuse_once(seen)

    rig.engine.intercept = intercept
    rig.run_skipping_backoffs(chats(1))
    first, second = sent_at
    assert second - first >= 100


@pytest.mark.parametrize("fault", ["cut_streams", "abort_streams"])
def test_half_an_answer_is_never_reported(rig, fault):
    # Only this engine's answers are streamed.
    rig.apply("backends: {main: {engine: llamacpp}}")

    def break_the_first_line(seen):
        if is_line(seen) and len(rig.sent) == 1:
            setattr(rig.engine, fault, 1)

    rig.engine.intercept = break_the_first_line
    bodies = chats(1, max_tokens=30)
    batch_id = rig.seed(bodies)
    rig.start()
    (line,) = rig.finish(batch_id)
    assert text_of(line["response"]["body"]) == text_of(rig.engine.answer(CHAT, bodies[0]))
    assert (len(rig.sent), rig.attempts(batch_id)) == (2, [1])


def test_a_restart_costs_an_attempt_only_to_what_was_open(services):
    with SimEngine(H100) as engine, Rig(services, engine) as rig:
        rig.apply(ONE_AT_A_TIME)
        bodies = chats(1, max_tokens=300, ignore_eos=True) + chats(5)
        batch_id = rig.seed(bodies)
        rig.start()
        rig.until(lambda: rig.open)
        engine.stop()
        rig.until(lambda: rig.status["reason"] == "backend_down")
        assert not rig.status["reachable"]
        rig.until(lambda: {row.state for row in rig.rows(batch_id)} == {State.PENDING})
        engine.slowness = 0
        engine.start()
        rig.assert_answered(rig.finish(batch_id), bodies)
        assert rig.attempts(batch_id) == [1, 0, 0, 0, 0, 0]
        assert said(rig.sent[1]) == "line 0" and rig.sent[1].body["max_tokens"] == 300


def test_a_rejection_during_an_outage_costs_no_attempt(rig, monkeypatch):
    # A short outage can end before the dispatcher has given its requests back.
    monkeypatch.setattr(SurplusClaims, "release_stalled", lambda *_: None)
    engine, bodies = rig.engine, chats(1)
    engine.stalls, engine.intercept = is_line, failing({"line 0": 1}, lambda: error(401, "No."))
    batch_id = rig.seed(bodies)
    rig.start()
    rig.until(lambda: rig.open)
    engine.api_key = "another"
    rig.until(lambda: rig.status["reason"] == "backend_unauthorized")
    engine.stalls = None
    rig.until(lambda: not engine.open)
    engine.api_key = None
    rig.assert_answered(rig.finish(batch_id), bodies)
    assert (len(rig.sent), rig.attempts(batch_id)) == (2, [0])


def test_a_rotated_key_is_waited_for(services, engine, tmp_path):
    key_file = tmp_path / "key"
    key_file.write_text("old")
    engine.api_key = "old"

    def rotate(seen):
        if said(seen) == "line 2":
            engine.api_key = "new"

    engine.intercept = rotate
    with Rig(services, engine, credential=f"file:{key_file}") as rig:
        rig.apply(ONE_AT_A_TIME)
        bodies = chats(6)
        batch_id = rig.seed(bodies)
        rig.start()
        rig.until(lambda: rig.status["reason"] == "backend_unauthorized")
        key_file.write_text("new")
        lines = rig.finish(batch_id)
        engine.api_key = None
        rig.assert_answered(lines, bodies)
        assert not any(rig.attempts(batch_id))


def test_a_model_that_goes_away_in_a_rollout_is_waited_for(rig):
    def roll_out(seen):
        if said(seen) == "line 2":
            rig.engine.model, rig.engine.intercept = "another", None

    rig.engine.intercept = roll_out
    bodies = chats(6)
    batch_id = rig.seed(bodies)
    rig.start()
    rig.running.result(60)
    assert rig.batch(batch_id).failed == 0 and rig.batch(batch_id).unfinished
    rig.engine.model = "test-model"
    rig.start()
    rig.assert_answered(rig.finish(batch_id), bodies)
    assert not any(rig.attempts(batch_id))


@pytest.mark.parametrize("from_the_start", [True, False])
def test_an_engine_that_hangs_is_waited_for(rig, from_the_start):
    def hang(seen):
        if is_line(seen):
            rig.engine.hang, rig.engine.intercept = True, None

    rig.apply(ONE_AT_A_TIME)
    rig.engine.hang, rig.engine.intercept = from_the_start, None if from_the_start else hang
    bodies = chats(3)
    batch_id = rig.seed(bodies)
    rig.start(hang_s=30, hang_without_metrics_s=30)
    rig.until(lambda: rig.engine.hang and rig.engine.open)
    rig.until(lambda: rig.status["reason"] == "backend_hung", skip_s=10)
    rig.engine.hang = False
    rig.assert_answered(rig.finish(batch_id), bodies)
    assert not any(rig.attempts(batch_id))


def test_a_request_that_alone_stays_silent_ends_as_a_timeout(rig):
    rig.engine.stalls = is_line
    batch_id = rig.seed([{"model": "test-model", "input": "a"}], endpoint="/v1/embeddings")
    rig.start()
    [line] = rig.finish(batch_id, skip_s=3600)
    assert (line["response"], line["error"]["code"]) == (None, "request_timeout")


def test_a_server_that_ignores_priority_is_served_with_a_warning(rig, caplog):
    rig.apply("backends: {main: {scheduling_policy: fcfs}}")
    bodies = chats(3)
    rig.assert_answered(rig.run(bodies), bodies)
    assert "--scheduling-policy priority" in rig.status["warnings"][0]
    assert "--scheduling-policy priority" in caplog.text


@pytest.mark.parametrize("status", [404, 501])
def test_a_server_without_metrics_or_tokenize_is_served_with_a_warning(rig, status):
    rig.engine.absent_status = status
    rig.engine.metrics = rig.engine.tokenize = False
    bodies = chats(10)
    rig.assert_answered(rig.run(bodies), bodies)
    assert "no load in its /metrics" in rig.status["warnings"][0]


def test_results_outlast_a_ledger_that_fails_for_a_while(rig, monkeypatch):
    real, calls = ledger.commit, []

    def flaky(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            real(*arguments)
        if len(calls) <= 3:
            raise OSError("No space left on device")
        real(*arguments)

    monkeypatch.setattr(ledger, "commit", flaky)
    bodies = chats(20)
    rig.assert_answered(rig.run(bodies), bodies)
    assert len(rig.sent) == 20


def test_a_batch_whose_input_is_unreadable_holds_up_no_other(rig):
    broken, sound = rig.seed(chats(2)), rig.seed(chats(2))
    rig.change(broken, input_key="nowhere")
    rig.start()
    rig.until(lambda: rig.batch(sound).completed == 2)
    rig.until(lambda: rig.status["batch_reasons"].get(broken, [0])[0] == "input_unreadable")


def test_a_claim_whose_reply_was_lost_strands_nothing(rig, monkeypatch):
    real, calls = ledger.claim, []

    def unacknowledged(*arguments):
        calls.append(real(*arguments))
        if len(calls) == 2:
            raise OSError("the database went away during COMMIT")
        return calls[-1]

    monkeypatch.setattr(ledger, "claim", unacknowledged)
    bodies = chats(60, max_tokens=1)
    rig.assert_answered(rig.run(bodies), bodies)
    assert calls[1] and len(rig.sent) == 60


def test_nothing_more_is_started_while_results_pile_up(rig, monkeypatch):
    real, saving = ledger.commit, threading.Event()
    monkeypatch.setattr(outbox, "_FULL_BYTES", 0)
    monkeypatch.setattr(ledger, "commit", lambda *given: saving.wait(60) and real(*given))
    rig.apply(ONE_AT_A_TIME)
    batch_id = rig.seed(chats(8, max_tokens=1))
    rig.start()
    rig.until(lambda: len(rig.sent) >= 2 and not rig.open)
    # The dispatcher says that the governor has room, and that it has nothing to offer.
    saved_at = rig.backend.status_at
    rig.until(lambda: rig.backend.status_at > saved_at)
    rig.until(lambda: rig.status["reason"] == Reason.SUPPLYING.value)
    # One is in the commit, and one waits for the next.
    assert len(rig.sent) == 2
    saving.set()
    assert len(rig.finish(batch_id)) == 8


@pytest.mark.parametrize("how", ["revoked", "unrenewable"])
def test_without_its_lease_a_dispatcher_closes_its_requests(services, monkeypatch, how):
    def refuse(*_, **__):
        raise OSError("the database is gone")

    with SimEngine(H100) as engine, Rig(services, engine) as rig:
        batch_id = rig.seed(chats(3, max_tokens=8000, ignore_eos=True))
        rig.start(lease_s=15)
        rig.until(lambda: rig.open)
        if how == "revoked":
            with services.db.write() as session:
                leases.revoke(session, session.merge(rig.backend))
        else:
            monkeypatch.setattr(leases, "renew", refuse)
            rig.until(rig.running.done, skip_s=1)
        rig.running.result(60)
        wait_until(lambda: not engine.open)
        assert rig.lines(batch_id) == []


def test_a_second_dispatcher_leaves_a_held_backend_alone(rig):
    rig.seed(chats(1))
    assert leases.acquire(rig.services.db, "main")
    rig.start()
    rig.running.result(60)
    assert rig.engine.requests == []


def test_idle_backends_are_listed_and_their_outages_seen(rig):
    stopping = threading.Event()
    arguments = rig.services, stopping.is_set, rig.clock
    monitor = threading.Thread(target=monitor_idle_backends, args=arguments)
    monitor.start()
    try:
        wait_until(lambda: "test-model" in (rig.backend.models or {}))
        rig.engine.stop()
        rig.until(lambda: rig.status["reason"] == "backend_down", skip_s=1)
        assert "test-model" in rig.backend.models
        with SimEngine(model="newer") as moved:
            register(rig.services.db, f"main={moved.url}")
            rig.until(lambda: list(rig.backend.models or {}) == ["newer"], skip_s=1)
            assert moved.requests == []
    finally:
        stopping.set()
        rig.until(lambda: not monitor.is_alive(), skip_s=1)
