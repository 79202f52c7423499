"""A real Kubernetes API server and its etcd, on loopback. It has no controllers and no nodes."""

import json
import secrets
import subprocess

import httpx2

from tests.support.servers import Server, find_program
from tests.support.stack import free_port, wait_until


class _Etcd(Server):
    def _command(self):
        self.url, peer = (f"http://127.0.0.1:{port}" for port in (self.port, free_port()))
        return [
            *(find_program("etcd"), f"--data-dir={self.folder}", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            f"--initial-cluster=default={peer}",
        ]

    def _ask(self):
        _require(f"{self.url}/health", httpx2.Client(trust_env=False))


class Kubernetes(Server):
    def __init__(self):
        super().__init__()
        self._etcd, token = _Etcd(), secrets.token_hex(16)
        url, self.config = f"https://127.0.0.1:{self.port}", self.folder / "config"
        # It makes its own certificate as it starts.
        self._options = {"base_url": url, "verify": False, "trust_env": False, "timeout": 60}
        self._options["headers"] = {"Authorization": f"Bearer {token}"}
        (self.folder / "tokens").write_text(f"{token},test,test,system:masters\n")
        config = {
            "clusters": [
                {"name": "a", "cluster": {"server": url, "insecure-skip-tls-verify": True}}
            ],
            "users": [{"name": "a", "user": {"token": token}}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "current-context": "a",
        }
        self.config.touch(0o600)
        self.config.write_text(json.dumps(config))

    def __exit__(self, *_):
        super().__exit__()
        self._etcd.__exit__()

    def create(self, path, manifest):
        with httpx2.Client(**self._options) as http:
            reply = http.post(path, json=manifest, params={"fieldValidation": "Strict"})
        assert reply.is_success, reply.text
        return reply.json()

    def list(self, path):
        with httpx2.Client(**self._options) as http:
            return http.get(path).raise_for_status().json()["items"]

    def define(self, group, kind):
        """A custom resource that takes any fields."""
        plural = f"{kind.lower()}s"
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [version | {"schema": {"openAPIV3Schema": schema}}]
        definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        with httpx2.Client(**self._options) as http:
            wait_until(lambda: http.get(f"/apis/{group}/v1").is_success)

    def _command(self):
        self._etcd.start()
        key = self.folder / "key"
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        flags = {
            "etcd-servers": self._etcd.url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": self.port,
            "cert-dir": self.folder,
            "token-auth-file": self.folder / "tokens",
            "service-account-issuer": "test",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/24",
        }
        return [find_program("kube-apiserver"), *(f"--{k}={v}" for k, v in flags.items())]

    def _ask(self):
        _require("/readyz", httpx2.Client(**self._options))


def _require(url, client):
    try:
        with client:
            client.get(url).raise_for_status()
    except httpx2.HTTPError as error:
        raise OSError(error) from error
