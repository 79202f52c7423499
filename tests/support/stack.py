"""The real `slackwater serve` on a free port.

with Stack(tmp_path, engine.url, "--alias", "a=b") as stack:
    batch = stack.wait(stack.submit(chat_lines(10)))
"""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx2
import openai

from app.settings import Settings
from tests.support.forked import Forked

ENDED = ("completed", "failed", "expired", "cancelled")
_SLACKWATER = [sys.executable, "-m", "slackwater"]
_ports = random.SystemRandom()
_SETPRIV = shutil.which("setpriv")
# Linux goes by the thread that started a process, so one thread that lasts starts them all.
_starter = ThreadPoolExecutor(1)


def wait_until(condition, seconds=60, describe=lambda: ""):
    """Returns the first true value of `condition()`."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still false after {seconds} s\n{describe()}"
        # Each look costs CPU, often in two processes, so a long wait looks less often.
        time.sleep(min(max(0.05, waited / 20), 0.2))
    return value


def free_port():
    """One that stays free while its server starts or restarts: no connection is given these."""
    while True:
        port = _ports.randrange(10_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def spawn(command, *, as_user=(), **options):
    """A `Popen` that is killed when the tests end, even if they are killed themselves."""
    guarded = [_SETPRIV, *as_user, "--pdeathsig", "KILL", "--", *map(str, command)]
    return _starter.submit(subprocess.Popen, guarded, **options).result()


def chat_lines(count, **body):
    return [
        {
            "custom_id": f"r{n}",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {
                "model": "test-model",
                "messages": [{"role": "user", "content": f"Say something about {n}."}],
                "max_tokens": 8,
                **body,
            },
        }
        for n in range(count)
    ]


def jsonl(lines):
    return b"".join(json.dumps(line).encode() + b"\n" for line in lines)


def clean_environment(**more):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLACKWATER_", "AWS_"))}
    return {**inherited, **more}


def settings_for(data_dir, env, **more):
    """Those of a service that was given these variables."""
    urls = ("database_url", "redis_url", "storage_url")
    return Settings(data_dir, **{url: env.get(f"SLACKWATER_{url.upper()}") for url in urls}, **more)


def _state_and_parent(pid):
    try:
        state, parent, *_ = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return "Z", 0
    return state, int(parent)


def descendants(pid):
    """Parents come before their children."""
    pids = [int(entry.name) for entry in Path("/proc").glob("[0-9]*")]
    parents = {child: _state_and_parent(child)[1] for child in pids}
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family[1:]


def is_running(pid):
    return _state_and_parent(pid)[0] != "Z"


class Stack:
    """It is `Forked`, unless it runs other code than the tests or is given `forked=False`."""

    def __init__(
        self, folder, backend_url, *flags, env=None, redis=True, gateway=False, forked=True
    ):
        self.folder = Path(folder)
        self._forked = forked and "PYTHONPATH" not in (env or {})
        self.settings = settings_for(self.folder / "stack", env or {}, port=free_port())
        self.url = f"http://127.0.0.1:{self.settings.port}"
        self.env = clean_environment(**(env or {}))
        self.command = [*_SLACKWATER, "serve", "--backend", backend_url]
        self.command += ["--port", self.settings.port, "--data-dir", self.settings.data_dir, *flags]
        self.gateway_url = None
        if gateway:
            port = free_port()
            self.gateway_url = f"http://127.0.0.1:{port}"
            self.command += ["--gateway-port", port]
        if not redis:
            self.env["PATH"] = os.pathsep.join(
                place
                for place in os.get_exec_path()
                if not any(
                    shutil.which(f"{kind}-server", path=place) for kind in ("redis", "valkey")
                )
            )
        key = self.env.get("SLACKWATER_OPERATOR_KEY", "unused")
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)
        self.http = httpx2.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"},
            timeout=60,
            trust_env=False,
        )
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        self.openai.close()
        self.http.close()

    def start(self):
        self.process = self._launch(self.folder / "stack.log")
        try:
            for url in filter(None, (self.url, self.gateway_url)):
                wait_until(lambda url=url: self._answers(url), 90, self.log)
        except BaseException:
            self.kill()
            raise
        return self

    def _launch(self, log):
        with log.open("ab") as output:
            if self._forked and self.command[:3] == _SLACKWATER:
                return Forked(self.command[3:], cwd=self.folder, env=self.env, log=log)
            return spawn(
                self.command,
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def _answers(self, url):
        assert self.process.poll() is None, self.log()
        try:
            return self.http.get(f"{url}/healthz", timeout=5).is_success
        except httpx2.TransportError:
            return False

    def stop(self):
        """As Ctrl-C does. Returns the exit code."""
        return self._end(signal.SIGINT)

    def kill(self):
        """`kill -9`, which takes every child with it."""
        self._end(signal.SIGKILL)

    def _end(self, number):
        if self.process.poll() is None:
            children = descendants(self.process.pid)
            os.killpg(self.process.pid, number)
            self.process.wait(60)
            wait_until(lambda: not any(map(is_running, children)), 20, lambda: "a child lives on")
        return self.process.returncode

    def log(self):
        return (self.folder / "stack.log").read_text()

    def submit(self, lines, **create):
        """Upload dicts or bytes, and return the batch's id."""
        content = lines if isinstance(lines, bytes) else jsonl(lines)
        upload = self.http.post("/v1/files", files={"file": content}, data={"purpose": "batch"})
        assert upload.is_success, upload.text
        reply = self.http.post("/v1/batches", json={"input_file_id": upload.json()["id"], **create})
        assert reply.is_success, reply.text
        return reply.json()["id"]

    def batch(self, batch_id):
        return self.http.get(f"/v1/batches/{batch_id}").raise_for_status().json()

    def wait(self, batch_id, until=lambda batch: batch["status"] in ENDED, seconds=90):
        """The batch, once it has ended or `until` holds."""
        return wait_until(
            lambda: until(batch := self.batch(batch_id)) and batch,
            seconds,
            lambda: f"{self.batch(batch_id)}\n{self.log()}",
        )

    def lines(self, batch_id):
        """Those of the output file, then those of the error file."""
        batch = self.batch(batch_id)
        return [
            json.loads(line)
            for file_id in filter(None, (batch["output_file_id"], batch["error_file_id"]))
            for line in self.http.get(f"/v1/files/{file_id}/content").text.splitlines()
        ]
