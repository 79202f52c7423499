"""Parquet files, read and written a few megabytes at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any

from slackwater._shared.extras import require
from slackwater._shared.tables.files import File, FileTable
from slackwater._shared.tables.frames import arrow_rows, pandas_range
from slackwater._shared.tables.table import CHUNK_BYTES, CHUNK_ROWS, Record

_READ_BYTES = 1 << 20
# A file does not say how large its cells are once they are decoded, so few are decoded at once.
_READ_ROWS = 8


class ParquetTable(FileTable):
    def __init__(self, file: File) -> None:
        self.file, self.label = file, file.name
        with self._open() as parquet:
            self.schema = parquet.schema_arrow
        super().__init__(self.schema.names)

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        return arrow_rows(self._batches(list(columns)), columns)

    def arrow_batches(self) -> Iterator[Any]:
        return self._batches(None)

    def index(self) -> list[tuple[str, Iterable[Any]]]:
        return pandas_range(self.schema)

    def _batches(self, columns: list[str] | None) -> Iterator[Any]:
        groups = _grouped(self._small_batches(columns), CHUNK_ROWS)
        return map(require("pyarrow").concat_batches, groups)

    def _small_batches(self, columns: list[str] | None) -> Iterator[Any]:
        with self._open() as file:
            left = self.first or file.metadata.num_rows
            size = min(self.first or _READ_ROWS, _READ_ROWS)
            for batch in file.iter_batches(size, columns=columns, use_threads=False):
                yield batch.slice(0, left)
                if (left := left - len(batch)) <= 0:
                    return

    @contextmanager
    def _open(self) -> Iterator[Any]:
        parquet = require("pyarrow.parquet")
        with self.file.naming_faults("Parquet"), self.file.open() as content:
            # By default a whole row group is read at once, and that may be the whole file.
            yield parquet.ParquetFile(content, buffer_size=_READ_BYTES, pre_buffer=False)


def write_parquet(batches: Iterator[Any], out: IO[bytes]) -> None:
    pyarrow, parquet = require("pyarrow"), require("pyarrow.parquet")
    first = next(batches)
    with parquet.ParquetWriter(out, first.schema) as writer:
        for group in _grouped(chain([first], batches), CHUNK_BYTES):
            writer.write_table(pyarrow.Table.from_batches(group))


def _grouped(batches: Iterable[Any], most_rows: int) -> Iterator[list[Any]]:
    group, rows, size = [], 0, 0
    for batch in batches:
        group.append(batch)
        rows, size = rows + len(batch), size + batch.nbytes
        if rows >= most_rows or size >= CHUNK_BYTES:
            yield group
            group, rows, size = [], 0, 0
    if group:
        yield group
