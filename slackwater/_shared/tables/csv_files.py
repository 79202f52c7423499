"""CSV and TSV files. Every cell is text, and stays as it was typed."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import IO, Any

from slackwater._shared.extras import require
from slackwater._shared.tables.cells import cell_text
from slackwater._shared.tables.csv_layout import Layout, layouts, records, width, with_quoting
from slackwater._shared.tables.files import BadFile, File, FileTable
from slackwater._shared.tables.inference import typed_batches
from slackwater._shared.tables.summaries import noting_summaries
from slackwater._shared.tables.table import MOST_COLUMNS, Record, Table, require_unique

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


class CsvTable(FileTable):
    def __init__(self, file: File, layout: Layout | None = None) -> None:
        self.file = file
        self._likeliest, *self._others = [layout] if layout else layouts(file)
        self.label = f"The header in line {self._likeliest.header_line} of {file.name}"
        # Repeated names are refused only with the rows, since another reading may have none.
        self.columns = self._header(self._likeliest)

    def having(self, columns: Sequence[str]) -> Table:
        if not set(columns) <= set(self.columns):
            for layout in self._others:
                if set(columns) <= set(self._header(layout)):
                    return CsvTable(self.file, layout)
        return self

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        require_unique(self.columns)
        yield from islice(noting_summaries(self._records(), f"{self.file.name}, line"), self.first)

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

    def arrow_batches(self) -> Iterator[Any]:
        schema = require("pyarrow").schema(dict.fromkeys(self.columns, "str"))
        return typed_batches(self.rows(self.columns), schema)

    @cached_property
    def _layout(self) -> Layout:
        return with_quoting(self.file, self._likeliest)

    def _header(self, layout: Layout) -> list[str]:
        line, cells = next(records(self.file, layout, strict=False), (0, []))
        if len(cells) > MOST_COLUMNS:
            raise BadFile(
                f"{self.file.name}, line {line}: a table may have {MOST_COLUMNS:,} columns."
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
