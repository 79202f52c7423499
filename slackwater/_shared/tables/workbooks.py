"""Excel workbooks, read and written a row at a time."""

import re
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from itertools import islice
from statistics import mode
from typing import IO, Any, Self

from slackwater._shared.extras import require
from slackwater._shared.tables.cells import cell_text
from slackwater._shared.tables.files import BadFile, FileTable, TableFile
from slackwater._shared.tables.summaries import noting_summaries
from slackwater._shared.tables.table import MOST_COLUMNS, Record
from slackwater._shared.tables.workbook_limits import BoundedZip

_MOST_ROWS = 1_048_576
_LONGEST_CELL = 32_767
_EXACT_DIGITS = 15
_SAMPLE_ROWS = 100
_MOST_TITLE_ROWS = 10
# XML cannot hold control characters, so a workbook writes _x000D_ for one, and _x005F_ for _.
_NEEDS_ESCAPE = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F|FFF[EF])_", re.IGNORECASE)

_Cells = dict[int, Any]
"""The cells of a row that hold anything, by their column's number from 1."""


@dataclass(frozen=True, slots=True)
class _Header:
    sheet: str
    row: int
    names: dict[int, str]


class WorkbookTable(FileTable):
    def __init__(self, file: TableFile, sheet: str | None = None) -> None:
        super().__init__(file)
        self._headers: list[_Header] = []
        with _workbook(file, results=True) as book:
            self.sheets = [found.title for found in book.worksheets]
            if sheet is not None and sheet not in self.sheets:
                raise BadFile(f"{file.name} has no sheet {sheet!r}. It has {_listed(self.sheets)}.")
            for found in book.worksheets:
                if found.title == sheet or (sheet is None and found.sheet_state == "visible"):
                    with closing(_rows(file, found, shares=len(self.sheets))) as rows:
                        self._headers += _headers(found.title, list(islice(rows, _SAMPLE_ROWS)))
        if not self._headers:
            raise BadFile(f"{file.name} is empty.")
        # A sheet of notes has one column.
        self._choose(next((h for h in self._headers if len(h.names) > 1), self._headers[0]), [])

    def having(self, columns: Sequence[str]) -> Self:
        table = copy(self)
        if headers := self._headers_with(columns):
            table._choose(headers[0], columns)
        return table

    def _read(self, columns: Sequence[str]) -> Iterator[Record]:
        if len(sheets := dict.fromkeys(h.sheet for h in self._headers_with(self._wanted))) > 1:
            raise BadFile(
                f"{self.file.name} has these columns in several sheets: {_listed(sheets)}. Name "
                "the one to read (sheet= or --sheet)."
            )
        return noting_summaries(self._records(), f"{self.file.name}, sheet {self.sheet!r}, row")

    def _records(self) -> Iterator[tuple[int, Record]]:
        header = self._header
        with _workbook(self.file) as book, closing(_rows(self.file, book[header.sheet])) as rows:
            for number, cells in (row for row in rows if row[0] > header.row):
                if outside := cells.keys() - header.names.keys():
                    place = _place(self.file, header.sheet, number, min(outside))
                    raise BadFile(f"{place}: its column has no name in row {header.row}.")
                yield number, {name: cells.get(column) for column, name in header.names.items()}

    def _choose(self, header: _Header, wanted: Sequence[str]) -> None:
        self._header, self.columns = header, list(header.names.values())
        self.sheet, self._wanted = header.sheet, wanted or self.columns
        self.label = f"The header in row {header.row} of {self.file.name}, sheet {header.sheet!r},"

    def _headers_with(self, columns: Sequence[str]) -> list[_Header]:
        return [header for header in self._headers if set(columns) <= set(header.names.values())]


def _headers(sheet: str, rows: list[tuple[int, _Cells]]) -> Iterator[_Header]:
    """The rows that may be the header, with the likeliest first. A title is narrower."""
    if not rows:
        return
    usual = mode(max(cells) for _, cells in reversed(rows))
    likeliest = next(n for n, (_, cells) in enumerate(rows) if max(cells) >= usual)
    others = [
        n
        for n, (number, cells) in enumerate(rows[:_MOST_TITLE_ROWS])
        if n < likeliest or number > rows[n - 1][0] + 1 or len(cells) > len(rows[n - 1][1])
    ]
    for n in dict.fromkeys([likeliest, *others]):
        number, cells = rows[n]
        used = sorted({column for _, below in rows[n:] for column in below})
        names = {c: cell_text(cells.get(c)).strip() or f"column_{c}" for c in used}
        yield _Header(sheet, number, names)


