"""The plugin in a real vLLM. The tests share one server, and the last one breaks its plugin.

It is installed from the checkout's git URL, so these tests see only what has been committed.
"""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest

from slackwater import submit_batch
from slackwater_vllm.settings import KEY_VARIABLE, SALT_PREFIX, PluginSettings
from tests.doctor.test_doctor import examine
from tests.support.real_vllm import ROOT, real_vllm
from tests.support.stack import Stack, chat_lines, jsonl, wait_until

pytestmark = [pytest.mark.real_vllm, pytest.mark.timeout(600)]

SLOTS, KEY = 4, "the operator's key"
FLAGS = (
    f"--max-num-seqs {SLOTS} --block-size 128 --num-gpu-blocks-override 10 --max-model-len 512 "
    "--max-num-queued-reqs 12 --max-num-queued-tokens 1500 "
    "--enable-auto-tool-choice --tool-call-parser hermes "
    '--structured-outputs-config {"backend":"xgrammar","disable_any_whitespace":true}'
)
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}, "warm": {"type": "boolean"}},
    "required": ["colour", "warm"],
    "additionalProperties": False,
}
KINDS = [
    {"response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": SCHEMA}}},
    {
        "tools": [{"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "paint"}},
    },
    {"temperature": 1.0, "seed": 7, "max_tokens": 16},
]


class Server:
    def __init__(self, folder, http):
        self.folder, self.http, self.url = folder, http, str(http.base_url)

    def log(self):
        return (self.folder / "log").read_text()

    def events(self):
        # The last line may be half written.
        return [json.loads(line) for line in (self.folder / "events").read_text().split("\n")[:-1]]

    def gauge(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))

    def ask(self, body):
        return self.http.post("/v1/chat/completions", json=body).raise_for_status().json()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    (folder / "events").touch()
    variables = {
        "PLUGIN_SOURCE": f"git+{ROOT.as_uri()}#subdirectory=plugin",
        "PLUGIN_TARGET": str(folder / "installed"),
        "PYTHONPATH": str(Path(__file__).parent / "spy"),
        "SPY_FOLDER": str(folder),
        KEY_VARIABLE: KEY,
    }
    with (
        real_vllm(folder, "plugin", FLAGS, **variables) as url,
        httpx2.Client(base_url=url, timeout=300, trust_env=False) as http,
    ):
        yield Server(folder, http)


@pytest.fixture(scope="module")
def stack(tmp_path_factory, server):
    with Stack(tmp_path_factory.mktemp("stack"), server.url) as running:
        yield running


def figures(stack):
    backends = stack.http.get("/slackwater/v1/backends").json()["data"]
    return backends[0]["figures"] if backends else {}


@contextmanager
def chatting(server):
    """A chat that fails makes the test fail."""
    stop, body = threading.Event(), chat_lines(1, max_tokens=12, ignore_eos=True)[0]["body"]

    def chat():
        while not stop.is_set():
            assert server.ask(body)["usage"]["completion_tokens"] == 12
            stop.wait(1.0)

    with ThreadPoolExecutor(1) as pool:
        user = pool.submit(chat)
        try:
            yield
        finally:
            stop.set()
        user.result()


def gist(body):
    """All of an answer but its ids, which are random."""
    (choice,) = body["choices"]
    calls = [call["function"] for call in choice["message"].get("tool_calls") or ()]
    return choice["message"]["content"], calls, choice["finish_reason"]


