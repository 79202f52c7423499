"""CSV and TSV files. Every cell is text, and stays as it was typed."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import IO, Self

from slackwater._shared.tables.cells import cell_text
from slackwater._shared.tables.csv_layout import Layout, layouts, records, width, with_quoting
from slackwater._shared.tables.files import BadFile, FileTable, TableFile
from slackwater._shared.tables.summaries import noting_summaries
from slackwater._shared.tables.table import MOST_COLUMNS, Record

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


class CsvTable(FileTable):
    is_all_text = True

    def __init__(self, file: TableFile, layout: Layout | None = None) -> None:
        super().__init__(file)
        self._likeliest, *self._others = [layout] if layout else layouts(file)
        self.label = f"The header in line {self._likeliest.header_line} of {file.name}"
        line, cells = next(records(file, self._likeliest, strict=False), (0, []))
        if len(cells) > MOST_COLUMNS:
            raise BadFile(f"{file.name}, line {line}: a table may have {MOST_COLUMNS:,} columns.")
        names = (cell.strip() for cell in cells[: width(cells)])
        self.columns = [name or f"column_{n}" for n, name in enumerate(names, 1)]

    def having(self, columns: Sequence[str]) -> Self:
        readings = chain([self], (type(self)(self.file, layout) for layout in self._others))
        return next((table for table in readings if set(columns) <= set(table.columns)), self)

    def _read(self, columns: Sequence[str]) -> Iterator[Record]:
        return noting_summaries(self._records(), f"{self.file.name}, line")

    def _records(self) -> Iterator[tuple[int, Record]]:
        layout = self._layout
        for line, cells in islice(records(self.file, layout), 1, None):
            if len(cells) < len(self.columns) or width(cells) > len(self.columns):
                raise BadFile(
                    f"{self.file.name}, line {line}: the row has {len(cells)} cells, and the "
                    f"header in line {layout.header_line} has {len(self.columns)}. It starts with "
                    f"{cells[0]!r:.30}. Delete it if it is not data. A cell that holds "
                    f"{layout.separator!r} or a line break needs double quotes around it."
                )
            yield line, dict(zip(self.columns, cells, strict=False))

    @cached_property
    def _layout(self) -> Layout:
        return with_quoting(self.file, self._likeliest)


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