@contextmanager
def _workbook(file: TableFile, results: bool = False) -> Iterator[Any]:
    """With `results`, a formula's cell holds what it last gave."""
    excel = require("openpyxl.reader.excel")
    with file.naming_faults("an .xlsx workbook without a password"), file.open() as content:
        reader = excel.ExcelReader(content, read_only=True, data_only=results, keep_links=False)
        if not file.path:
            reader.archive = BoundedZip(content, file)
        # It warns of the styles and extensions that it would drop when saving.
        with warnings.catch_warnings(action="ignore"):
            reader.read()
        yield reader.wb


def _rows(
    file: TableFile, sheet: Any, shares: int = 1
) -> Generator[tuple[int, _Cells], None, None]:
    """Each row that is not empty, with its number. The sheet gets one of `shares` of the limit."""
    with ExitStack() as stack:
        results, spanned = None, 0
        for number, row in _numbered(sheet):
            # A far row or column costs the file nothing, but every cell before it is visited.
            spanned += len(row) + 1
            if number > _MOST_ROWS or spanned * shares > file.max_bytes // 4:
                raise BadFile(f"{file.name}, sheet {sheet.title!r} spans too many cells.")
            if formulas := [cell for cell in row if cell.data_type == "f"]:
                # Only a second reading has results, and it cannot tell a lost one from a blank.
                results = results or _numbered(
                    stack.enter_context(_workbook(file, results=True))[sheet.title]
                )
                row = next(cells for at, cells in results if at == number)
            for formula in formulas:
                result = row[formula.column - 1]
                if result.value is None and result.data_type == "n":
                    raise BadFile(
                        f"{_place(file, sheet.title, number, formula.column)}: this formula was "
                        "never calculated. Open the workbook in a spreadsheet, and save it."
                    )
            cells = {cell.column: _value(cell) for cell in row if cell.value not in (None, "")}
            if any(str(value).strip() for value in cells.values()):
                yield number, cells


def _numbered(sheet: Any) -> Iterator[tuple[int, Any]]:
    # Some writers state a wrong size, and openpyxl would stop there.
    sheet.reset_dimensions()
    return enumerate(sheet.iter_rows(), 1)


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), value)
    if isinstance(value, datetime):
        has_time = value.time() != time() or "h" in cell.number_format.lower()
        return value if has_time else value.date()
    if type(value) is float:
        # A spreadsheet shows the 0.30000000000000004 that it stores as 0.3.
        value = float(f"{value:.{_EXACT_DIGITS}g}")
        value = int(value) if value.is_integer() and abs(value) < 10**_EXACT_DIGITS else value
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))  # such as a postal code
    return value


def _place(file: TableFile, sheet: str, row: int, column: int) -> str:
    letter = require("openpyxl.utils").get_column_letter(column)
    return f"{file.name}, sheet {sheet!r}, cell {letter}{row}"


def _listed(sheets: Iterable[str]) -> str:
    return ", ".join(map(repr, islice(sheets, 30)))


def write_workbook(columns: Sequence[str], rows: Iterable[Record], out: IO[bytes]) -> None:
    book, new_cell = require("openpyxl").Workbook(True), require("openpyxl.cell").WriteOnlyCell
    sheet = book.create_sheet("Answers")
    sheet.freeze_panes = "A2"

    def cell(value: Any, column: str, number: int) -> Any:
        if _is_native(value):
            return value
        text = _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", cell_text(value))
        if len(text) > _LONGEST_CELL:
            raise _too_large(
                f"row {number}, column {column!r} has over {_LONGEST_CELL:,} characters"
            )
        made = new_cell(sheet, text)
        if made.data_type != "s" or text.startswith(("=", "+", "-", "@")):
            # The prefix keeps it text even when someone edits the cell.
            made.data_type, made.quotePrefix = "s", True
        return made

    try:
        sheet.append([cell(name, name, 1) for name in columns])
        for number, row in enumerate(rows, 2):
            if number > _MOST_ROWS or len(columns) > MOST_COLUMNS:
                raise _too_large(f"a sheet has {_MOST_ROWS:,} rows and {MOST_COLUMNS:,} columns")
            sheet.append([cell(row.get(name), name, number) for name in columns])
    finally:
        book.save(out)  # Only this removes the copy of the rows that openpyxl keeps on disk.


def _is_native(value: Any) -> bool:
    """Whether a spreadsheet has a type that holds it exactly."""
    if isinstance(value, int | float):
        return bool(abs(value) < 10**_EXACT_DIGITS)
    if isinstance(value, date | time):
        return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
    return value is None or isinstance(value, timedelta)


def _too_large(cause: str) -> ValueError:
    return ValueError(f"This does not fit in a workbook: {cause}. Save it as CSV or Parquet.")
