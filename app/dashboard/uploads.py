"""Reads an uploaded table. That happens in the API's own process, so all of it has limits."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from app.files.models import File
from app.http.errors import ApiError, InvalidRequest
from app.infra.storage import Storage
from slackwater._shared.tables.files import TableFile
from slackwater._shared.tables.opening import read_upload
from slackwater._shared.tables.table import Record, Table

MAX_TABLE_BYTES = 32 * 1024**2
MAX_UNPACKED_BYTES = 2 * MAX_TABLE_BYTES
MAX_CELLS = 5_000_000
ELSEWHERE = "Submit it with `slackwater submit FILE --prompt`."
# Python also has codecs, such as punycode, whose time grows faster than the text.
ENCODINGS = {
    "utf-8": "UTF-8",
    "cp1252": "Western European (Windows)",
    "utf-16": "UTF-16",
    "cp1250": "Central European (Windows)",
    "cp1251": "Cyrillic (Windows)",
    "gb18030": "Chinese (GB18030)",
    "cp932": "Japanese (Shift JIS)",
    "cp949": "Korean (Windows)",
}

_turn = threading.Lock()


@contextmanager
def reading_tables() -> Iterator[None]:
    """Take this process's one turn at tables, and answer a fault in one with a 400."""
    if not _turn.acquire(blocking=False):
        raise ApiError(429, "Another table is being read. Try again shortly.", code="busy")
    try:
        yield
    except ValueError as error:
        raise InvalidRequest(str(error)) from error
    except FileNotFoundError as error:
        raise ApiError(404, "A file was deleted while it was being read.") from error
    finally:
        _turn.release()


def open_upload(
    storage: Storage, file: File, *, sheet: str | None, encoding: str | None, repeats: int = 1
) -> Table:
    """`repeats` is how often a prompt may hold one cell."""
    if file.bytes > MAX_TABLE_BYTES:
        raise ValueError(f"The table is larger than {MAX_TABLE_BYTES >> 20} MB. {ELSEWHERE}")
    if encoding and encoding not in ENCODINGS:
        raise ValueError(f"The encoding is {encoding!r}, and not one of {', '.join(ENCODINGS)}.")
    upload = TableFile(
        partial(storage.open, file.key),
        file.filename,
        encoding or "utf-8",
        max_bytes=MAX_UNPACKED_BYTES,
        row_limits=partial(_within_limits, repeats=repeats),
    )
    return read_upload(upload, sheet)


def _within_limits(rows: Iterator[Record], columns: int, repeats: int) -> Iterator[Record]:
    """A workbook's size says little: it stores a repeated text once, and no empty cell."""
    characters = 0
    for number, row in enumerate(rows, 1):
        size = sum(len(cell) for cell in row.values() if isinstance(cell, str))
        if number * columns > MAX_CELLS:
            raise ValueError(f"The table has more than {MAX_CELLS:,} cells. {ELSEWHERE}")
        if (characters := characters + size) > MAX_UNPACKED_BYTES:
            most = MAX_UNPACKED_BYTES >> 20
            raise ValueError(f"The table holds more than {most} MB of text. {ELSEWHERE}")
        if size * repeats > MAX_UNPACKED_BYTES:
            raise ValueError(
                f"The prompt repeats a column too often for so large a cell. {ELSEWHERE}"
            )
        yield row
