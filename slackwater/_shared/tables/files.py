"""One file of a table, wherever it lies, and how its bytes become text."""

import codecs
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any, TypeAlias

from slackwater._shared.tables.table import Record, Table

_SYNONYMS = {".pq": ".parquet", ".ndjson": ".jsonl"}
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
COMPRESSORS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": _ZSTD}
COMPRESSORS[".zstd"] = _ZSTD
_READ_BYTES = 1 << 18

RowLimits: TypeAlias = Callable[[Iterator[Record], int], Iterator[Record]]
"""Passes on the rows of a table with so many columns, and raises once they are too much."""


def format_of(name: str) -> str:
    """The extension inside any compression, in its usual spelling."""
    path = PurePosixPath(name.lower())
    suffix = (path.with_suffix("") if path.suffix in COMPRESSORS else path).suffix
    return _SYNONYMS.get(suffix, suffix)


@dataclass(frozen=True, slots=True)
class TableFile:
    open: Callable[[], IO[bytes]]
    """Each call starts a new reading."""
    name: str
    encoding: str = "utf-8"
    max_bytes: int = sys.maxsize
    """Of its content, once that is unpacked."""
    path: str | None = None
    """None for an upload, which someone else has sent to this machine."""
    row_limits: RowLimits | None = None

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise ValueError(f"There is no text encoding named {self.encoding!r:.40}.") from None

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """A byte that is not of the encoding is a lone surrogate, so that its line can be named."""
        with ExitStack() as stack:
            stack.enter_context(self.naming_faults("text"))
            content = stack.enter_context(self.open())
            if PurePosixPath(self.name.lower()).suffix in COMPRESSORS:
                # It loads every decompressor, which some Pythons lack.
                from slackwater._shared.reading.unpacking import unpacked

                chunks = unpacked(
                    iter(partial(content.read, _READ_BYTES), b""), self.max_bytes, None
                )
                content = io.BufferedReader(ChunkStream(stack.enter_context(closing(chunks))))
            # Excel starts UTF-8 with a byte-order mark, which this codec drops.
            codec = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
            yield io.TextIOWrapper(content, codec, errors="surrogateescape", newline="")

    @contextmanager
    def naming_faults(self, kind: str) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise self.wrong_encoding(self.name) from error
        except (BadFile, ImportError, FileNotFoundError):
            raise
        except Exception as error:  # Damage can make a format's library raise anything.
            if isinstance(error.__cause__, BadFile):  # as openpyxl wraps it
                raise error.__cause__ from None
            raise BadFile(f"{self.name} cannot be read as {kind}: {error}") from error

    def wrong_encoding(self, place: str) -> "BadFile":
        return BadFile(
            f"{place}: this is not {self.encoding.upper()} text. Save it as UTF-8, or give its "
            "encoding (encoding= or --encoding), such as cp1252 for Excel's CSV in Western "
            "languages, or utf-16 for its Unicode Text."
        )


class FileTable(Table):
    """It is read again for each use, so its size costs no memory."""

    def __init__(self, file: TableFile) -> None:
        self.file, self.label = file, file.name
        self.paths, self.is_upload = [file.path] if file.path else [], not file.path

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        rows, limits = super().rows(columns), self.file.row_limits
        return limits(rows, len(self.columns)) if limits else rows


class BadFile(ValueError):
    """Its message names the file."""


class ChunkStream(io.RawIOBase):
    """Chunks of bytes, as a file to read."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk = filter(None, chunks), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._chunk.readinto(buffer):
            return size
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.readinto(buffer)
