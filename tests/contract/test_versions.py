import json
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import pytest

from app.access.caller import LOCAL_CALLER
from app.contract import versions, views
from app.contract.live import LiveContract
from app.contract.measurements import HARVEST, SLOWDOWN, TPOT, TTFT, record_measurement
from app.contract.schemas import ApplyRequest
from tests.support.policy import CONTRACT, As, ok, refused
from workers.cli.contract import apply_at_start

LOOSE = "# Looser.\nbound: {slowdown: 2}\n"
STRICT = "evidence: {required: true}\n"


@pytest.fixture
def api(http):
    return As(http)


def validate(api, text, slowdown=1.1, harvest=0.5):
    ratios = {f"{kind}_{at}_ratio": slowdown for kind in ("ttft", "tpot") for at in ("p50", "p95")}
    figures = {**ratios, "ttft_p95_seconds": 0.4, "tpot_p95_seconds": 0.04, "harvest": harvest}
    run = {"engine": "a test's figures", "live_version": 0, "candidate": figures, "live": figures}
    return ok(api.post(f"{CONTRACT}/validate", text=text, **run))


def roll_back(api, **options):
    base = ok(api.get(CONTRACT))["version"]
    return api.post(f"{CONTRACT}/rollback", base_version=base, **options)


def observe(services, version, *, tpot, tokens=100, seconds=40.0, slowdown=1.1):
    figures = {HARVEST: tokens, TTFT: 0.2, TPOT: tpot, SLOWDOWN: slowdown}
    with services.db.write() as session:
        record_measurement(session, version, "gpu", seconds, figures)


def test_apply_stores_a_version_that_other_processes_see(api, services):
    elsewhere = LiveContract(services.db)
    assert elsewhere.current().bound.slowdown == 1.25
    applied = ok(api.apply(LOOSE, reason="More harvest", author="sam"))
    assert applied == {"version": 1, "changes": ["bound.slowdown: 1.25 -> 2.0"]}
    shown = ok(api.get(CONTRACT))
    assert (shown["text"], shown["author"], shown["reason"]) == (
        LOOSE,
        "sam (local)",
        "More harvest",
    )
    elsewhere.refresh()
    assert (elsewhere.version, elsewhere.cached.bound.slowdown) == (1, 2)

    assert ok(api.apply("bound:\n  slowdown: 2.0", base_version=0)) == {"version": 1, "changes": []}


def test_a_stored_declaration_makes_no_engine_vllm_unless_it_says_so(api, services):
    ok(api.apply("backends: {a: {open_requests: 4}, b: {engine: vllm}}"))
    stored, models = LiveContract(services.db).current(), {"m": {"id": "m", "owned_by": "openai"}}
    assert [stored.engine(name, models).name for name in "ab"] == ["other", "vllm"]


def test_of_applies_at_once_one_wins_and_the_others_are_told(api):
    with ThreadPoolExecutor(4) as pool:
        texts = [f"bound: {{slowdown: {number}}}" for number in (2, 3, 4, 5)]
        replies = list(pool.map(lambda text: api.apply(text, base_version=0), texts))
    (winner,) = [text for text, reply in zip(texts, replies, strict=True) if reply.is_success]
    assert ok(api.get(CONTRACT))["text"] == winner
    for reply in replies:
        assert reply.is_success or "Version 1" in refused(reply, 409, "version_conflict")


def test_a_refused_change_leaves_the_live_version(api):
    assert "line 2: bond: unknown" in refused(api.apply("\nbond: 1"), 400, "invalid_contract")
    assert "newest" in refused(api.apply("evidence: {rollback_to: 4}"), 400, "invalid_contract")
    refused(roll_back(api), 409, "conflict")
    refused(roll_back(api, to=7), 404, "not_found")

    ok(api.apply("classes: {batch: {priority: 10}, evals: {priority: 12}}"))
    batch = ok(api.submit_tokens(1, "evals"))
    cause = "classes.evals: this job class cannot be removed"
    removal = api.apply("\nclasses: {batch: {priority: 10}}")
    assert f"line 2: {cause}" in refused(removal, 400, "invalid_contract")
    assert cause in refused(roll_back(api), 400, "invalid_contract")
    assert ok(api.get(CONTRACT))["version"] == 1

    api.cancel(batch["id"])
    assert ok(roll_back(api))["version"] == 2


