"""Each rule of the contract, as the engine sees it behind the whole running service."""

import json
import textwrap
from collections import Counter
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from app.fleet import registry
from app.infra.db import Database
from slackwater._cli import main
from tests.support.engine import SimEngine
from tests.support.policy import As, chat_line, ok, remove_backend
from tests.support.stack import Stack, wait_until

OPERATOR_KEY = "the-operator-key-of-these-tests"


@pytest.fixture(scope="module")
def engine():
    with SimEngine() as running:
        yield running


@pytest.fixture(scope="module")
def stack(tmp_path_factory, engine):
    folder = tmp_path_factory.mktemp("contract")
    (folder / "start.yaml").write_text("prefill: {passing_seconds: 5}\n")
    env = {"SLACKWATER_OPERATOR_KEY": OPERATOR_KEY}
    with Stack(folder, f"main={engine.url}", "--contract", "start.yaml", env=env) as running:
        yield running


@pytest.fixture
def boss(stack, engine):
    engine.requests.clear()
    return As(stack.http, OPERATOR_KEY)


@pytest.fixture(scope="module")
def tenants(stack):
    return [As(stack.http, OPERATOR_KEY).new_key(name, tenant=name) for name in ("a", "b")]


def lines(tag, count, words=1, **body):
    """Lines that carry their tag to the engine. No two prompts start alike."""
    body = {"max_tokens": 2, "user": tag, **body}
    return [chat_line(n, f"{n:04} " + "word " * words, **body) for n in range(count)]


def tags(engine):
    return [seen.body["user"] for seen in list(engine.requests) if "user" in seen.body]


def make_live(boss, stack, text):
    """Apply, and return once the dispatcher has run a line under the new version."""
    ok(boss.apply(textwrap.dedent(text) + "\nprefill: {long_prompt_tokens: 100000}"))
    stack.wait(ok(boss.submit([chat_line(0, max_tokens=1)]))["id"])


def wait(who, batch, status="completed"):
    return wait_until(lambda: (now := who.batch(batch["id"]))["status"] == status and now)


@contextmanager
def hanging(engine):
    engine.hang = True
    try:
        yield
    finally:
        engine.hang = False


@contextmanager
def competing(boss, *submissions):
    """These batches, read under a hold so that they start together, and cancelled afterwards."""
    batches = []
    try:
        ok(boss.post("/slackwater/v1/hold"))
        try:
            for who, *rest in submissions:
                batches.append((who, ok(who.submit(*rest))))
            for who, batch in batches:
                wait(who, batch, "in_progress")
        finally:
            ok(boss.post("/slackwater/v1/release"))
        yield
    finally:
        for who, batch in batches:
            who.post(f"/v1/batches/{batch['id']}/cancel")
        for who, batch in batches:
            wait_until(lambda w=who, b=batch: w.batch(b["id"])["status"] != "cancelling")


def served_once_both_run(engine, count):
    def window():
        order = tags(engine)
        start = max(map(order.index, set(order))) if len(set(order)) > 1 else len(order)
        return len(order) >= start + count and order[start : start + count]

    return Counter(wait_until(window))


