"""What validation asks, notices and warns of."""

import gzip
import io

import pytest

from app.backends import registry
from app.backends.leases import LeaseLost
from app.backends.status import BackendStatus
from app.batches import steps
from app.batches.lifecycle import Status
from app.check.offline import check_file
from tests.support.engine import SimEngine
from tests.support.stack import chat_lines, jsonl, wait_until
from workers.ingest import ingest


def add_listed_earlier(services, name, engine, models):
    backend = registry.register(services.db, f"{name}={engine.url}")
    registry.save_idle(services.db, backend, BackendStatus(True, "no_work", ""), models=models)


def test_a_model_that_was_loaded_a_moment_ago_is_not_refused(rig, services):
    with SimEngine(alias="new-adapter") as engine:
        add_listed_earlier(services, "a", engine, {"test-model": {}})
        # More than a page of rows is saved before the unknown model comes.
        lines = chat_lines(12_000)
        lines[-1]["body"]["model"] = "new-adapter"
        batch_id = rig.create(lines)
        rig.work()
    batch = rig.batch(batch_id)
    assert (batch["status"], batch["request_counts"]["total"]) == ("in_progress", 12_000)


def test_a_refused_model_names_the_backend_that_could_not_be_asked(rig, services):
    with SimEngine(model="first") as healthy, SimEngine(api_key="secret") as locked:
        add_listed_earlier(services, "a", healthy, {"first": {}})
        add_listed_earlier(services, "b", locked, None)
        batch_id = rig.create(chat_lines(1))
        rig.work()
    [problem] = rig.batch(batch_id)["errors"]["data"]
    assert problem["message"].endswith("The backend b may serve it, but answers HTTP 401.")


def test_settings_beside_the_body_are_named_by_a_check_and_on_the_batch(rig):
    lines = chat_lines(3)
    lines[0] |= {"label": "mine"}
    lines[1] |= {"seed": 0, "top_p": 0.5}
    lines[2] |= {"response_format": {"type": "json_object"}, "stop": None}
    [warning] = rig.batch(rig.start(lines))["slackwater"]["warnings"]
    assert "seed, top_p, response_format, on line 2 and 1 more" in warning
    assert warning in check_file(io.BytesIO(jsonl(lines))).notes


@pytest.mark.parametrize(
    ("body", "empty"),
    [
        ({"choices": [{"message": {"content": None, "reasoning": "Let me"}}]}, True),
        ({"choices": [{"text": ""}]}, True),
        ({"output": [{"type": "reasoning"}]}, True),
        ({"choices": [{"message": {"content": None, "tool_calls": [{}]}}]}, False),
        ({"choices": [{"text": ""}, {"text": "a"}]}, False),
        ({"output": [{"type": "reasoning"}, {"type": "message"}]}, False),
        ({"data": [{"embedding": [0]}]}, False),
    ],
)
def test_empty_answers_are_counted_with_a_warning(rig, body, empty):
    batch_id = rig.start(chat_lines(2))
    rig.answer(rig.claim(), **body)
    ours = rig.batch(batch_id)["slackwater"]
    assert ours["empty"] == 2 * empty
    assert any("Empty answers: 2" in warning for warning in ours["warnings"]) is empty


def test_validation_can_be_stopped_where_the_file_holds_no_value(rig, services):
    rig.add_backend()
    spaces = gzip.compress("\xa0".encode() * 2_000_000)
    batch_id = rig.create(spaces, endpoint="/v1/chat/completions")
    answers = iter([False] * 3)
    ingest(services, batch_id, lambda: next(answers, True))
    assert rig.batch(batch_id)["status"] == "validating"


def test_a_step_learns_of_a_cancel_without_waiting_to_renew_its_lease(rig, services, monkeypatch):
    monkeypatch.setattr(steps, "_LOOKS_PER_RENEWAL", 10_000)
    batch_id, stopped = rig.create(chat_lines(1)), []

    def has_stopped(step):
        try:
            step.check()
        except LeaseLost:
            stopped.append(True)
        return stopped

    def work(step):
        rig.act(batch_id, "cancel")
        wait_until(lambda: has_stopped(step))

    steps.begin(services, batch_id, [Status.VALIDATING], lambda: False).run(work)
    assert stopped
