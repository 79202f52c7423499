"""compose.yaml as Docker Compose reads it. Its commands, variables and health checks are run as
local processes, with loopback ports in place of its network and folders in place of its volumes."""

import json
import os
import pkgutil
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest

import slackwater_vllm
from tests.support.servers import Postgres, Redis, find_program
from tests.support.stack import chat_lines, clean_environment, free_port, jsonl, spawn, wait_until

pytestmark = [pytest.mark.scaled_out, pytest.mark.timeout(300)]

ROOT = Path(__file__).parents[2]
GIVEN = {
    "SLACKWATER_BACKEND": "http://sim-engine:8000",
    "SLACKWATER_OPERATOR_KEY": "an-operator-key-for-the-test",
    "POSTGRES_PASSWORD": "p@ss/word:#?",
}


def config(given):
    command = [find_program("docker-compose"), "--env-file", os.devnull, "--profile", "*"]
    command += ["config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env=given, capture_output=True, text=True)


@pytest.fixture(scope="module")
def composed():
    done = config(GIVEN)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout.replace("$$", "$"))["services"]


@pytest.mark.parametrize("variable", GIVEN)
def test_no_secret_or_backend_is_built_in(variable):
    done = config({name: value for name, value in GIVEN.items() if name != variable})
    assert (done.returncode, f"required variable {variable}" in done.stderr) == (1, True)


def test_nothing_but_vllm_runs_as_root_and_only_loopback_is_published(composed):
    def user_of(service):
        recipe = (ROOT / service["build"]["dockerfile"]).read_text() if "build" in service else ""
        return service.get("user") or ["0", *re.findall(r"^USER (.+)", recipe, re.M)][-1]

    users = {name: user_of(service) for name, service in composed.items()}
    assert [name for name, user in users.items() if user in ("0", "root")] == ["vllm"]
    ports = [port for service in composed.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert [name for name in composed if "healthcheck" not in composed[name]] == ["migrate"]


def test_vllm_is_built_with_the_plugin_and_loads_it(composed):
    vllm = composed["vllm"]
    flags = dict(word.split("=") for word in vllm["command"][1:])
    assert flags["--scheduling-policy"] == "priority"
    assert pkgutil.resolve_name(flags["--scheduler-cls"]) is slackwater_vllm.Scheduler

    recipe = (ROOT / vllm["build"]["dockerfile"]).read_text()
    assert f"ARG VLLM_TAG={vllm['build']['args']['VLLM_TAG']}\nFROM vllm/vllm-openai:" in recipe
    [(source, target)] = re.findall(r"^COPY (\S+) (\S+)", recipe, re.M)
    assert re.search(rf"^RUN .*pip install .*{target}$", recipe, re.M)
    assert (Path(vllm["build"]["context"]) / source / "pyproject.toml").is_file()
    assert f"!{source}" in (ROOT / ".dockerignore").read_text().split()


class Local:
    def __init__(self, composed, folder, postgres, redis):
        self._composed, self._folder = composed, folder
        self._ports = {"5432": postgres.port, "6379": redis.port}
        self._ports |= {port: free_port() for port in ("8000", "8080", "8081")}

    def place(self, text):
        text = re.sub(rf"(?<=[/@])({'|'.join(self._composed)})(?=:)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(self._ports)})\b", lambda m: str(self._ports[m[0]]), text)
        return re.sub("^/files$", str(self._folder / "files"), text)

    def _options(self, name, copy):
        given = self._composed[name].get("environment", {})
        env = clean_environment(**{key: self.place(value) for key, value in given.items()})
        env["SLACKWATER_DATA_DIR"] = str(self._folder / f"{name}-{copy}")
        env["SLACKWATER_URL"] = self.place("http://api:8080")
        env["PATH"] = os.pathsep.join(
            [
                str(Path(sys.executable).parent),
                str(Path(find_program("pg_isready")).parent),
                env["PATH"],
            ]
        )
        return {"env": env, "cwd": self._folder}

    @contextmanager
    def running(self, name, copy=0):
        command = ["slackwater", *map(self.place, self._composed[name]["command"])]
        with (self._folder / "log").open("ab") as log:
            process = spawn(command, stdout=log, stderr=log, **self._options(name, copy))
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def is_healthy(self, name, copy=0):
        kind, *words = map(self.place, self._composed[name]["healthcheck"]["test"])
        options = {"shell": kind == "CMD-SHELL", **self._options(name, copy)}
        return subprocess.run(words, capture_output=True, **options).returncode == 0

    def execute(self, name, *words):
        return subprocess.check_output(words, text=True, timeout=120, **self._options(name, 0))

    def log(self):
        return (self._folder / "log").read_text()


def test_its_services_run_a_batch_and_a_chat(composed, tmp_path):
    database = composed["postgres"]["environment"]
    with ExitStack() as stack:
        postgres = stack.enter_context(
            Postgres(user=database["POSTGRES_USER"], password=database["POSTGRES_PASSWORD"])
        )
        # The image makes a database that is named after its user.
        postgres.execute(f"CREATE DATABASE {database['POSTGRES_USER']}")
        local = Local(composed, tmp_path, postgres, stack.enter_context(Redis()))
        assert local.is_healthy("postgres")
        assert local.is_healthy("redis")
        with local.running("migrate") as migration:
            assert migration.wait(120) == 0, local.log()

        parts = [("sim-engine", 0), ("api", 0), ("worker", 0), ("worker", 1), ("gateway", 0)]
        assert not any(local.is_healthy(*part) for part in parts)
        processes = [stack.enter_context(local.running(*part)) for part in parts]
        for part in parts:
            wait_until(lambda part=part: local.is_healthy(*part), 120, local.log)

        (tmp_path / "in.jsonl").write_bytes(jsonl(chat_lines(10)))
        key = {"Authorization": f"Bearer {GIVEN['SLACKWATER_OPERATOR_KEY']}"}
        http = stack.enter_context(httpx2.Client(headers=key, trust_env=False, timeout=60))
        made = json.loads(local.execute("api", "slackwater", "submit", "in.jsonl", "--json"))
        url = local.place("http://api:8080") + f"/v1/batches/{made['id']}"
        wait_until(lambda: http.get(url).json()["status"] == "completed", 120, local.log)
        assert http.get(url).json()["request_counts"]["completed"] == 10

        chat = chat_lines(1)[0]
        url = local.place("http://gateway:8081") + chat["url"]
        wait_until(lambda: http.post(url, json=chat["body"]).is_success, 30, local.log)

        def measured():
            http.post(url, json=chat["body"])
            report = http.get(local.place("http://api:8080") + "/slackwater/v1/report").json()
            return report["total"]["chat"]["ttft_p95_seconds"]

        wait_until(measured, 60, local.log)

        for process in processes[1:]:
            process.terminate()
        for process in processes[1:]:
            assert process.wait(60) in (0, -signal.SIGTERM), local.log()
        assert "Traceback" not in local.log()
