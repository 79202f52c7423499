"""Where files lie: on this machine, or at a URL that fsspec serves."""

import glob
import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any

from slackwater._shared.extras import require

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://")
_WILDCARD = re.compile(r"[*?[]")
# A URL's user and query may hold a password or a signature, which no message should show.
_SECRETS = re.compile(r"(?<=//)[^/\s]*@|\?\S+")
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs", "http": "aiohttp", "https": "aiohttp"}
_READ_BYTES = 1 << 20
# S3 takes 10,000 parts, so a file may have 160 GB.
_UPLOAD_PART_BYTES = 16 << 20


def is_single_file(location: str) -> bool:
    """Whether it names neither a URL, a folder nor a glob."""
    place = place_of(location)
    return isinstance(place, Local) and not (place.is_folder() or place.is_glob())


def place_of(location: str | os.PathLike[str], *, shared: bool = False) -> "Place":
    """A `shared` client is quicker to get, but only for reading, as a transaction claims it."""
    text = os.fspath(location).removeprefix("file://")
    if not (url := _URL.match(text)):
        return Local(text, Path(text).expanduser().absolute().as_posix())
    if url[1] in _PACKAGES:
        require(_PACKAGES[url[1]])
    fsspec = require("fsspec")
    try:
        # A cached listing would hide the files that have come since.
        filesystem, path = fsspec.url_to_fs(
            text, use_listings_cache=False, skip_instance_cache=not shared
        )
    except ImportError as error:
        raise ModuleNotFoundError(f"{url[0]} needs another package: {error}") from error
    if url[1] in ("http", "https"):
        return Download(_SECRETS.sub("", text), path, filesystem)
    return Remote(text, path, filesystem)


@dataclass(frozen=True)
class Local:
    name: str
    """As the user wrote it."""
    path: str

    def is_folder(self) -> bool:
        return self.name.endswith(("/", os.sep)) or Path(self.path).is_dir()

    def is_glob(self) -> bool:
        return bool(_WILDCARD.search(self.name)) and not Path(self.path).exists()

    def files(self, root: str, pattern: str) -> dict[str, int]:
        """The size of each file that matches, or is in a folder that does, by path from `root`."""
        found: dict[str, int] = {}
        for match in glob.iglob(pattern, root_dir=root, recursive=True):  # noqa: PTH207
            if (path := Path(root, match)).is_dir():
                # `glob` would pass over a folder that may not be read, and its rows with it.
                walk = os.walk(path, onerror=_raise, followlinks=True)
                paths = [Path(folder, name) for folder, _, names in walk for name in names]
            else:
                paths = [path]
            found |= {path.relative_to(root).as_posix(): path.lstat().st_size for path in paths}
        return found

    def open(self, path: str) -> IO[bytes]:
        return Path(path).open("rb")

    def check_writable(self, folder: str, create: bool) -> None:
        nearest = Path(folder)
        while create and not nearest.exists():
            nearest = nearest.parent
        if (create or not Path(self.path).exists()) and not (
            nearest.is_dir() and os.access(nearest, os.W_OK)
        ):
            raise PermissionError(f"cannot write to the folder {folder}")

    def discard(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)

    @contextmanager
    def writing(self, target: str) -> Iterator[IO[bytes]]:
        """A new file is for its owner alone, and one that is replaced keeps its permissions."""
        path = Path(target)
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            with path.open("wb") as stream:
                yield stream
            return
        path = path.resolve()
        if target != self.path:  # It is one file of a folder.
            path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(".partial", f".{path.name[:100]}.", path.parent)
        unfinished = Path(name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield file
            if path.exists():
                unfinished.chmod(path.stat().st_mode)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


@dataclass(frozen=True)
class Remote:
    name: str
    path: str
    filesystem: Any

    def is_folder(self) -> bool:
        with self._naming_faults():
            return self.name.endswith("/") or bool(self.filesystem.isdir(self.path))

    def is_glob(self) -> bool:
        return bool(_WILDCARD.search(self.path))

    def files(self, root: str, pattern: str) -> dict[str, int]:
        with self._naming_faults():
            if pattern == "*":  # One listing does for a whole folder.
                listed = self.filesystem.find(root, detail=True)
            else:
                listed = self.filesystem.glob(f"{root}/{pattern}", detail=True)
                for path in [path for path, info in listed.items() if info["type"] == "directory"]:
                    listed |= self.filesystem.find(path, detail=True)
        return {
            path[len(root) :].lstrip("/"): info["size"]
            for path, info in listed.items()
            if info["type"] == "file" and not path.endswith("/")
        }

    def open(self, path: str) -> IO[bytes]:
        with self._naming_faults():
            return io.BufferedReader(self.filesystem.open(path, cache_type="none"), _READ_BYTES)

    def check_writable(self, folder: str, create: bool) -> None:
        # Only a write shows that the credentials allow one. It is never committed.
        self._upload(io.BytesIO(), f"{folder}/_slackwater", commit=False)

    def discard(self, path: str) -> None:
        with self._naming_faults():
            if self.filesystem.exists(path):
                self.filesystem.rm_file(path)

    @contextmanager
    def writing(self, target: str) -> Iterator[IO[bytes]]:
        # A format's library may seek, and no upload should stay open while results are awaited.
        with tempfile.TemporaryFile() as copy:
            yield copy
            copy.seek(0)
            self._upload(copy, target, commit=True)

    def _upload(self, content: IO[bytes], path: str, commit: bool) -> None:
        with self._naming_faults():
            transaction, is_whole = self.filesystem.start_transaction(), False
            try:
                with self.filesystem.open(path, "wb", _UPLOAD_PART_BYTES) as upload:
                    shutil.copyfileobj(content, upload)
                is_whole = True
            finally:
                transaction.complete(commit=commit and is_whole)

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{self.name} was not found.") from error
        except Exception as error:  # Each store's library has exceptions of its own.
            raise OSError(f"{self.name}: {_SECRETS.sub('', str(error))}") from error


class Download(Remote):
    """One file on the web. It is fetched once, as a server need not serve ranges, nor for long."""

    def is_folder(self) -> bool:
        return False

    def is_glob(self) -> bool:
        return False

    def open(self, path: str) -> IO[bytes]:
        return Path(self._copy.name, "file").open("rb")

    @cached_property
    def _copy(self) -> "tempfile.TemporaryDirectory[str]":
        folder = tempfile.TemporaryDirectory()
        with self._naming_faults():
            self.filesystem.get_file(self.path, f"{folder.name}/file")
        return folder

    def _upload(self, content: IO[bytes], path: str, commit: bool) -> None:
        raise ValueError(f"Results cannot be written to {self.name}. Give a path or a bucket.")


Place = Local | Remote


def split_glob(place: Place) -> tuple[str, str]:
    """The folder that holds all that a folder or a glob stands for, and the pattern within it."""
    if not place.is_glob():
        return place.path.rstrip("/") or "/", "*"
    root = PurePosixPath(place.path)
    while replace(place, name=str(root), path=str(root)).is_glob():
        root = root.parent
    return str(root), str(PurePosixPath(place.path).relative_to(root))


def _raise(error: OSError) -> None:
    raise error
