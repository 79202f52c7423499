"""The private Redis of the embedded stack. It holds only wake-ups, and saves nothing."""

import hashlib
import os
import shutil
import socket
import tempfile
import time
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

# The kernel's limit for the path of a Unix socket is 104 to 108 bytes.
_LONGEST_PATH = 100


def find_redis() -> str | None:
    return shutil.which("valkey-server") or shutil.which("redis-server")


def redis_socket(data_dir: Path) -> Path:
    """In the data folder, unless that path is too long, or would not survive in a URL."""
    path = data_dir.absolute() / "redis.sock"
    if len(bytes(path)) <= _LONGEST_PATH and quote(bytes(path)) == str(path):
        return path
    name = hashlib.sha256(bytes(path)).hexdigest()[:16]
    folder = Path(tempfile.gettempdir()) / f"slackwater-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder / f"{name}.sock"


def redis_url(data_dir: Path) -> str:
    return f"unix://{redis_socket(data_dir)}"


def become_redis(program: str, data_dir: Path) -> NoReturn:
    """Replace this process with the server."""
    options = {
        "port": "0",
        "unixsocket": str(redis_socket(data_dir)),
        "unixsocketperm": "700",
        "dir": str(data_dir),
        "save": "",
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