def test_the_commands(stack, boss, tmp_path):
    def run(*words, code=0):
        env = {"SLACKWATER_URL": stack.url, "SLACKWATER_API_KEY": OPERATOR_KEY}
        result = CliRunner().invoke(main, [str(word) for word in words], env=env)
        assert result.exit_code == code, result.output
        return result.output

    assert "passing_seconds: 10.0 -> 5.0" in run("contract", "diff", 0, 1)
    path = tmp_path / "contract.yaml"
    path.write_text("format: 1\nresune: 1\n")
    assert "line 2: resune: unknown key" in run("contract", "apply", path, code=1)
    path.write_text('"\\a": 1\n')
    assert "line 1: \\x07: unknown key" in run("contract", "apply", path, code=1)
    full = "limits: {queued_tokens: 1}, when_full: {action: reroute, to: gone}"
    path.write_text(f"classes: {{batch: {{priority: 10, {full}}}}}", encoding="utf-8-sig")
    assert "refused:\nline 1: classes.batch" in run("contract", "apply", path, code=1)
    path.write_text("default_class: review\n")
    assert "review (jobs, priority 8, the default)" in run("contract", "show", path)
    assert "default_class: " in run("contract", "diff", path)
    assert "is live." in run("contract", "apply", path, "-m", "Trying review")
    assert "Nothing to change" in run("contract", "apply", path)
    assert run("contract", "show", "--yaml") == path.read_text()
    assert "vllm serve MODEL --scheduling-policy priority" in run("contract", "show")
    assert "default_class: " in run("contract", "rollback")
    assert all(part in run("contract", "history") for part in ("Trying review", "Restores"))

    key = json.loads(
        run("keys", "create", "etl", "--class", "batch", "--open-batches", 3, "--json")
    )
    assert "open_batches=3" in run("keys", "list")
    ok(As(stack.http, key["secret"]).get("/v1/files"))
    run("keys", "revoke", "etl")
    assert As(stack.http, key["secret"]).get("/v1/files").status_code == 401
    assert "key.revoke" in run("audit", "--limit", 1)


def test_what_a_line_may_be_and_how_it_reaches_the_engine(stack, boss, engine, tenants):
    contract = """
    classes:
      batch: {priority: 13, limits: {prompt_tokens: 100, max_tokens: 9, default_max_tokens: 3}}
    requests: {engine_fields: [vllm_xargs]}
    """
    make_live(boss, stack, contract)
    picture = [{"type": "image_url", "image_url": {"url": f"{engine.url}/picture.png"}}]
    batch = [
        chat_line(0, user="plain", priority=-5),
        chat_line(1, user="allowed", vllm_xargs={"a": 1}, priority=30),
        chat_line(2, user="refused", max_tokens=10),
        chat_line(3, "word " * 200, user="refused"),
        chat_line(4, user="refused", chat_template="{{ 1 }}"),
        chat_line(5, picture, user="refused"),
    ]
    results = stack.lines(wait(boss, ok(boss.submit(batch)))["id"])
    errors = {row["custom_id"]: row["response"]["body"].get("error", {}) for row in results}
    assert [errors[f"r{n}"].get("code") for n in range(6)] == [
        *(None, None, "max_tokens_exceeded", "prompt_tokens_exceeded"),
        *("field_not_allowed", "media_url_not_allowed"),
    ]
    wait(tenants[0], ok(tenants[0].submit([chat_line(0, user="other")])))
    sent = {seen.body["user"]: seen for seen in engine.requests if "user" in seen.body}
    assert {tag: seen.priority for tag, seen in sent.items()} == {
        "plain": 13,
        "allowed": 30,
        "other": 13,
    }
    assert sent["plain"].body["max_tokens"] == 3
    plain, allowed, other = (sent[tag].body["cache_salt"] for tag in ("plain", "allowed", "other"))
    assert plain == allowed != other


def test_a_key_runs_only_its_own_models(boss):
    user = boss.new_key("narrow", models=["another-model"])
    failed = wait(user, ok(user.submit(lines("narrow", 1))), "failed")
    assert failed["errors"]["data"][0]["code"] == "model_not_allowed"


def test_an_engine_without_priority_is_sent_none(stack, boss, engine):
    make_live(boss, stack, "backends: {main: {engine: tgi}}")
    engine.requests.clear()
    wait(boss, ok(boss.submit(lines("tgi", 3))))
    assert engine.priorities == {None}


def test_ten_lines_do_not_wait_behind_thousands(stack, boss, engine):
    make_live(boss, stack, "classes: {batch: {priority: 10, limits: {open_requests: 4}}}")
    with competing(boss, (boss, lines("many", 3000))):
        wait(boss, ok(boss.submit(lines("ten", 10))))
        assert served_once_both_run(engine, 30)["ten"] == 10


