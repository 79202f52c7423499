"""The private Redis of the embedded stack. It holds only wake-ups, and saves nothing."""

import os
import secrets
import shutil
import socket
import time
from pathlib import Path
from typing import NoReturn

from app.infra.sockets import private_socket


def find_redis() -> str | None:
    return shutil.which("valkey-server") or shutil.which("redis-server")


def redis_socket(data_dir: Path) -> Path:
    return private_socket(data_dir, "redis")


def redis_url(data_dir: Path) -> str:
    return f"unix://{redis_socket(data_dir)}"


def become_redis(program: str, data_dir: Path) -> NoReturn:
    """Replace this process with the server."""
    os.umask(0o077)
    options = {
        "port": "0",
        "unixsocket": str(redis_socket(data_dir)),
        "unixsocketperm": "700",
        "dir": str(data_dir),
        "save": "",
        # It would load a `dump.rdb` that another Redis has left in a shared folder.
        "dbfilename": f"{secrets.token_hex(8)}.rdb",
        "appendonly": "no",
        # Its housekeeping, ten times a second by default, is most of what it costs when idle.
        "hz": "2",
        "loglevel": "warning",
        "logfile": "redis.log",
    }
    os.execv(program, [program, *(word for k, v in options.items() for word in (f"--{k}", v))])


def wait_for_redis(data_dir: Path, seconds: float) -> bool:
    """Whether it listens, at once or within `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(redis_socket(data_dir))) == 0:
                return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.01)
