"""Parquet files, read and written a few megabytes at a time."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter
from typing import IO, Any

from slackwater._shared.extras import require
from slackwater._shared.tables.arrow import CHUNK_ROWS, arrow_rows, chunks
from slackwater._shared.tables.files import FileTable, TableFile
from slackwater._shared.tables.table import Record

_READ_BYTES = 1 << 20
# A file does not say how large its cells are once they are decoded, so few are decoded at once.
_READ_ROWS = 8


class ParquetTable(FileTable):
    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        with self._open() as parquet:
            self.own_schema = parquet.schema_arrow
        self.columns = self.own_schema.names

    def _read(self, columns: Sequence[str]) -> Iterator[Record]:
        return arrow_rows(self.arrow_batches(list(columns)), columns)

    def arrow_batches(self, columns: list[str] | None = None) -> Iterator[Any]:
        with self._open() as file:
            left = self.first or file.metadata.num_rows
            small = file.iter_batches(_READ_ROWS, columns=columns, use_threads=False)
            for chunk in chunks(small, attrgetter("nbytes"), CHUNK_ROWS // _READ_ROWS):
                yield (batch := require("pyarrow").concat_batches(chunk)[:left])
                if not (left := left - len(batch)):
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
        for row_group in chunks(chain([first], batches), attrgetter("nbytes"), sys.maxsize):
            writer.write_table(pyarrow.Table.from_batches(row_group))
