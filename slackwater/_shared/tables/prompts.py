"""From a table's rows to requests."""

import difflib
import re
from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

from slackwater._shared.requests.rows import Row, Skipped
from slackwater._shared.tables.cells import cell_text, plain
from slackwater._shared.tables.images import image_urls
from slackwater._shared.tables.stages import EarlierErrors, WatchedRow
from slackwater._shared.tables.table import Record, Table

Prompt: TypeAlias = str | Callable[[Record], Row]

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*?)(\|image)?\}")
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
    used = _columns_named(table, prompt) if isinstance(prompt, str) else table.columns
    if next(table.rows(used), None) is None:
        raise ValueError("The table has no rows, only the names of its columns.")
    return used


def _columns_named(table: Table, prompt: str) -> list[str]:
    if not (used := [_spelling(name, table.columns) for name in placeholders(prompt)]):
        raise ValueError(
            f"The prompt names no column, so all rows would get the same answer. Name one in "
            f"braces, as in {{{table.columns[-1]}}}."
        )
    for name in used:
        if name not in table.columns:
            hint = " For a brace itself, write {{ or }}." if re.search(r'[":]|^$', name) else ""
            raise ValueError(_lacks(table.label, name, table.columns) + hint)
    # Its cells would name files of the server's.
    if table.is_upload and any(match[2] for match in _PLACEHOLDER.finditer(prompt)):
        raise ValueError("An uploaded table cannot have images. Use `slackwater submit` for it.")
    return list(dict.fromkeys(used))


def _spelling(name: str, columns: Collection[str]) -> str:
    """The column that is meant, which may differ in case if no other one does."""
    if name in columns:
        return name
    alike = [column for column in columns if str(column).casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else name


def request_of(
    row: Record, index: int, prompt: Prompt, errors: EarlierErrors, endpoint: str | None = None
) -> Row | Skipped:
    # A function may change what it is given, so it gets a copy.
    cells = row if isinstance(prompt, str) else plain(row)
    if (error := errors.of(row)) is None:
        return _request(cells, index, prompt, endpoint)
    watched, request = WatchedRow(cells), None
    try:
        request = _request(watched, index, prompt, endpoint)
    except Exception:
        # A function need not expect the blanks of a row that failed.
        if not errors.spoil(watched, error):
            raise
    if request is None or errors.spoil(watched, error):
        return Skipped(request.row if isinstance(request, Skipped) else request, error)
    return request


def _request(row: Record, index: int, prompt: Prompt, endpoint: str | None) -> Row | Skipped:
    place = f"Row {index} (counting from 0)"
    try:
        return _filled(prompt, row, place, endpoint) if isinstance(prompt, str) else prompt(row)
    except KeyError as error:
        raise ValueError(_lacks(place, str(*error.args[:1]), list(row))) from error
    except Exception as error:
        error.add_note(f"The prompt was being made for row {index}, counting from 0.")
        raise


def _filled(template: str, row: Record, place: str, endpoint: str | None) -> Row | Skipped:
    texts, images, end = [""], list[str](), 0
    # One pass over the template, so that braces in a cell stay text.
    for match in _PLACEHOLDER.finditer(template):
        texts[-1] += template[end : match.start()]
        name, end = match[1] and _spelling(match[1], row), match.end()
        try:
            if not match[2]:
                texts[-1] += match[0][0] if name is None else cell_text(row[name])
            elif urls := image_urls(row[name]):
                images += urls
                texts += [""] * len(urls)
            else:
                # The model would describe an image that it was never shown.
                return Skipped(None, f"The column {name!r} has no image in this row.")
        except (TypeError, ValueError, OSError) as error:
            hint = "" if match[2] else f" If it is an image, write {{{name}|image}} in the prompt."
            raise ValueError(f"{place}, column {name!r}: {str(error).rstrip('.')}.{hint}") from None
    texts[-1] += template[end:]
    return _with_images(texts, images, endpoint) if images else texts[0]


def _with_images(texts: list[str], images: list[str], endpoint: str | None) -> Row:
    """Each image stands between two of the texts."""
    is_responses = (endpoint or "").endswith("/responses")
    content: list[dict[str, Any]] = []
    for text, url in zip_longest(texts, images):
        if text:
            content.append({"type": "input_text" if is_responses else "text", "text": text})
        if url and is_responses:
            content.append({"type": "input_image", "image_url": url, "detail": "auto"})
        elif url:
            content.append({"type": "image_url", "image_url": {"url": url}})
    return [{"role": "user", "content": content}]


def placeholders(template: str) -> list[str]:
    return list(dict.fromkeys(m[1] for m in _PLACEHOLDER.finditer(template) if m[1] is not None))


def _lacks(subject: str, name: str, columns: Sequence[str]) -> str:
    by_lowercase = {str(column).lower(): column for column in columns}
    close = difflib.get_close_matches(name.lower(), by_lowercase, 1)
    guess = f" Did you mean {by_lowercase[close[0]]!r}?" if close else ""
    listed = ", ".join(f"{column!r:.60}" for column in columns[:_COLUMNS_LISTED])
    return f"{subject} has no column {name!r}.{guess} Its columns are {listed}."
