"""Whose fault a failure is: the line's if others succeed, and the backend's if they do not."""

from collections import Counter

import pytest
from aiohttp import web

from tests.support.dispatching import chats, is_line, said
from tests.support.engine import error

TRIES = {400: 2, 401: 2, 403: 2, 404: 2, 451: 2, 500: 5, 504: 5, 429: 8, 502: 8, 503: 8}


def is_control(seen):
    return seen.headers["x-request-id"].startswith("slackwater-control")


def statuses(lines):
    return [line["response"]["status_code"] for line in lines]


def test_a_line_that_alone_keeps_failing_ends_with_its_reply_whatever_the_status(rig):
    refusals = {f"line {n}": status for n, status in enumerate(TRIES)}
    rig.engine.intercept = lambda seen: (
        error(refusals[said(seen)], "not this one") if said(seen) in refusals else None
    )
    lines = rig.run_skipping_backoffs(chats(len(TRIES) + 2))
    assert statuses(lines) == [*TRIES, 200, 200]
    assert {line["response"]["body"]["error"]["message"] for line in lines[:-2]} == {"not this one"}
    tries = Counter(map(said, rig.sent))
    assert [tries[f"line {n}"] for n in range(len(lines))] == [*TRIES.values(), 1, 1]


def test_one_rejection_is_not_final_for_a_line_that_broke_before(rig):
    replies = [error(404, "The pod is restarting"), error(500, "Broken")]
    rig.engine.intercept = lambda seen: replies.pop() if is_line(seen) and replies else None
    assert statuses(rig.run(chats(1))) == [200]


def test_a_batch_of_nothing_but_bad_lines_ends(rig):
    rig.engine.intercept = lambda seen: error(403, "no markup") if is_line(seen) else None
    assert statuses(rig.run(chats(100))) == [403] * 100


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        (400, "backend_failing"),
        (403, "backend_unauthorized"),
        (404, "model_unavailable"),
        (429, "overloaded"),
        (500, "backend_failing"),
    ],
)
def test_when_everything_fails_no_line_is_spent_and_the_backend_is_quoted(rig, status, reason):
    rig.engine.intercept = lambda seen: error(status, f"Broken\nfor {said(seen)}")
    bodies = chats(3)
    batch_id = rig.seed(bodies)
    rig.start()
    rig.until(lambda: f"(HTTP {status}: Broken for a)" in rig.status.get("message", ""))
    assert rig.status["reason"] == reason
    rig.until(lambda: len(rig.sent) > 3, skip_s=1)
    rig.engine.intercept = None
    rig.assert_answered(rig.finish(batch_id, skip_s=1), bodies)
    assert max(rig.attempts(batch_id)) <= 1, "only a failure just before the recovery may count"


def test_an_error_event_from_a_dying_engine_is_not_the_lines(rig):
    def die(seen):
        if not is_line(seen):
            return None
        rig.engine.dead = True
        event = b'data: {"error": {"message": "Engine loop has died", "code": 400}}\n\n'
        return web.Response(body=event + b"data: [DONE]\n\n", content_type="text/event-stream")

    rig.engine.intercept = die
    bodies = chats(1)
    batch_id = rig.seed(bodies)
    rig.start()
    rig.until(lambda: rig.batch(batch_id).suspects)
    rig.engine.intercept, rig.engine.dead = None, False
    rig.assert_answered(rig.finish(batch_id), bodies)


def test_lines_for_a_route_that_their_model_lacks_fail_and_do_not_wait(rig):
    rig.engine.intercept = lambda seen: (
        error(501, "No embeddings") if seen.path == "/v1/embeddings" else None
    )
    bodies = [{"model": "test-model", "input": "a"}] * 2
    assert statuses(rig.run(bodies, endpoint="/v1/embeddings")) == [501, 501]


def test_a_rate_limit_that_lets_lines_through_later_is_a_wait(rig):
    left = Counter({"line 0": 1, "line 1": 10})

    def limit(seen):
        left[said(seen)] -= 1
        return error(429, "Slow down") if is_line(seen) and left[said(seen)] >= 0 else None

    rig.engine.intercept = limit
    bodies = chats(2)
    batch_id = rig.seed(bodies)
    rig.start()
    rig.assert_answered(rig.finish(batch_id, skip_s=0.5), bodies)


def test_a_proxys_idle_timeout_is_named(rig):
    page = lambda: web.Response(status=504, text="<html>Gateway Time-out</html>")  # noqa: E731
    rig.engine.intercept = lambda seen: page() if is_line(seen) else None
    [line] = rig.run_skipping_backoffs(chats(1))
    assert "idle timeout" in line["response"]["body"]["error"]["message"]


def test_a_model_that_fails_holds_up_no_other_even_in_its_own_batch(rig):
    rig.engine.alias = "other"
    rig.engine.intercept = lambda seen: error(500, "Bad") if seen.body["model"] == "other" else None
    batch_id = rig.seed(chats(100, model="other") + chats(5))
    rig.start()
    rig.until(lambda: rig.batch(batch_id).completed == 5)
    assert rig.batch(batch_id).failed == 0
    rig.engine.intercept = None
    assert statuses(rig.finish(batch_id)) == [200] * 105


def test_a_control_request_is_no_more_urgent_than_its_line(rig):
    rig.engine.intercept = lambda seen: error(400, "no") if is_line(seen) else None
    rig.run(chats(1, priority=77))
    assert {seen.priority for seen in rig.engine.requests if is_control(seen)} == {77}


def test_the_backends_key_is_never_quoted(rig, monkeypatch):
    monkeypatch.setenv("SLACKWATER_BACKEND_API_KEY", "sk-secret")
    rig.engine.intercept = lambda seen: error(401, f"Wrong: {seen.headers['authorization']}")
    rig.seed(chats(1))
    rig.start()
    rig.until(lambda: "Wrong: Bearer [key]" in rig.status.get("message", ""))
