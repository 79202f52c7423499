"""The package, installed alone and used from a project that has an `app` of its own."""

import json
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.sdk.relay import Relay
from tests.support.stack import Stack, chat_lines, clean_environment, jsonl

pytestmark = [pytest.mark.real_vllm, pytest.mark.timeout(600)]
CHECKOUT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
SERVER_PACKAGES = ["app", "workers", "migrations", "bench"]
# Two sampled tokens can be half an emoji, for which vLLM rightly gives no text.
LINES = chat_lines(200, max_tokens=2, temperature=0)
# The official client runs them all. The other ways in need only show that they work.
FEW = LINES[:16]

WITH_OPENAI = """
import os, time, openai
client = openai.OpenAI(base_url=os.environ["SLACKWATER_URL"] + "/v1", api_key="none")
file = client.files.create(file=open("all.jsonl", "rb"), purpose="batch")
batch = client.batches.create(
    input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
)
while batch.status in ("validating", "in_progress", "finalizing"):
    time.sleep(0.2)
    batch = client.batches.retrieve(batch.id)
client.files.content(batch.output_file_id).write_to_file("out.jsonl")
"""
WITH_SDK = """
import app
from slackwater import submit_batch
job = submit_batch("in.jsonl")
job.wait()
job.save("out.jsonl")
assert app.OWNER == "user"
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The `bin` folder of a fresh environment that has the wheel and what it depends on."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT], check=True)
    venv.create(folder / "env", symlinks=True)
    install = ["install", "--no-compile", "--constraint", CHECKOUT / "constraints.txt"]
    python = folder / "env/bin/python"
    subprocess.run([*PIP, "--python", python, *install, *folder.glob("*.whl")], check=True)
    return python.parent


@pytest.fixture
def project(tmp_path):
    for package in SERVER_PACKAGES:
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text('OWNER = "user"')
    (tmp_path / "all.jsonl").write_bytes(jsonl(LINES))
    (tmp_path / "in.jsonl").write_bytes(jsonl(FEW))
    return tmp_path


@pytest.fixture
def vllm(vllm_url):
    with Relay(vllm_url) as relay:
        yield relay


def assert_answered_at_priority_10(project, vllm, asked=FEW):
    output = project / "out.jsonl"
    lines = [json.loads(line) for line in output.read_text().splitlines()]
    assert [line["custom_id"] for line in lines] == [line["custom_id"] for line in asked]
    assert all(line["response"]["body"]["choices"][0]["message"]["content"] for line in lines)

    sent = [raw for call, raw in vllm.requests if call.endswith("/completions")]
    assert len(sent) >= len(asked)
    assert {json.loads(raw.partition(b"\r\n\r\n")[2])["priority"] for raw in sent} == {10}
    output.unlink()
    vllm.requests.clear()


def assert_no_server_package_on_the_import_path(programs):
    script = f"import importlib.util as u; print([p for p in {SERVER_PACKAGES} if u.find_spec(p)])"
    assert subprocess.check_output([programs / "python", "-I", "-c", script]) == b"[]\n"


def assert_dashboard_is_served(stack):
    page = stack.http.get("/").raise_for_status().text
    assets = re.findall(r'<(?:script|link) [^>]*(?:src|href)="(?!data:)([^"]+)"', page)
    assert any(asset.endswith(".js") for asset in assets)
    for asset in assets:
        assert stack.http.get(asset).raise_for_status().content


def installed_stack(programs, project, vllm):
    stack = Stack(project, vllm.url)
    stack.command[0] = programs / "python"
    return stack


def test_a_file_completes_through_the_openai_client_and_the_sdk(programs, project, vllm):
    assert_no_server_package_on_the_import_path(programs)
    with installed_stack(programs, project, vllm) as stack:
        assert_dashboard_is_served(stack)
        environment = clean_environment(SLACKWATER_URL=stack.url)
        for script, asked in [(WITH_OPENAI, LINES), (WITH_SDK, FEW)]:
            command = [programs / "python", "-c", script]
            subprocess.run(command, cwd=project, env=environment, check=True)
            assert_answered_at_priority_10(project, vllm, asked)


def test_a_file_completes_through_slackwater_run(programs, project, vllm):
    command = [programs / "slackwater", "run", "in.jsonl", "--backend", vllm.url, "-o", "out.jsonl"]
    subprocess.run(command, cwd=project, env=clean_environment(HOME=str(project)), check=True)
    assert_answered_at_priority_10(project, vllm)


def test_an_install_from_git_works_too(programs, project, vllm):
    """It takes the last commit, so it also finds a file that was never added."""
    install = ["install", "--no-compile", "--no-deps", "--force-reinstall"]
    source = f"git+{CHECKOUT.as_uri()}"
    subprocess.run([*PIP, "--python", programs / "python", *install, source], check=True)
    assert_no_server_package_on_the_import_path(programs)
    with installed_stack(programs, project, vllm) as stack:
        assert_dashboard_is_served(stack)
        assert stack.wait(stack.submit(LINES[:3]))["request_counts"]["completed"] == 3


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


@pytest.fixture(scope="module")
def light_env(tmp_path_factory):
    """It keeps the client's dependencies from one way of installing to the next."""
    folder = tmp_path_factory.mktemp("light")
    venv.create(folder, symlinks=True)
    return folder


@pytest.fixture(scope="module")
def service(tmp_path_factory, vllm_url):
    with Stack(tmp_path_factory.mktemp("service"), vllm_url) as stack:
        yield stack


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_light_client_is_small_and_runs_a_table(source, project, light_env, service):
    package = f"git+{CHECKOUT.as_uri()}#subdirectory=client"
    if source == "wheel":
        build = [sys.executable, "-m", "build", "--outdir", project / "dist", CHECKOUT / "client"]
        subprocess.run(build, check=True, capture_output=True)
        (package,) = project.glob("dist/*.whl")
    pip = [*PIP, "--python", light_env / "bin/python"]
    subprocess.run([*pip, "uninstall", "--yes", "slackwater-client"], check=True)
    subprocess.run([*pip, "install", "-c", CHECKOUT / "constraints.txt", package], check=True)
    assert megabytes(light_env / "lib") < 60

    def run(line):
        command = [light_env / "bin/slackwater", *line.split()]
        env = clean_environment(SLACKWATER_URL=service.url)
        return subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)

    (project / "in.csv").write_text("id,text\n007,Hello\n")
    assert run("submit in.csv --prompt {text} --max-tokens 2 -o out.csv").returncode == 0
    assert (project / "out.csv").read_text().startswith("id,text,answer,error\n007,Hello,")
    assert "OK: 200 requests" in run("check all.jsonl").stdout
    assert "pip install pyarrow" in run("submit in.jsonl -o out.parquet").stderr
    assert "not part of slackwater-client" in run("serve").stderr
    assert run("--version").returncode == 0