def test_a_required_report_must_exist_pass_and_be_fresh(api):
    assert "no report" in refused(api.apply(STRICT), 409, "evidence_required")
    assert not validate(api, STRICT, harvest=0.01)["passed"]
    assert "failed" in refused(api.apply(STRICT), 409, "evidence_required")
    assert validate(api, STRICT)["passed"]
    ok(api.apply(STRICT))
    assert ok(api.get(CONTRACT))["report"]["passed"]

    requantized = STRICT + "backends: {'*': {quantization: fp8}}"
    assert "stale" in refused(api.apply(requantized), 409, "evidence_required")
    refused(api.apply("evidence: {required: false}"), 409, "evidence_required")
    ok(api.apply(requantized, force=True))
    shown = ok(api.get(CONTRACT))
    assert (shown["forced"], shown["evidence"]) == (True, "stale")


def test_each_bound_is_judged_and_a_failure_blocks_even_where_none_is_required(api):
    text = "bound: {ttft_seconds: 0.5, tpot_seconds: 0.03}"
    checks = validate(api, text)["checks"]
    assert [check["name"] for check in checks if not check["passed"]] == ["TPOT p95, seconds"]
    assert len(checks) == 7
    refused(api.apply(text), 409, "evidence_required")


def test_rollback_goes_where_the_contract_says_and_batches_record_their_versions(api):
    ok(api.apply(LOOSE))
    batch = ok(api.submit_tokens(1))
    ok(api.apply("default_class: review"))
    ok(api.apply("evidence: {rollback_to: 1}"))
    ok(roll_back(api))
    shown = ok(api.get(CONTRACT))
    assert (shown["version"], shown["restores"], shown["text"]) == (4, 1, LOOSE)
    assert api.batch(batch["id"])["slackwater"]["contract_versions"] == [1, 2, 3, 4]
    page = ok(api.get(f"{CONTRACT}/history", after=4, limit=2))
    assert ([row["version"] for row in page["data"]], page["has_more"]) == ([3, 2], True)


@pytest.mark.parametrize(
    ("after", "warning"),
    [
        ({"tpot": 0.025}, None),
        ({"tpot": 0.06, "seconds": 2.0}, None),
        ({"tpot": 0.015, "tokens": 20}, None),
        ({"tpot": 0.06}, "time per token went from 20 to 60 ms"),
        ({"tpot": 0.02, "slowdown": 3.0}, "3.00 times slower"),
        ({"tpot": 0.02, "tokens": 20}, "from 100 to 20 tokens a second"),
    ],
    ids=["drift", "too brief", "harvest traded", "latency", "slowdown", "harvest lost"],
)
def test_a_regression_is_logged_once_and_names_the_way_back(services, caplog, after, warning):
    observe(services, 0, tpot=0.02)
    # The first is never measured, so the comparison passes over it.
    for base, text in enumerate(["default_class: review", LOOSE]):
        versions.apply(services.db, LOCAL_CALLER, ApplyRequest(text=text, base_version=base))
    with caplog.at_level(logging.WARNING):
        observe(services, 2, **after)
        observe(services, 2, **after)
    shown = views.show(services, None).model_dump()
    assert shown["previous"]["measured"]["gpu"]["chat_tpot"] == pytest.approx(0.02)
    assert shown["regressions"] == caplog.messages
    assert len(caplog.messages) == bool(warning)
    for message in caplog.messages:
        assert warning in message
        assert message.endswith("slackwater contract rollback --to 0")


def test_a_restart_with_the_same_file_does_not_undo_a_rollback(api, services, tmp_path):
    path = tmp_path / "contract.yaml"
    path.write_text(LOOSE)
    apply_at_start(services, path)
    apply_at_start(services, path)
    assert ok(roll_back(api))["version"] == 2
    apply_at_start(services, path)
    assert ok(api.get(CONTRACT))["version"] == 2

    path.write_text(STRICT)
    with pytest.raises(click.ClickException, match="requires a passing report"):
        apply_at_start(services, path)
    path.write_text("default_class: review")
    apply_at_start(services, path)
    assert ok(api.get(CONTRACT))["version"] == 3


def test_the_published_schema_is_current(api):
    published = Path(__file__).parents[2] / "docs" / "contract.schema.json"
    assert json.loads(published.read_text()) == ok(api.get(f"{CONTRACT}/schema"))
