"""JSON records: one object to a line, or any other layout that a file of requests may have."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import IO

from slackwater._shared.tables.files import BadFile, File, FileTable, format_of
from slackwater._shared.tables.table import MOST_COLUMNS, Record, Table

log = logging.getLogger("slackwater")


class RecordsTable(FileTable):
    def __init__(self, file: File) -> None:
        self.file, self.label = file, file.name
        self._total, self._counts = 0, Counter[str]()
        # Writers such as Spark leave out a key whose value is null, so no one record has them all.
        for line, record in self._records():
            self._total += 1
            self._counts.update(record.keys())
            if len(self._counts) > MOST_COLUMNS:
                raise BadFile(f"{file.name}, line {line}: a table may have {MOST_COLUMNS:,} keys.")
        self.columns = list(self._counts)
        is_one_object = self._total == 1 and format_of(file.name) == ".json"
        if is_one_object and all(isinstance(cell, dict | list) for cell in record.values()):
            raise BadFile(
                f"{file.name} is one object, which may hold whole columns or be a single row. Save "
                'one record to a line as .jsonl: to_json(orient="records", lines=True) in pandas.'
            )

    def having(self, columns: Sequence[str]) -> Table:
        for name in columns:
            if 0 < (count := self._counts[name]) < self._total:
                message = "%s: %d of %d records lack the key %r, which is read as an empty cell."
                log.warning(message, self.label, self._total - count, self._total, name)
                self._counts[name] = self._total  # Once is enough.
        return self

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        for _, record in islice(self._records(), self.first):
            yield {name: record.get(name) for name in columns}

    def _records(self) -> Iterator[tuple[int, Record]]:
        # It loads every decompressor, which some Pythons lack.
        from slackwater._shared.reading import Limits, Problem, read_values

        limits = Limits(max_file_bytes=self.file.max_bytes)
        with self.file.text() as text, closing(read_values(_Utf8(text), limits)) as values:
            for found in values:
                line, value = (found.line, found) if isinstance(found, Problem) else found
                place = f"{self.file.name}, line {line}"
                if isinstance(value, dict):
                    yield line or 0, value
                elif not isinstance(value, Problem):
                    raise BadFile(f"{place}: a record is a JSON object, and not {value!r:.40}.")
                elif value.code == "invalid_encoding":
                    raise self.file.wrong_encoding(place)
                else:
                    raise BadFile(f"{place}: {value.message}")


class _Utf8:
    def __init__(self, text: IO[str]) -> None:
        self._text = text

    def read(self, size: int, /) -> bytes:
        return self._text.read(size).encode(errors="surrogateescape")
