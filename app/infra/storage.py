"""The file store: immutable objects under keys, in a folder or a bucket."""

import errno
import io
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import obstore
from obstore.store import LocalStore, ObjectStore, from_url

from app.infra.private import named_folder, private_folder, restrict

if TYPE_CHECKING:
    from obstore.store import RetryConfig

CHUNK_BYTES = 1024**2
# These are S3's limits for an object that is written in parts.
_SMALLEST_PART_BYTES = 5 * 1024**2
_MOST_PARTS = 10_000
# Every key begins with one of these.
_AREAS = ("files", "uploads", "inputs", "results")
# Enough for a hiccup. Every caller tries again by itself, and some hold a lease meanwhile.
_RETRIES: "RetryConfig" = {
    "max_retries": 4,
    "retry_timeout": timedelta(seconds=5),
    "backoff": {
        "init_backoff": timedelta(seconds=0.1),
        "max_backoff": timedelta(seconds=1),
        "base": 2,
    },
}


def _open_bucket(url: str) -> ObjectStore:
    """Its address and credentials come from the provider's usual variables."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
    return from_url(
        url,
        client_options={"allow_http": True} if endpoint.startswith("http://") else None,
        retry_config=_RETRIES,
    )


class Storage:
    """Every call blocks. A missing key raises `FileNotFoundError`."""

    def __init__(self, url: str, largest_bytes: int = 0) -> None:
        """`largest_bytes` bounds the objects whose size is not known before they are written."""
        self._largest_bytes = largest_bytes
        self._folder: Path | None = None
        self._store: ObjectStore
        parts = urlsplit(url)
        if parts.scheme in ("", "file"):
            self._folder = Path(url2pathname(parts.path) if parts.scheme else url).absolute()
            named_folder(self._folder, _AREAS)
            self._store = LocalStore(self._folder)
        else:
            self._store = _open_bucket(url)

    def put(self, key: str, content: bytes) -> None:
        """Store a small object durably."""
        self._make_area(key)
        obstore.put(self._store, key, content, use_multipart=False)
        self._sync(key)

    def writer(self, key: str, size: int | None = None) -> "Writer":
        """Give the object's size, or more, if it may be larger than `largest_bytes`."""
        self._make_area(key)
        needed = 0 if self._folder else ceil((size or self._largest_bytes) / _MOST_PARTS)
        return Writer(self, key, max(_SMALLEST_PART_BYTES, needed))

    def open(self, key: str) -> io.BufferedReader:
        """A seekable binary file."""
        return io.BufferedReader(_Reader(self._store, key, self.size(key)), CHUNK_BYTES)

    def stream(self, key: str, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """The bytes from `start` up to `end`, in chunks."""
        end = self.size(key) if end is None else end
        for offset in range(start, end, CHUNK_BYTES):
            stop = min(offset + CHUNK_BYTES, end)
            yield bytes(obstore.get_range(self._store, key, start=offset, end=stop))

    def read_spans(self, key: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """The bytes at each (offset, length). Neighbours are fetched together."""
        if not spans:
            return []
        starts, lengths = zip(*spans, strict=True)
        found = obstore.get_ranges(self._store, key, starts=starts, lengths=lengths, coalesce=16384)
        return [bytes(span) for span in found]

    def size(self, key: str) -> int:
        return obstore.head(self._store, key)["size"]

    def check(self) -> None:
        """Raise if the store cannot be reached, or is a folder on a full disk."""
        if self._folder:
            if shutil.disk_usage(self._folder).free < CHUNK_BYTES:
                raise OSError(errno.ENOSPC, "The disk is full")
        else:
            obstore.list_with_delimiter(self._store)

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            obstore.delete(self._store, key)

    def delete_folder(self, prefix: str) -> None:
        """Delete every object under `prefix/`."""
        if self._folder:
            # A listing hides what a killed writer left half done.
            while (self._folder / prefix).exists():
                with suppress(FileNotFoundError):
                    shutil.rmtree(self._folder / prefix)
            return
        for page in obstore.list(self._store, prefix, chunk_size=1000):
            obstore.delete(self._store, [entry["path"] for entry in page])

    def _make_area(self, key: str) -> None:
        """obstore goes by the umask, so what it writes must already be out of others' reach."""
        if self._folder:
            private_folder(self._folder / Path(key).parts[0])

    def _sync(self, key: str) -> None:
        """obstore leaves a local file, and the folder entries that lead to it, in memory."""
        if self._folder:
            # A copy of the file, as in a backup, takes its mode along.
            restrict(self._folder / key)
            for path in (Path(key), *Path(key).parents):
                descriptor = os.open(self._folder / path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


class Writer:
    """Builds an object in bounded memory. It does not exist until `finish` has made it durable."""

    def __init__(self, storage: Storage, key: str, part_bytes: int) -> None:
        self._storage = storage
        self._key = key
        self._file = obstore.open_writer(
            storage._store, key, buffer_size=part_bytes, max_concurrency=2
        )
        # obstore would keep each small chunk as it is, and orjson's hold many times their length.
        self._buffer = bytearray()
        self.size = 0

    def write(self, chunk: bytes) -> None:
        self._buffer += chunk
        self.size += len(chunk)
        if len(self._buffer) >= CHUNK_BYTES:
            self._flush()

    def finish(self) -> int:
        self._flush()
        self._file.close()
        self._storage._sync(self._key)
        return self.size

    def _flush(self) -> None:
        self._file.write(bytes(self._buffer))
        self._buffer.clear()


class _Reader(io.RawIOBase):
    def __init__(self, store: ObjectStore, key: str, size: int) -> None:
        self._store = store
        self._key = key
        self._size = size
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += (0, self._offset, self._size)[whence]
        if offset < 0:
            raise OSError("cannot seek before the start of a file")
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._offset)
        if count <= 0:
            return 0
        found = obstore.get_range(self._store, self._key, start=self._offset, length=count)
        buffer[:count] = memoryview(found)
        self._offset += count
        return count
