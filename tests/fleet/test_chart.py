"""The Helm chart, on a real Kubernetes API server. No pod or image runs: each container's command,
variables and probes run as local processes, with folders in place of its volumes."""

import base64
import json
import os
import re
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx2
import pytest
import yaml

from tests.support.engine import SimEngine
from tests.support.kubernetes import Kubernetes
from tests.support.servers import find_program
from tests.support.stack import chat_lines, clean_environment, free_port, jsonl, spawn, wait_until

pytestmark = [pytest.mark.scaled_out, pytest.mark.timeout(300)]

CHART = Path(__file__).parents[2] / "charts/slackwater"
KEY = "an-operator-key-for-the-test"
REQUIRED = {
    "image": {"repository": "registry.invalid/slackwater"},
    "existingSecret": "settings",
    "storage": {"existingClaim": "files"},
}
EVERYTHING = REQUIRED | {
    "pools": {"llama": {"selector": {"model": "llama"}, "port": 8000, "namespace": "default"}},
    "env": {"SLACKWATER_MAX_FILE_BYTES": 10**9, "SLACKWATER_ALIAS": "gpt=test-model"},
    "gateway": {"enabled": True},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "podAnnotations": {"a": "b: c"},
    "tolerations": [{"operator": "Exists"}],
}


def helm(*words, values=None):
    command = [find_program("helm"), *map(str, words), *["--values=-"] * (values is not None)]
    env = clean_environment(KUBECONFIG=os.devnull)
    return subprocess.run(
        command, input=json.dumps(values), capture_output=True, text=True, env=env
    )


@pytest.mark.parametrize("values", [REQUIRED, EVERYTHING], ids=["required", "everything"])
def test_it_lints(values):
    done = helm("lint", "--strict", CHART, values=values)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ({"image": {}}, "Set image.repository"),
        ({"existingSecret": ""}, "Set existingSecret"),
        ({"storage": {}}, "Set either storage.url"),
        ({"workers": {"replicas": 3}}, "'workers' not allowed"),
    ],
)
def test_a_missing_or_misspelt_value_is_named(mistake, said):
    done = helm("template", CHART, values=REQUIRED | mistake)
    assert (done.returncode, said in done.stderr) == (1, True), done.stderr


class Container:
    """What a kubelet would make of a pod's one container."""

    def __init__(self, pod, secret, folder, pool):
        [self.spec] = pod["containers"]
        self._folder, self._port, self._pool = folder / self.spec["name"], free_port(), pool
        self.url = f"http://127.0.0.1:{self._port}"
        given = {
            variable["name"]: variable.get("value")
            or secret[variable["valueFrom"]["secretKeyRef"]["key"]]
            for variable in self.spec["env"]
        }
        assert self.spec["envFrom"] == [{"secretRef": {"name": "settings"}}]
        self._env = clean_environment(**secret | {k: self._place(v) for k, v in given.items()})
        self._env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{self._env['PATH']}"
        self._folder.mkdir()

    def _place(self, text):
        text = text.replace("/data", str(self._folder)).replace("0.0.0.0", "127.0.0.1")
        # Nothing here resolves a cluster's names.
        text = text.replace(
            "slackwater-pool-llama.default.svc:8000", f"localhost:{self._pool.port}"
        )
        return re.sub(r"^808[01]$", str(self._port), text)

    @contextmanager
    def running(self):
        command = ["slackwater", *map(self._place, self.spec["args"])]
        with (self._folder / "log").open("ab") as log:
            process = spawn(command, env=self._env, cwd=self._folder, stdout=log, stderr=log)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def probes(self):
        return {self._passes(probe) for name, probe in self.spec.items() if name.endswith("Probe")}

    def _passes(self, probe):
        if "exec" in probe:
            command = list(map(self._place, probe["exec"]["command"]))
            return subprocess.run(command, capture_output=True).returncode == 0
        assert probe["httpGet"]["port"] == self.spec["ports"][0]["name"]
        assert str(self.spec["ports"][0]["containerPort"]) in self.spec["args"]
        with suppress(httpx2.TransportError):
            return httpx2.get(self.url + probe["httpGet"]["path"], trust_env=False).is_success
        return False

    def execute(self, *words):
        env = self._env | {"SLACKWATER_URL": self.url}
        return subprocess.check_output(words, env=env, cwd=self._folder.parent, text=True)

    def log(self):
        return (self._folder / "log").read_text()


