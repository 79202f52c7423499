"""What validation asks, notices and warns of."""

import gzip
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import update

from app.backends.repository import save_idle, served_models
from app.backends.status import BackendStatus
from app.batches import leases
from app.contract.live import live_contract
from app.fleet import registry
from app.infra.broker import Task
from app.inputs.check.offline import check_file
from app.ledger.leases import LeaseLost
from app.ledger.lifecycle import BatchStatus
from app.ledger.models import Batch
from slackwater._shared.reading.problems import Refusal
from tests.support.engine import SimEngine
from tests.support.stack import chat_lines, jsonl, wait_until
from workers.runtime.processes import _SHORT_SLOTS
from workers.tasks.catalogue import Catalogue, look_for_lost_models
from workers.tasks.ingest import ingest
from workers.tasks.reconcile import Reconciler


def add_listed_earlier(services, name, engine, models):
    backend = registry.register(services.db, f"{name}={engine.url}")
    save_idle(services.db, backend, BackendStatus(True, "no_work", ""), models=models)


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


def test_an_adapter_that_loads_on_first_use_is_found_and_found_again(rig, services):
    def is_listed():
        with services.db.read() as session:
            return "lazy" in served_models(session)

    with SimEngine(on_first_use="lazy") as engine:
        add_listed_earlier(services, "a", engine, {"test-model": {}})
        batch_id = rig.create(chat_lines(1, model="lazy"))
        rig.work()
        assert (rig.batch(batch_id)["status"], is_listed()) == ("in_progress", True)

        engine.alias = None
        add_listed_earlier(services, "a", engine, {"test-model": {}})
        assert not is_listed()
        look_for_lost_models(services)
        assert is_listed()
        assert not engine.requests


@pytest.mark.parametrize(
    ("name", "allowed"), [("lazy", ["test-model"]), ("../lazy", None), ("/srv/lazy", None)]
)
def test_no_adapter_is_loaded_that_a_user_may_not_have(rig, services, name, allowed):
    with SimEngine(on_first_use=name) as engine:
        add_listed_earlier(services, "a", engine, {"test-model": {}})
        catalogue = Catalogue(services, Batch(allowed_models=allowed))
        with pytest.raises(Refusal, match="No backend serves"):
            catalogue.resolve(name)
        assert engine.alias is None


def test_a_file_of_many_unknown_models_does_not_flood_the_backends(rig, services, monkeypatch):
    asked = []
    monkeypatch.setattr("workers.tasks.catalogue.look_for_models", lambda *a: asked.append(a) or [])
    lines = chat_lines(50)
    for number, line in enumerate(lines):
        line["body"]["model"] = f"model-{number // 2}"
    assert rig.batch(rig.start(lines))["slackwater"]["validation_errors"] == 50
    assert [names for _, _, names in asked] == [[f"model-{number}"] for number in range(4)]


@pytest.mark.both_stacks
def test_one_tenants_files_cannot_fill_every_slot(rig, services):
    def begin(batch_id):
        return leases.acquire(services, batch_id, [BatchStatus.VALIDATING], lambda: False)

    def due():
        return [wake[1] for wake in Reconciler(services).reconcile() if wake[0] is Task.INGEST]

    rig.add_backend()
    *many, other = [rig.create(chat_lines(1)) for _ in range(9)]
    with services.db.write() as session:
        session.execute(update(Batch).where(Batch.id == other).values(tenant="other"))
    assert due() == [*many[:3], other]

    with ThreadPoolExecutor(len(many)) as threads:
        begun = [lease.batch.id for lease in threads.map(begin, many) if lease]
    assert len(begun) == 3 < _SHORT_SLOTS
    assert due() == [other]
    assert begin(other)

    rig.act(begun[0], "cancel")
    assert due() == [next(key for key in many if key not in begun)]


def test_a_refused_model_names_the_backend_that_could_not_be_asked(rig, services):
    with SimEngine(model="first") as healthy, SimEngine(api_key="secret") as locked:
        add_listed_earlier(services, "a", healthy, {"first": {}})
        add_listed_earlier(services, "b", locked, None)
        batch_id = rig.create(chat_lines(1))
        rig.work()
    [problem] = rig.batch(batch_id)["errors"]["data"]
    assert problem["message"].endswith("The backend b may serve it, but answers HTTP 401.")


def test_settings_beside_the_body_fail_a_check_and_the_batch(rig):
    lines = chat_lines(3)
    lines[0] |= {"label": "mine", "max_tokens": 8, "stop": None}
    lines[1] |= {"seed": 0}
    lines[2] |= {"system": "Be brief."}
    problems = rig.batch(rig.start(lines))["errors"]["data"]
    assert [(problem["line"], problem["param"]) for problem in problems] == [
        (2, "seed"),
        (3, "system"),
    ]
    assert check_file(io.BytesIO(jsonl(lines))).problem_count == 2


def test_a_field_of_another_engine_s_passes_once_the_contract_lists_it(rig):
    lines = [{"custom_id": "a", "body": {"prompt": "Hi", "grammar": 'root ::= "a"'}}]
    [problem] = rig.batch(rig.start(lines))["errors"]["data"]
    assert "ignore 'grammar' on /v1/completions" in problem["message"]
    contract = {"text": "requests: {extra_fields: [grammar]}", "base_version": 0}
    rig.http.post("/slackwater/v1/contract/apply", json=contract).raise_for_status()
    live_contract(rig.services).refresh()
    rig.start(lines)
    assert [claim.body["grammar"] for claim in rig.claim()] == ['root ::= "a"']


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


def test_a_task_learns_of_a_cancel_without_waiting_to_renew_its_lease(rig, services, monkeypatch):
    monkeypatch.setattr(leases, "_LOOKS_PER_RENEWAL", 10_000)
    batch_id, stopped = rig.create(chat_lines(1)), []

    def has_stopped(lease):
        try:
            lease.check()
        except LeaseLost:
            stopped.append(True)
        return stopped

    def work(lease):
        rig.act(batch_id, "cancel")
        wait_until(lambda: has_stopped(lease))

    leases.acquire(services, batch_id, [BatchStatus.VALIDATING], lambda: False).run(work)
    assert stopped
