"""Proof that a table is the one that was submitted, since answers are joined to it by position."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

from slackwater._tables.table import Record, Table, cell_text

METADATA_KEY = "slackwater_table"
# A metadata value holds 512 characters.
_ROOM_FOR_NAMES = 400


class Fingerprint:
    """Of the cells that went into the prompts, so other columns may come and go."""

    def __init__(self, columns: Sequence[str], is_head: bool) -> None:
        self._columns: list[str] = []
        for name in columns:
            if len(json.dumps([*self._columns, name])) <= _ROOM_FOR_NAMES:
                self._columns.append(name)
        self._is_head = is_head
        self._hash = hashlib.sha256()
        self.rows = 0

    def taken_from(self, rows: Iterable[Record]) -> Iterator[Record]:
        for row in rows:
            # The text of any other object may hold its address, which differs between processes.
            cells = (row.get(name) for name in self._columns)
            plain = [cell_text(one) if isinstance(one, str | int | float) else "" for one in cells]
            self._hash.update(json.dumps(plain).encode())
            self.rows += 1
            yield row

    def __str__(self) -> str:
        digest = self._hash.hexdigest()[:32]
        return json.dumps(
            {"rows": self.rows, "head": self._is_head, "sha256": digest, "columns": self._columns}
        )


def submitted_rows(table: Table, metadata: Mapping[str, str], total: int) -> Table:
    """The rows of `table` that a batch answers. Raises `ValueError` if it is another table.

    Of a batch that was not made from a table, only the number of requests is known.
    """
    saved = json.loads(metadata.get(METADATA_KEY, "null"))
    columns, total = (saved["columns"], saved["rows"]) if saved else (table.columns[:1], total)
    if missing := [name for name in columns if name not in table.columns]:
        raise ValueError(
            f"This table lacks {missing[0]!r}, a column of the one that was submitted."
        )
    if is_head := bool(saved and saved["head"]):
        table = table.head(total)
    found = Fingerprint(columns, is_head)
    for _ in found.taken_from(table.rows(columns or table.columns)):
        pass
    if found.rows != total:
        raise ValueError(f"This table has {found.rows:,} rows, and the batch has {total:,}.")
    if saved and json.loads(str(found)) != saved:
        raise ValueError(
            f"The cells in {', '.join(map(repr, columns))} are not those that were submitted, or "
            "not in the same order. Pass the table as it was, or give this one to rerun()."
        )
    return table
