"""Files and folders that only their owner can open, whatever the umask and whoever made them."""

import fnmatch
import os
import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_FOR_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def private_file(path: Path) -> None:
    """Create it if need be. One that exists is not opened: closing it would drop SQLite's locks."""
    with suppress(FileExistsError):
        path.resolve().touch(mode=0o600, exist_ok=False)
    restrict(path)


def private_folder(path: Path) -> None:
    """For a folder that is ours alone. Create it if need be."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    restrict(path)


def named_folder(path: Path, ours: Collection[str]) -> None:
    """For a folder that a user has named, in which the entries that match `ours` are ours.

    It may be /tmp or a home folder, so its own mode changes only if it has no other use.
    """
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    entries = {entry.name for entry in path.iterdir()}
    own = {name for pattern in ours for name in fnmatch.filter(entries, pattern)}
    for name in own:
        restrict(path / name)
    found = path.stat()
    shared = own != entries or found.st_mode & stat.S_ISVTX or path.resolve() == _home()
    if not shared and found.st_uid == os.geteuid():
        restrict(path)


def restrict(path: Path) -> None:
    """Take away what others may do with it, if it exists."""
    with suppress(FileNotFoundError):
        check_owner(path)
        found = path.stat()
        if found.st_mode & _FOR_OTHERS and os.geteuid() in (0, found.st_uid):
            path.chmod(stat.S_IMODE(found.st_mode) & ~_FOR_OTHERS)


def check_owner(path: Path) -> None:
    """Refuse what another user has put under our name in a folder such as /tmp."""
    # Root may run a command in the folder of the service's user, so its owner is trusted.
    trusted = 0, os.geteuid(), path.parent.stat().st_uid
    if path.lstat().st_uid not in trusted and others_can_write(path.parent):
        raise PermissionError(f"{path} belongs to another user")


def others_can_write(folder: Path) -> bool:
    return folder.exists() and bool(folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _home() -> Path:
    # Unlike `Path.home`, this allows for a container's user who has none.
    return Path(os.path.expanduser("~")).resolve()  # noqa: PTH111
