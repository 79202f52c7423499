"""Private child processes for a demo or a measurement."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from slackwater_vllm.settings import KEY_VARIABLE

_START_SECONDS = 120
_STOP_SECONDS = 15


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        return port


def slackwater(*arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", "slackwater", *map(str, arguments)]


@contextmanager
def running(
    command: list[str],
    log: Path,
    ready_url: str | None = None,
    variables: Mapping[str, str] | None = None,
) -> Iterator["subprocess.Popen[bytes]"]:
    """The command is up once `ready_url` answers, and gone after the block."""
    # The user's own settings would point it at their real database.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SLACKWATER_")
        or name in ("SLACKWATER_BACKEND_API_KEY", KEY_VARIABLE)
    } | dict(variables or {})
    with (
        log.open("a") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while ready_url and not _answers(ready_url):
                if process.poll() is not None or time.monotonic() > deadline:
                    said = log.read_text(errors="replace")[-2000:]
                    raise click.ClickException(f"`{' '.join(command)}` did not start:\n{said}")
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def _answers(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(url, timeout=5):
        return True
    return False
