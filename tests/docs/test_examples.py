"""Runs the manual's examples against the whole service, a page at a time and in their order."""

import ast
import asyncio
import gzip
import http.server
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import openai
import pandas
import pytest
from click.testing import CliRunner

import slackwater
from slackwater._cli import main
from tests.support.engine import SimEngine, error
from tests.support.manual import ROOT, blocks
from tests.support.policy import As, ok
from tests.support.stack import Stack

KEY = "the-operator-key-of-these-tests"
GUIDES = ["README", "docs/first-batch", "docs/tables", "docs/production"]
PAGES = [*GUIDES, "docs/clients", "docs/files", "docs/contract", "docs/access", "docs/flex"]
PAGES += ["docs/sources", "docs/validity", "docs/deadlines"]
# These install, start a service, take minutes or need another program.
# Other tests run them, or only read them.
SET_UP = re.compile(
    r"(make|pip|git|cd|python3?|vllm|docker|curl|open|source|\.) |\S*/|export SLACKWATER_OPERATOR"
    r"|slackwater (serve|run|demo|bench|sim-engine|doctor|prove)\b"
)
COMMAND = re.compile(r"(?:export (\w+)=\$\()?slackwater ([^$>|]*?)\)?(?: > (\S+))?")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    def reject_poison(seen):
        return error(400, "Poisoned.") if b"poison" in seen.raw else None

    flags = "--alias", "llama=test-model", "--webhook-allow", "127.0.0.1"
    folder, env = tmp_path_factory.mktemp("manual"), {"SLACKWATER_OPERATOR_KEY": KEY}
    with (
        SimEngine(intercept=reject_poison) as engine,
        Stack(folder, engine.url, *flags, env=env) as running,
    ):
        # A short validation, and something to roll back.
        brief = "evidence: {max_slowdown: 1000, min_harvest: 0, workload: {chats: 10}}"
        ok(As(running.http).apply(brief))
        yield running


@pytest.fixture
def reader(stack, tmp_path, monkeypatch):
    """Someone with the files and variables that the pages take for granted."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    requests = Path(shutil.copy(ROOT / "examples/requests.jsonl", tmp_path))
    (tmp_path / "requests.jsonl.gz").write_bytes(gzip.compress(requests.read_bytes()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLACKWATER_URL", stack.url)
    monkeypatch.setenv("SLACKWATER_API_KEY", KEY)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return Reader(stack)


class Reader:
    def __init__(self, stack):
        self.replaced = {"http://127.0.0.1:8080": stack.url}
        prompts = ["Why is the sea salty?", "poison"]
        self.names = {name: getattr(slackwater, name) for name in slackwater.__all__}
        self.names |= {"client": stack.openai, "OpenAI": openai.OpenAI, "Path": Path}
        self.names |= {"pandas": pandas, "prompts": prompts, "texts": prompts}
        self.names["rows"] = lambda: prompts
        self.ran = 0

    def follow(self, language, code):
        for written, meant in self.replaced.items():
            code = code.replace(written, meant)
        if language == "python":
            self.run_python(re.sub(r'api_key="\w+"', f'api_key="{KEY}"', code))
        elif language == "sh" and "\nif " in code:
            self.keep_to_our_servers(code)
            subprocess.run(["bash", "-c", code], check=True)
        elif language == "sh":
            for line in code.splitlines():
                line = re.sub(r"(^|\s+)#.*", "", line)
                if line and not SET_UP.match(line):
                    self.run_command(line)

    def run_python(self, code):
        self.keep_to_our_servers(code)
        compiled = compile(code, "<example>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if awaitable := eval(compiled, self.names):
            asyncio.run(awaitable)
        self.ran += 1

    def run_command(self, line):
        """In this process, since a new one takes a second to start."""
        self.keep_to_our_servers(line)
        command = COMMAND.fullmatch(line)
        assert command, f"neither a command nor a known step of setting up: {line}"
        variable, words, path = command.groups()
        result = CliRunner().invoke(main, shlex.split(words), catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"
        if variable:
            os.environ[variable] = result.stdout.strip()
        if path:
            Path(path).write_text(result.stdout)
        self.ran += 1

    def keep_to_our_servers(self, code):
        assert set(re.findall(r"https?://[\w.:-]+", code)) <= set(self.replaced.values())


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_run(reader, page):
    for language, code in blocks(f"{page}.md"):
        reader.follow(language, code)
    assert reader.ran


def test_the_webhook_examples_receive_the_end_of_a_batch(reader):
    received = threading.Event()

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(204)
            self.end_headers()
            if b"batch_sample" not in body:
                reader.names |= {"body": body, "headers": dict(self.headers)}
                received.set()

    register, receive = (code for kind, code in blocks("docs/api.md") if kind == "python")
    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        assert "https://example.com" in register
        reader.replaced["https://example.com"] = f"http://127.0.0.1:{server.server_port}"
        reader.follow("python", register)
        slackwater.submit_batch(["Hello"], max_tokens=1)
        assert received.wait(60)
        reader.names["client"].webhooks.delete(reader.names["hook"].id)
        server.shutdown()
    reader.follow("python", receive)
    assert reader.names["batch"].status == "completed"
