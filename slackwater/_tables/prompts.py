"""From a table's rows to requests."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from slackwater._rows import Row
from slackwater._tables.table import Record, Table, cell_text

Prompt: TypeAlias = str | Callable[[Record], Row]

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_COLUMNS_LISTED = 30


def columns_used(table: Table, prompt: Prompt, system: str | None) -> list[str]:
    """Raises `ValueError` unless the table has all that the prompt names."""
    if not table.columns:
        raise ValueError("The table has no rows.")
    if named := [name for name in _placeholders(system or "") if name in table.columns]:
        raise ValueError(
            f"The system prompt is the same for all rows, so {{{named[0]}}} would not be filled "
            "in. Move it to the prompt."
        )
    if not isinstance(prompt, str):
        return table.columns
    if not (used := _placeholders(prompt)):
        raise ValueError(
            f"The prompt names no column, so all rows would get the same answer. Name one in "
            f"braces, as in {{{table.columns[-1]}}}."
        )
    for name in used:
        if name not in table.columns:
            hint = " For a brace itself, write {{ or }}." if re.search(r'[":]|^$', name) else ""
            raise ValueError(_lacks(table.label, name, table.columns) + hint)
    return used


def requests_of(rows: Iterable[Record], prompt: Prompt) -> Iterator[Row]:
    for index, row in enumerate(rows):
        try:
            request = _filled(prompt, row) if isinstance(prompt, str) else prompt(row)
        except KeyError as error:
            place = f"Row {index} (counting from 0)"
            raise ValueError(_lacks(place, str(*error.args[:1]), list(row))) from error
        except Exception as error:
            error.add_note(f"The prompt was being made for row {index}, counting from 0.")
            raise
        yield request


def _filled(template: str, row: Record) -> str:
    # One pass over the template, so that braces in a cell stay text.
    return _PLACEHOLDER.sub(lambda m: m[0][0] if m[1] is None else cell_text(row[m[1]]), template)


def _placeholders(template: str) -> list[str]:
    return list(dict.fromkeys(m[1] for m in _PLACEHOLDER.finditer(template) if m[1] is not None))


def _lacks(subject: str, name: str, columns: Sequence[str]) -> str:
    by_lowercase = {str(column).lower(): column for column in columns}
    close = difflib.get_close_matches(name.lower(), by_lowercase, 1)
    guess = f" Did you mean {by_lowercase[close[0]]!r}?" if close else ""
    listed = ", ".join(f"{column!r:.60}" for column in columns[:_COLUMNS_LISTED])
    return f"{subject} has no column {name!r}.{guess} Its columns are {listed}."