def install(cluster, secret, values):
    """The pod of each part, as the API server has it."""
    level = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.create("/api/v1/namespaces", {"metadata": {"name": "batch", "labels": level}})
    cluster.define("monitoring.coreos.com", "ServiceMonitor")
    data = {name: base64.b64encode(value.encode()).decode() for name, value in secret.items()}
    core = "/api/v1/namespaces/batch"
    cluster.create(f"{core}/secrets", {"metadata": {"name": "settings"}, "data": data})
    cluster.create(f"{core}/serviceaccounts", {"metadata": {"name": "default"}})
    where = "--namespace=batch", f"--kubeconfig={cluster.config}"
    # With no controller to run the migration, Helm would wait for it in vain.
    for command in ("install", "upgrade"):
        done = helm(command, "slackwater", CHART, "--no-hooks", *where, values=values)
        assert (done.returncode, done.stderr) == (0, "")
    job = yaml.safe_load(helm("get", "hooks", "slackwater", *where).stdout)
    owners = [cluster.create("/apis/batch/v1/namespaces/batch/jobs", job)]
    owners += cluster.list("/apis/apps/v1/namespaces/batch/deployments")
    pods = {}
    for template in (owner["spec"]["template"] for owner in owners):
        template["metadata"]["name"] = f"pod-{secrets.token_hex(4)}"
        pod = cluster.create(f"{core}/pods", template)["spec"]
        pods[pod["containers"][0]["name"]] = pod
    for service in cluster.list(f"{core}/services"):
        selector = ",".join(map("=".join, service["spec"]["selector"].items()))
        assert len(cluster.list(f"{core}/pods?labelSelector={selector}")) == 1
    [pool] = cluster.list(
        "/api/v1/namespaces/default/services?labelSelector=app.kubernetes.io/name"
    )
    assert (pool["metadata"]["name"], pool["spec"]["clusterIP"]) == (
        "slackwater-pool-llama",
        "None",
    )
    assert cluster.list("/apis/monitoring.coreos.com/v1/servicemonitors")
    return pods


def test_a_real_api_server_takes_it_and_its_containers_run_a_batch_and_a_chat(servers, tmp_path):
    secret = servers.new_state() | {"SLACKWATER_OPERATOR_KEY": KEY}
    storage = {"url": secret.pop("SLACKWATER_STORAGE_URL")}
    with ExitStack() as stack:
        engine, pool = (stack.enter_context(SimEngine()) for _ in range(2))
        with Kubernetes() as cluster:
            values = EVERYTHING | {"storage": storage, "backends": [f"main={engine.url}"]}
            pods = install(cluster, secret, values)
        parts = {name: Container(pod, secret, tmp_path, pool) for name, pod in pods.items()}
        migration, api, gateway = parts.pop("migration"), parts["api"], parts["gateway"]
        with migration.running() as process:
            assert process.wait(120) == 0, migration.log()
        assert [part.probes() for part in parts.values()] == [{False}] * 3
        processes = [stack.enter_context(part.running()) for part in parts.values()]
        for part in parts.values():
            wait_until(lambda part=part: part.probes() == {True}, 120, part.log)

        (tmp_path / "in.jsonl").write_bytes(jsonl(chat_lines(10, model="gpt")))
        api.execute("slackwater", "submit", "in.jsonl", "--wait")
        assert "llama@127.0.0.1" in api.execute("slackwater", "backends")
        chat, key = chat_lines(1)[0], {"Authorization": f"Bearer {KEY}"}
        http = stack.enter_context(httpx2.Client(headers=key, trust_env=False))
        assert http.post(gateway.url + chat["url"], json=chat["body"]).is_success

        for process in processes:
            process.terminate()
        for process, (name, part) in zip(processes, parts.items(), strict=True):
            code = process.wait(pods[name]["terminationGracePeriodSeconds"])
            assert (code in (0, -signal.SIGTERM), "raceback" in part.log()) == (True, False)