def test_tenants_get_equal_tokens_whatever_their_prompts(stack, boss, engine, tenants):
    make_live(boss, stack, "classes: {batch: {priority: 10, limits: {open_requests: 4}}}")
    short, long = (tenants[0], lines("short", 2000, 10)), (tenants[1], lines("long", 400, 200))
    # A second batch earns its tenant nothing.
    with competing(boss, short, long, (tenants[1], lines("long", 400, 200))):
        served = served_once_both_run(engine, 330)
    tokens = [
        served[own[0]["body"]["user"]]
        * engine.answer("/v1/chat/completions", own[0]["body"])["usage"]["total_tokens"]
        for _, own in (short, long)
    ]
    assert min(tokens) / max(tokens) > 0.9


def test_background_gets_its_share_under_endless_batch_work(stack, boss, engine):
    contract = """
    classes:
      batch: {priority: 10}
      background: {priority: 20, min_share: 0.2}
    """
    make_live(boss, stack, contract)
    with competing(boss, (boss, lines("batch", 3000)), (boss, lines("low", 2000), "background")):
        wait_until(lambda: tags(engine).count("batch") >= 600)
    # Until it has an answer its requests are taken to be long, so it starts late and then catches
    # up. Counting from its own first request would take that for more than its share.
    served = [tag for tag in tags(engine) if tag in ("batch", "low")][:600]
    assert 0.17 <= served.count("low") / 600 <= 0.25


def test_fcfs_keeps_the_order_of_arrival(stack, boss, engine, tenants):
    contract = "classes: {batch: {priority: 10, order: fcfs, limits: {open_requests: 1}}}"
    make_live(boss, stack, contract)
    # Cancelled requests of the test before can reach the engine late, but not after that line.
    engine.requests.clear()
    with hanging(engine):
        wait(tenants[1], ok(tenants[1].submit(lines("first", 30))), "in_progress")
        second = wait(tenants[0], ok(tenants[0].submit(lines("second", 3))), "in_progress")
    wait(tenants[0], second)
    assert tags(engine) == ["first"] * 30 + ["second"] * 3


def test_a_queued_batch_runs_once_its_class_has_room(stack, boss, engine):
    make_live(boss, stack, "classes: {batch: {priority: 10, limits: {queued_tokens: 100}}}")
    with hanging(engine):
        ok(boss.submit(lines("inside", 30)))
        queued = wait(boss, ok(boss.submit(lines("outside", 3))), "in_progress")
    assert queued["slackwater"]["admission"]["outcome"] == "queued"
    wait(boss, queued)
    assert tags(engine) == ["inside"] * 30 + ["outside"] * 3


def test_open_requests_and_the_timeout_hold(stack, boss, engine):
    limits = "{open_requests: 1, timeout_seconds: 0.3}"
    make_live(boss, stack, f"classes: {{batch: {{priority: 10, limits: {limits}}}}}")
    with hanging(engine):
        batch = wait(boss, ok(boss.submit(lines("slow", 2))))
    assert [row["error"]["code"] for row in stack.lines(batch["id"])] == ["request_timeout"] * 2
    first, second = (seen for seen in engine.requests if "user" in seen.body)
    assert first.disconnected
    assert second.at - first.at > (first.ended_at - first.at) / 2


def test_a_rerouted_batch_runs_on_that_backend_alone(stack, boss, engine):
    with SimEngine() as spare:
        db = Database(stack.settings.database)
        registry.register(db, f"spare={spare.url}")
        full = "limits: {queued_tokens: 100}, when_full: {action: reroute, to: spare}"
        ok(boss.apply(f"classes: {{batch: {{priority: 10, {full}}}}}"))
        wait(boss, ok(boss.submit(lines("rerouted", 20))))
        remove_backend(db, "spare")
        db.close()
    assert (tags(spare), tags(engine)) == (["rerouted"] * 20, [])
