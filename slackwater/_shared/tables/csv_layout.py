"""How a CSV or TSV file is laid out: its separator, its quoting, and where its header is."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from statistics import mode
from typing import IO

from slackwater._shared.tables.files import BadFile, TableFile, format_of

_SEPARATORS = ",;\t|"
# No text holds this, so each line is one cell.
_NO_SEPARATOR = "\x1f"
_SAMPLE_CHARACTERS = 1 << 16
_SAMPLE_ROWS = 100
_LONGEST_ROW = 32 << 20
# Each may become a cell, which takes many times the memory of its character.
_MOST_SEPARATORS = 1_000_000

_QUOTED_TEXT = re.compile(r'"[^"]*"?|\'')
_QUOTED = "\ue000"
_QUOTED_CELL = re.compile(r'"[^"]*"')
_BAD_BYTE = re.compile("[\udc80-\udcff]")


class _BadQuotes(BadFile):
    pass


@dataclass(frozen=True, slots=True)
class Layout:
    separator: str
    header_line: int = 0
    spaced: bool = False
    """A space follows every separator, and is no part of any cell."""
    quoted: bool = True
    """Otherwise a quotation mark is text like any other."""


def records(
    file: TableFile, layout: Layout, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty from the header on, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_ROW))
    start, characters, separators = 1, 0, 0

    def checked(text: IO[str]) -> Iterator[str]:
        nonlocal characters, separators
        for number, line in enumerate(iter(lambda: text.readline(_LONGEST_ROW + 1), ""), 1):
            characters += len(line)
            separators += line.count(layout.separator)
            if characters > _LONGEST_ROW or separators > _MOST_SEPARATORS:
                raise BadFile(
                    f"{file.name}, line {start}: the row is too large. It may have "
                    f"{_LONGEST_ROW:,} characters, of which {_MOST_SEPARATORS:,} separators."
                )
            if _BAD_BYTE.search(line):
                raise file.wrong_encoding(f"{file.name}, line {number}")
            if "\0" in line:
                raise BadFile(
                    f"{file.name}, line {number} holds a NUL character. The file is damaged, or "
                    "needs its encoding (encoding= or --encoding), such as utf-16-le."
                )
            # A quotation mark in a title must not swallow the header.
            yield line if number >= layout.header_line else "\n"

    with file.text() as text:
        reader = csv.reader(
            checked(text),
            delimiter=layout.separator,
            skipinitialspace=layout.spaced,
            quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
            strict=strict,
        )
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield start, cells
                start, characters, separators = reader.line_num + 1, 0, 0
        except csv.Error as error:
            raise _BadQuotes(
                f"{file.name}, line {start}: {error}. A cell that starts with a double quote "
                "must end with one, and those inside it must be doubled."
            ) from error


def width(cells: Sequence[str]) -> int:
    """How many there are, up to the last that holds anything."""
    return next((n for n in range(len(cells), 0, -1) if cells[n - 1].strip()), 0)


def layouts(file: TableFile) -> list[Layout]:
    """The ways of reading the file, with the likeliest first. `with_quoting` completes one.

    A line above a table may be its title, or the header of one column whose cells hold commas.
    """
    with file.text() as text:
        sample = re.split(r"\r\n?|\n", _QUOTED_TEXT.sub(_QUOTED, text.read(_SAMPLE_CHARACTERS)))
    lines = [line for line in sample if set(line) & set(_SEPARATORS)][:_SAMPLE_ROWS]
    has_tabs = _is_named_for_tabs(file) and any("\t" in line for line in lines[:2])
    separator = "\t" if has_tabs else _sniffed(lines) or ","
    is_tight = re.compile(f"{re.escape(separator)}(?![ {_QUOTED}])").search
    spaced = not any(map(is_tight, lines)) and all(f"{separator} " in line for line in lines[:1])
    split = Layout(separator, spaced=spaced)
    sampled = islice(records(file, split, strict=False), _SAMPLE_ROWS)
    rows = [(line, len(cells), width(cells)) for line, cells in sampled]
    if not rows:
        raise BadFile(f"{file.name} is empty.")
    first_line, first_cells, _ = rows[0]
    # A title is narrower than the table under it.
    usual = mode(filled for *_, filled in reversed(rows))
    header_line, cells, _ = next(row for row in rows if row[2] >= usual)
    one_column = Layout(_NO_SEPARATOR, first_line)
    under_title, untitled = (replace(split, header_line=n) for n in (header_line, first_line))
    # Prose has a space after its commas, or not the same number in each line. A last line of
    # another width is more likely a footer.
    is_prose = spaced or len({count for line, count, _ in rows[:-1] if line >= header_line}) > 1
    is_one_column = first_cells == 1 and header_line == first_line + 1 and is_prose
    # Above a single column, only an empty line sets a title apart.
    after_gaps = (line for (before, *_), (line, *_) in pairwise(rows[:5]) if line > before + 1)
    others = [Layout(_NO_SEPARATOR, line) for line in after_gaps]
    if cells == 1 or (is_one_column and not has_tabs):
        return [one_column, under_title, *others]
    return [under_title, one_column if first_cells == 1 else untitled, one_column, *others]


def _sniffed(lines: list[str]) -> str | None:
    # In a short file a title can confuse the sniffer, and the second half has none.
    for start in (0, len(lines) // 2):
        with suppress(csv.Error):
            return csv.Sniffer().sniff("\n".join(lines[start:]), _SEPARATORS).delimiter
    return None


def _is_named_for_tabs(file: TableFile) -> bool:
    return format_of(file.name) in (".tsv", ".txt")


def with_quoting(file: TableFile, layout: Layout) -> Layout:
    """TSV as defined has no quoting, but spreadsheets and pandas quote it as they do CSV."""
    one_column = layout.separator == _NO_SEPARATOR
    if not (layout.separator == "\t" or (one_column and _is_named_for_tabs(file))):
        return layout
    literal = replace(layout, quoted=False)
    header: list[str] = []
    stray_line = 0
    escapes = needless = quoted_comma = bare_comma = may_continue = False
    for line, cells in records(file, literal):
        header = header or cells
        if not width(cells) <= width(header) <= len(cells):
            return layout  # Only a quoted line break or tab can explain this row.
        for cell in cells:
            if '"' not in cell:
                bare_comma |= "," in cell
            elif cell[0] == '"' and ('""' in cell or line == layout.header_line):
                escapes = True
            elif _QUOTED_CELL.fullmatch(cell):
                quoted_comma |= "," in cell
                needless |= "," not in cell
            else:
                stray_line = stray_line or line
                may_continue |= cell[0] == '"' and (one_column or len(cells) < len(header))
    if (escapes or may_continue) and _is_sound(file, layout):
        if escapes:
            return layout
        raise BadFile(
            f"{file.name}, line {stray_line}: this quotation mark is ambiguous. It may be text, or "
            "enclose a cell of several lines. Save the table as CSV or Parquet."
        )
    # Excel also quotes each cell that has a comma.
    by_excel = quoted_comma and not (stray_line or escapes or bare_comma or needless)
    return layout if by_excel else literal


def _is_sound(file: TableFile, layout: Layout) -> bool:
    try:
        deque(records(file, layout), maxlen=0)
    except _BadQuotes:
        return False
    return True