def test_a_chat_starts_within_one_step_though_a_flood_holds_every_slot_and_the_kv(server):
    def body(first, tokens, **more):
        return {"model": "test-model", "prompt": [first] * tokens, "ignore_eos": True, **more}

    with ExitStack() as flood:
        for n in range(3 * SLOTS):
            # Each holds two blocks from its first token to its last.
            batch = body(100 + n, 129, max_tokens=120, priority=10, stream=True)
            flood.enter_context(server.http.stream("POST", "/v1/completions", json=batch))
        wait_until(lambda: server.gauge("vllm:kv_cache_usage_perc") > 0.85, 120, server.log)
        assert server.gauge("slackwater_plugin_batch_requests") > SLOTS
        assert server.gauge("vllm:num_requests_waiting") == 0
        # The flood has reached vLLM's limit on requests, and stock vLLM would answer 503.
        server.http.post("/v1/completions", json=body(99, 400, max_tokens=2)).raise_for_status()

    events = server.events()
    (chat,) = [event for event in events if event.get("priority") == 0]
    assert (chat["running"], chat["free_blocks"]) == (SLOTS, 1)
    step = next(event for event in events[events.index(chat) :] if "step" in event)
    assert step["step"] == {chat["added"]: 400}
    # One gave up its slot, and another the rest of the four blocks.
    assert len(step["preempted"]) == 2


def test_only_the_operator_s_key_changes_the_bound(server):
    def slowdown_after(settings, key):
        body = {"model": "test-model", "prompt": "a", "max_tokens": 1, "priority": 10}
        salt = settings.to_salt(key, time.time())
        server.http.post("/v1/completions", json=body | {"cache_salt": salt}).raise_for_status()
        wait_until(lambda: not server.gauge("slackwater_plugin_batch_requests"), 60, server.log)
        return server.gauge("slackwater_plugin_slowdown")

    assert slowdown_after(PluginSettings(slowdown=9), "a guess") == 1.25
    assert slowdown_after(PluginSettings(slowdown=9), KEY) == 9
    assert slowdown_after(PluginSettings(), KEY) == 1.25


def test_schemas_tools_and_seeds_run_beside_chat_and_equal_the_direct_answers(
    server, stack, tmp_path
):
    lines = chat_lines(2 * len(KINDS), temperature=0, max_tokens=64)
    for line, kind in zip(lines, 2 * KINDS, strict=True):
        line["body"] |= kind
    (tmp_path / "in.jsonl").write_bytes(jsonl(lines))
    wait_until(lambda: figures(stack).get("sight") == "plugin", 60, stack.log)
    before = len(server.events())

    with chatting(server):
        job = submit_batch(tmp_path / "in.jsonl", base_url=stack.url)
        answers = {result.custom_id: gist(result.body) for result in job.results()}

    events = server.events()[before:]
    added = [event for event in events if event.get("priority", 0) >= 8]
    batch = {event["added"] for event in added if not event["salt"].startswith(SALT_PREFIX)}
    assert len(batch) == len(lines)
    steps = [event["step"].keys() for event in events if "step" in event]
    assert any(step & batch and step - batch for step in steps)
    assert figures(stack).items() >= {"sight": "plugin", "pauses": 0}.items()
    assert answers == {line["custom_id"]: gist(server.ask(line["body"])) for line in lines}
    assert json.loads(answers["r0"][0]).keys() == {"colour", "warm"}
    assert [call["name"] for call in answers["r1"][1]] == ["paint"], answers


def test_a_fault_in_the_plugin_leaves_chat_and_a_batch_running(server, stack):
    wait_until(lambda: figures(stack).get("sight") == "plugin", 60, stack.log)
    with chatting(server):
        batch_id = stack.submit(chat_lines(8, max_tokens=16, ignore_eos=True))
        wait_until(lambda: server.gauge("slackwater_plugin_batch_requests") > SLOTS, 60, stack.log)
        (server.folder / "fault").touch()
        wait_until(lambda: server.gauge("slackwater_plugin_active") == 0, 60, server.log)
        wait_until(lambda: figures(stack)["sight"] != "plugin", 60, stack.log)
    assert stack.wait(batch_id, seconds=200)["request_counts"]["completed"] == 8
    assert server.log().count("From now on this is vLLM's stock scheduler") == 1
    code, said = examine(server.url)
    assert code == 1 and "off in vLLM 0.32.0" in said and "it failed (RuntimeError)" in said

    server.ask(chat_lines(1)[0]["body"])
    assert stack.wait(stack.submit(chat_lines(2)), seconds=200)["request_counts"]["completed"] == 2
