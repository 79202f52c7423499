"""From a table's rows to requests."""

import difflib
import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from slackwater._rows import Row, Skipped
from slackwater._tables.cells import cell_text, plain
from slackwater._tables.stages import EarlierErrors, WatchedRow
from slackwater._tables.table import Record, Table

Prompt: TypeAlias = str | Callable[[Record], Row]

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_COLUMNS_LISTED = 30


def columns_used(table: Table, prompt: Prompt, system: str | None) -> list[str]:
    """Raises `ValueError` unless the table has all that the prompt names."""
    if not table.columns:
        raise ValueError("The table has no rows.")
    if named := [name for name in placeholders(system or "") if name in table.columns]:
        raise ValueError(
            f"The system prompt is the same for all rows, so {{{named[0]}}} would not be filled "
            "in. Move it to the prompt."
        )
    if not isinstance(prompt, str):
        return table.columns
    if not (used := placeholders(prompt)):
        raise ValueError(
            f"The prompt names no column, so all rows would get the same answer. Name one in "
            f"braces, as in {{{table.columns[-1]}}}."
        )
    for name in used:
        if name not in table.columns:
            hint = " For a brace itself, write {{ or }}." if re.search(r'[":]|^$', name) else ""
            raise ValueError(_lacks(table.label, name, table.columns) + hint)
    return used


def request_of(row: Record, index: int, prompt: Prompt, errors: EarlierErrors) -> Row | Skipped:
    # A function may change what it is given, so it gets a copy.
    cells = row if isinstance(prompt, str) else plain(row)
    if (error := errors.of(row)) is None:
        return _request(cells, index, prompt)
    watched, request = WatchedRow(cells), None
    try:
        request = _request(watched, index, prompt)
    except Exception:
        # A function need not expect the blanks of a row that failed.
        if not errors.spoil(watched, error):
            raise
    return Skipped(request, error) if request is None or errors.spoil(watched, error) else request


def _request(row: Record, index: int, prompt: Prompt) -> Row:
    place = f"Row {index} (counting from 0)"
    try:
        return _filled(prompt, row, place) if isinstance(prompt, str) else prompt(row)
    except KeyError as error:
        raise ValueError(_lacks(place, str(*error.args[:1]), list(row))) from error
    except Exception as error:
        error.add_note(f"The prompt was being made for row {index}, counting from 0.")
        raise


def _filled(template: str, row: Record, place: str) -> str:
    def text(match: re.Match[str]) -> str:
        try:
            return match[0][0] if match[1] is None else cell_text(row[match[1]])
        except TypeError as error:
            raise ValueError(
                f"{place}, column {match[1]!r}: {error}. Pass a function as the prompt, and have "
                "it return text, or a message with the image as a data: URL."
            ) from None

    # One pass over the template, so that braces in a cell stay text.
    return _PLACEHOLDER.sub(text, template)


def placeholders(template: str) -> list[str]:
    return list(dict.fromkeys(m[1] for m in _PLACEHOLDER.finditer(template) if m[1] is not None))


def _lacks(subject: str, name: str, columns: Sequence[str]) -> str:
    by_lowercase = {str(column).lower(): column for column in columns}
    close = difflib.get_close_matches(name.lower(), by_lowercase, 1)
    guess = f" Did you mean {by_lowercase[close[0]]!r}?" if close else ""
    listed = ", ".join(f"{column!r:.60}" for column in columns[:_COLUMNS_LISTED])
    return f"{subject} has no column {name!r}.{guess} Its columns are {listed}."
