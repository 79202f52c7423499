import gzip
import io
import json
import urllib.request

import pytest
from sqlalchemy import update

from app.backends.models import Backend
from app.contract.document import Contract
from app.fleet.registry import register
from app.inputs.check.counting import TokenCounter, TokenizerTime
from app.inputs.check.offline import check_file, survey
from app.inputs.check.prompts import Prompt, prompts_of
from app.inputs.check.sizing import Sizing
from app.inputs.reading import read_requests
from tests.support.batch_files import CHAT, jsonl, row
from tests.support.engine import SimEngine

CONTEXT = 500
LONG = "wave " * 600


@pytest.fixture(scope="module")
def engine():
    with SimEngine(max_model_len=CONTEXT) as running:
        yield running


def add_backend(services, url, context=CONTEXT):
    register(services.db, url)
    with services.db.write() as session:
        session.execute(update(Backend).values(models={"test-model": {"max_model_len": context}}))


@pytest.fixture
def check(client, http):
    def run(*rows):
        file = client.files.create(file=jsonl(*rows), purpose="batch")
        reply = http.post("/slackwater/v1/check", json={"input_file_id": file.id})
        assert reply.status_code == 200, reply.text
        return reply.json()

    return run


def places(findings):
    return [(finding["line"], finding["code"]) for finding in findings]


def line(url, **body):
    return {"custom_id": "a", "url": url, "body": {"model": "test-model"} | body}


def test_offline_every_bad_line_at_once():
    content = jsonl(row("a"), *[b"{"] * 150, row("a", model="other"), row("b", messages=[]))
    report = check_file(io.BytesIO(gzip.compress(content))).model_dump(mode="json")
    assert (report["ok"], report["endpoint"], report["problem_count"]) == (False, CHAT, 151)
    assert [problem["line"] for problem in report["problems"]] == list(range(2, 153))
    assert places(report["warnings"]) == [(153, "invalid_request")]
    assert report["models"] == {"test-model": 2, "other": 1}


def test_with_a_server(services, engine, check):
    add_backend(services, engine.url)
    good = row("a", max_tokens=7, n=2)
    report = check(good, row("b", LONG), row("c", model="typo"), row("d", chat_template="x"))
    assert places(report["problems"]) == [(3, "model_not_found")]
    assert places(report["warnings"]) == [(2, "context_length_exceeded"), (4, "field_not_allowed")]
    used = engine.answer(CHAT, row("a", max_tokens=1)["body"])["usage"]["prompt_tokens"]
    assert report["tokens"] == {"input": used, "max_output": 14, "exact": True}
    assert engine.requests == []


@pytest.mark.parametrize(
    ("request_line", "fits"),
    [
        (line("/v1/completions", prompt=[1] * (CONTEXT - 1)), True),
        (line("/v1/completions", prompt=[[1], [1] * CONTEXT]), False),
        (line("/v1/embeddings", input=[1] * CONTEXT), True),
        (line("/v1/embeddings", input=["wave " * 300] * 3), True),
        (line("/v1/embeddings", input=["short", LONG]), False),
        (line("/v1/embeddings", input=LONG, truncate_prompt_tokens=-1), True),
        (line("/v1/responses", input="Hi", instructions=LONG), False),
        (line("/v1/rerank", query="wave " * 300, documents=["a", "wave " * 300]), False),
        (line(CHAT, messages=[{"role": "user", "content": "x" * 1_000_000}]), False),
        (line(CHAT, messages=[7, {"role": 1, "content": {"a": []}}], n="2", max_tokens=[]), True),
    ],
    ids=lambda value: value["url"] if isinstance(value, dict) else "",
)
def test_each_sequence_is_held_to_the_context(services, engine, check, request_line, fits):
    add_backend(services, engine.url)
    report = check(request_line)
    assert report["ok"]
    assert places(report["warnings"]) == ([] if fits else [(1, "context_length_exceeded")])


def test_media_never_go_to_the_tokenizer():
    parts = [
        {"type": "text", "text": "Hi", "image_url": "data:,"},
        {"image_url": {"url": "data:,"}},
    ]
    [prompt] = prompts_of(CHAT, {"messages": [{"role": "user", "content": parts, "audio": {}}]})
    assert prompt.fields == {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    }
    assert not prompt.is_whole


def test_without_a_tokenizer_the_figures_are_marked_as_estimates(services, check):
    with SimEngine(tokenize=False) as engine:
        add_backend(services, engine.url)
        report = check(row("a"), row("b", LONG))
    assert "about" in report["warnings"][0]["message"]
    assert report["tokens"]["input"] > 0
    assert (report["tokens"]["exact"], report["tokens"]["max_output"]) == (False, None)


def test_when_time_is_spent_only_long_prompts_are_still_counted(engine):
    backend = Backend(url=engine.url, models={"test-model": {"max_model_len": CONTEXT}})
    sizing = Sizing({"test-model": backend}, Contract().requests, "default", TokenizerTime(15))
    report = survey(read_requests(io.BytesIO(jsonl(row("a"), row("b", LONG)))), sizing.examine)
    assert "about" not in report.warnings[0].message
    assert not sizing.totals().exact


def test_estimates_from_short_prompts_hold_for_a_long_one(engine):
    counter = TokenCounter(Backend(url=engine.url), "test-model", TokenizerTime())
    short, longer, long = (
        Prompt({"messages": row("a", "wave " * words)["body"]["messages"]})
        for words in (1, 99, 9000)
    )
    assert all(counter.count(prompt).is_exact for prompt in (short, longer))
    counter.is_available = False
    assert counter.count(long).tokens == pytest.approx(9000, rel=0.1)


def test_before_any_backend_has_answered(check):
    report = check(row("a", model="anything"))
    assert (report["ok"], report["tokens"]) == (True, None)
    assert "No backend" in report["notes"][0]


def test_bad_requests(http):
    route = "/slackwater/v1/check"
    assert http.post(route, json={"input_file_id": "file-none"}).status_code == 404
    reply = http.post(route, json={"input_file_id": "file-none", "endpoint": "/v1/videos"})
    assert reply.json()["error"]["param"] == "endpoint"


@pytest.mark.real_vllm
def test_counts_equal_what_vllm_reports_afterwards(services, check, vllm_url):
    add_backend(services, vllm_url, context=4096)
    parts = [{"type": "text", "text": "Nenne eine Tide 🌊"}, {"type": "text", "text": "Kurz."}]
    for request_line in (
        line(CHAT, messages=[{"role": "user", "content": parts}], max_tokens=1),
        line("/v1/completions", prompt=["The tide is", "潮"], max_tokens=1),
        line("/v1/responses", input="Name a tide.", instructions="Be brief.", max_output_tokens=1),
    ):
        body = json.dumps(request_line["body"]).encode()
        call = urllib.request.Request(
            vllm_url + request_line["url"], body, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(call) as reply:
            usage = json.load(reply)["usage"]
        tokens = check(request_line)["tokens"]
        assert tokens["exact"]
        assert tokens["input"] == usage.get("prompt_tokens", usage.get("input_tokens"))
    assert places(check(row("a", "wave " * 5000))["warnings"]) == [(1, "context_length_exceeded")]
