"""CSV and TSV files. Every cell is text, and stays as it was typed."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import islice
from typing import IO, Any

from slackwater._extras import require
from slackwater._tables.cells import cell_text
from slackwater._tables.csv_layout import CsvFile, Layout, layouts, width, with_quoting
from slackwater._tables.table import Record, Table, by_column, chunks, require_unique

# As many as a spreadsheet has.
_MOST_COLUMNS = 16_384
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


class CsvTable(Table):
    def __init__(
        self, open_file: Callable[[], IO[bytes]], name: str, layout: Layout | None = None
    ) -> None:
        self._file = CsvFile(open_file, name)
        self._likeliest, *self._others = [layout] if layout else layouts(self._file)
        self._first: int | None = None
        self.label = f"The header in line {self._likeliest.header_line} of {name}"
        # Repeated names are refused only with the rows, since another reading may have none.
        self.columns = self._header(self._likeliest)

    def having(self, columns: Sequence[str]) -> Table:
        if not set(columns) <= set(self.columns):
            for layout in self._others:
                if set(columns) <= set(self._header(layout)):
                    return CsvTable(self._file.open, self._file.name, layout)
        return self

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        require_unique(self.columns)
        layout, records = self._layout, islice(self._file.records(self._layout), 1, None)
        for line, cells in islice(records, self._first):
            if len(cells) < len(self.columns) or width(cells) > len(self.columns):
                raise ValueError(
                    f"{self._file.name}, line {line}: the row has {len(cells)} cells, and the "
                    f"header in line {layout.header_line} has {len(self.columns)}. A cell that "
                    f"holds {layout.separator!r} or a line break needs double quotes around it."
                )
            yield dict(zip(self.columns, cells, strict=False))

    def head(self, count: int) -> Table:
        table = copy(self)
        table._first = count
        return table

    def arrow_batches(self) -> Iterator[Any]:
        pyarrow = require("pyarrow")
        for rows in chunks(self.rows(self.columns)):
            yield pyarrow.record_batch(by_column(self.columns, rows))

    @cached_property
    def _layout(self) -> Layout:
        return with_quoting(self._file, self._likeliest)

    def _header(self, layout: Layout) -> list[str]:
        line, cells = next(self._file.records(layout, strict=False), (0, []))
        if len(cells) > _MOST_COLUMNS:
            raise ValueError(
                f"{self._file.name}, line {line}: a table may have {_MOST_COLUMNS:,} columns."
            )
        names = (cell.strip() for cell in cells[: width(cells)])
        return [name or f"column_{n}" for n, name in enumerate(names, 1)]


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
