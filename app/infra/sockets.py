"""Sockets between the parts on one machine, and room for many connections."""

import hashlib
import os
import resource
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from app.infra.private import others_can_write, private_folder

# The kernel's limit for the path of a Unix socket is 104 to 108 bytes, and our names take 24.
_LONGEST_FOLDER = 78


def private_socket(data_dir: Path, name: str) -> Path:
    """In the data folder, unless others can write there, or its path does not suit a socket."""
    folder = data_dir.absolute()
    suits = len(bytes(folder)) <= _LONGEST_FOLDER and quote(bytes(folder)) == str(folder)
    if suits and not others_can_write(folder):
        return folder / f"{name}.sock"
    digest = hashlib.sha256(bytes(folder)).hexdigest()[:12]
    folder = Path(tempfile.gettempdir()) / f"slackwater-{os.getuid()}"
    private_folder(folder)
    return folder / f"{digest}-{name}.sock"


def allow_many_connections() -> None:
    """Each waiting request holds one, and many systems start a process with room for 1,024."""
    _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS has a lower ceiling than it says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
