"""JSON records: one object to a line, or any other layout that a file of requests may have."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self

from slackwater._shared.tables.files import BadFile, ChunkStream, FileTable, TableFile, format_of
from slackwater._shared.tables.table import MOST_COLUMNS, Record

log = logging.getLogger("slackwater")


class JsonTable(FileTable):
    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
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

    def having(self, columns: Sequence[str]) -> Self:
        for name in columns:
            if 0 < (count := self._counts[name]) < self._total:
                message = "%s: %d of %d records lack the key %r, which is read as an empty cell."
                log.warning(message, self.label, self._total - count, self._total, name)
                self._counts[name] = self._total  # Once is enough.
        return self

    def _read(self, columns: Sequence[str]) -> Iterator[Record]:
        for _, record in self._records():
            yield {name: record.get(name) for name in columns}

    def _records(self) -> Iterator[tuple[int, Record]]:
        # It loads every decompressor, which some Pythons lack.
        from slackwater._shared.reading import CHUNK_BYTES, InputProblem, ReadLimits, read_values

        with self.file.text() as text:
            pieces = iter(partial(text.read, CHUNK_BYTES), "")
            utf8 = ChunkStream(piece.encode(errors="surrogateescape") for piece in pieces)
            for found in read_values(utf8, ReadLimits(max_file_bytes=self.file.max_bytes)):
                line, value = (found.line, found) if isinstance(found, InputProblem) else found
                place = f"{self.file.name}, line {line}"
                if isinstance(value, dict):
                    yield line or 0, value
                elif not isinstance(value, InputProblem):
                    raise BadFile(f"{place}: a record is a JSON object, and not {value!r:.40}.")
                elif value.code == "invalid_encoding":
                    raise self.file.wrong_encoding(place)
                else:
                    raise BadFile(f"{place}: {value.message}")
