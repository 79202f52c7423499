"""Parquet files, read and written in constant memory."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import IO, Any

from slackwater._extras import require
from slackwater._tables.table import CHUNK_ROWS, Record, Table

_READ_BYTES = 1 << 20
_ROW_GROUP_BYTES = 8 << 20


class ParquetTable(Table):
    def __init__(self, path: Path, first: int | None = None) -> None:
        self._path, self._first = path, first
        with closing(self._open()) as file:
            super().__init__(file.schema_arrow.names)

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        for batch in self._batches(list(columns)):
            yield from batch.to_pylist()

    def head(self, count: int) -> Table:
        return ParquetTable(self._path, count)

    def arrow_batches(self) -> Iterator[Any]:
        return self._batches(None)

    def _batches(self, columns: list[str] | None) -> Iterator[Any]:
        with closing(self._open()) as file:
            left = self._first or file.metadata.num_rows
            for batch in file.iter_batches(CHUNK_ROWS, columns=columns, use_threads=False):
                yield batch.slice(0, left)
                if (left := left - len(batch)) <= 0:
                    return

    def _open(self) -> Any:
        parquet = require("pyarrow.parquet")
        try:
            # By default a whole row group is read at once, and that may be the whole file.
            return parquet.ParquetFile(self._path, buffer_size=_READ_BYTES, pre_buffer=False)
        except ValueError as error:
            raise ValueError(f"{self._path.name} cannot be read as Parquet: {error}") from error


def write_parquet(batches: Iterator[Any], out: IO[bytes]) -> None:
    pyarrow, parquet = require("pyarrow"), require("pyarrow.parquet")
    first = next(batches)
    with parquet.ParquetWriter(out, first.schema) as writer:
        group, size = [], 0
        for batch in chain([first], batches):
            group.append(batch)
            if (size := size + batch.nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pyarrow.Table.from_batches(group))
