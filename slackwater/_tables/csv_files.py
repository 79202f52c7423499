"""CSV and TSV files. Every cell is text, and stays as it was typed."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, islice
from statistics import mode
from typing import IO, Any

from slackwater._extras import require
from slackwater._tables.table import Record, Table, by_column, cell_text, chunks

_SEPARATORS = ",;\t|"
# No text holds this, so each line is one cell.
_NO_SEPARATOR = "\x1f"
_SAMPLE_CHARACTERS = 1 << 16
_SAMPLE_ROWS = 100
_LONGEST_CELL = 32 << 20

_QUOTED = re.compile(r'"[^"]*"?|\'')
_BAD_BYTE = re.compile("[\udc80-\udcff\0]")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


class CsvTable(Table):
    def __init__(
        self, open_file: Callable[[], IO[bytes]], name: str, first: int | None = None
    ) -> None:
        self._open_file, self._name, self._first = open_file, name, first
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        lines = self._lines_with_separators()
        self._separator = separator = _sniffed(lines) or ("\t" if name.endswith(".tsv") else ",")
        # Where a space follows every separator, it is not a part of any cell.
        self._is_spaced = all(one.count(separator) == one.count(f"{separator} ") for one in lines)
        # A title is narrower than the table under it.
        sample = list(islice(self._records(strict=False), _SAMPLE_ROWS))
        if not sample:
            raise ValueError(f"{name} is empty.")
        usual = mode(_width(cells) for _, cells in reversed(sample))
        self._header_line, header = next(row for row in sample if _width(row[1]) >= usual)
        if len(header) == 1:
            self._separator, self._is_spaced = _NO_SEPARATOR, False
        names = (cell.strip() for cell in header[: _width(header)])
        super().__init__(name or f"column_{n}" for n, name in enumerate(names, 1))
        self.label = f"The header in line {self._header_line} of {name}"

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        records = (row for row in self._records() if row[0] > self._header_line)
        for line, cells in islice(records, self._first):
            if len(cells) < len(self.columns) or _width(cells) > len(self.columns):
                raise ValueError(
                    f"{self._name}, line {line}: the row has {len(cells)} cells, and the header in "
                    f"line {self._header_line} has {len(self.columns)}. A cell that holds "
                    f"{self._separator!r} or a line break needs double quotes around it."
                )
            yield dict(zip(self.columns, cells, strict=False))

    def head(self, count: int) -> Table:
        return CsvTable(self._open_file, self._name, count)

    def arrow_batches(self) -> Iterator[Any]:
        pyarrow = require("pyarrow")
        for rows in chunks(self.rows(self.columns)):
            yield pyarrow.record_batch(by_column(self.columns, rows))

    def _lines_with_separators(self) -> list[str]:
        """The first few, without their quoted text, in which any separator may occur."""
        with self._text() as text:
            lines = _QUOTED.sub("x", text.read(_SAMPLE_CHARACTERS)).split("\n")
        return [line for line in lines if set(line) & set(_SEPARATORS)][:_SAMPLE_ROWS]

    def _records(self, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, with the line on which it starts."""
        with self._text() as text:
            reader = csv.reader(
                self._checked(text),
                delimiter=self._separator,
                skipinitialspace=self._is_spaced,
                strict=strict,
            )
            line = 1
            try:
                for cells in reader:
                    if _width(cells):
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise ValueError(
                    f"{self._name}, line {line}: {error}. A cell that starts with a double quote "
                    "must end with one, and those inside it must be doubled."
                ) from error

    def _checked(self, lines: Iterable[str]) -> Iterator[str]:
        for number, line in zip(count(1), lines):
            if _BAD_BYTE.search(line):
                raise ValueError(
                    f"{self._name}, line {number}: this is not UTF-8 text, or holds a NUL. "
                    "Save it as CSV UTF-8."
                )
            yield line

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        with self._open_file() as file:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            yield io.TextIOWrapper(file, encoding, errors="surrogateescape")


def _sniffed(lines: list[str]) -> str | None:
    # In a short file a title can confuse the sniffer, and the second half has none.
    for start in (0, len(lines) // 2):
        with suppress(csv.Error):
            return csv.Sniffer().sniff("\n".join(lines[start:]), _SEPARATORS).delimiter
    return None


def _width(cells: Sequence[str]) -> int:
    """How many there are, up to the last that holds anything."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def write_csv(columns: Sequence[str], rows: Iterable[Record], out: IO[bytes], tabs: bool) -> None:
    text = io.TextIOWrapper(out, "utf-8", newline="")
    writer = csv.writer(text, csv.excel_tab if tabs else csv.excel)
    writer.writerow(map(_never_a_formula, columns))
    writer.writerows([_never_a_formula(row.get(name)) for name in columns] for row in rows)
    text.detach()


def _never_a_formula(value: object) -> str:
    """A spreadsheet shows what follows an apostrophe as text."""
    text = cell_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
