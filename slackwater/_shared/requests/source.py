"""Tells a file from rows, and opens it so that it can be read again."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, TypeAlias, TypeGuard

from slackwater._shared.requests.rows import Row

File: TypeAlias = str | os.PathLike[str] | IO[bytes] | IO[str]
Source: TypeAlias = File | Iterable[Row]

COPY_SIZE = 1 << 20


def is_file(source: object) -> TypeGuard[File]:
    """Whether `source` is a file rather than rows. Refuses what would be misread as rows."""
    if isinstance(source, str | os.PathLike) or hasattr(source, "read"):
        return True
    # Iterating over these gives keys or column names, which would pass for prompts.
    if isinstance(source, Mapping):
        raise TypeError("Expected many requests, not one dict. Put it in a list.")
    if hasattr(source, "iterrows") or hasattr(type(source), "schema"):
        raise TypeError(
            "This is a table. Use submit_table(), or pass one column of the data frame."
        )
    return False


def filename(source: Source) -> str:
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    if is_file(source) and isinstance(name, str | os.PathLike):
        return Path(name).name.encode(errors="replace").decode()
    return "requests.jsonl"


@contextlib.contextmanager
def open_file(source: File) -> Iterator[IO[bytes]]:
    with contextlib.ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            path = Path(source).expanduser()
            source = stack.enter_context(path.open("rb"))
            if path.is_file():  # and not a pipe, which can be read only once
                yield source
                return
        copy = stack.enter_context(tempfile.TemporaryFile())
        while piece := source.read(COPY_SIZE):
            copy.write(piece.encode() if isinstance(piece, str) else piece)
        copy.seek(0)
        yield copy
