"""A table of answers can be the input of another batch. A row that failed there stays failed."""

import re
from collections.abc import Sequence
from typing import Any

from slackwater._shared.tables.cells import plain
from slackwater._shared.tables.table import Record

INCOMPLETE = "Incomplete answer: "
"""Starts the error of a row that holds an answer all the same."""


class WatchedRow(dict[str, Any]):
    """Notes which cells a prompt asks for by name."""

    def __init__(self, row: Record) -> None:
        super().__init__(row)
        self.asked: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.asked.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return super().get(name, default)


class EarlierErrors:
    """A table's `error` column. No mark survives a CSV file, so its rows show whose it is."""

    def __init__(self, columns: Sequence[str]) -> None:
        names = [name for name in columns if re.fullmatch(r"error(_\d+)?", str(name))]
        self.column = names[-1] if names else None
        self.is_ours = bool(names)
        """Whether all its rows so far are as Slackwater writes them, so new errors may join it."""

    def of(self, row: Record) -> str | None:
        """Why the row failed, if it did."""
        error = plain(row.get(self.column)) if self.column else None
        if _is_blank(error):
            return None
        failed = isinstance(error, str) and (
            error.startswith(INCOMPLETE) or any(map(_is_blank, row.values()))
        )
        self.is_ours &= failed
        return error if failed else None

    def spoil(self, row: WatchedRow, error: str) -> bool:
        """Whether the prompt has used what the failure left out, without looking at the error."""
        if self.column in row.asked:
            self.is_ours = False
            return False
        cells = [dict.get(row, name) for name in row.asked or row]
        return error.startswith(INCOMPLETE) or any(map(_is_blank, cells))


def _is_blank(cell: Any) -> bool:
    return cell == "" if isinstance(cell, str) else plain(cell) is None
