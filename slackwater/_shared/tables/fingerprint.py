"""Proof that each row of a table is the one that was sent, since answers are joined by position."""

import base64
import hashlib
import io
import json
import pickle
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import date, time, timedelta
from typing import Any, Literal

from slackwater._shared.requests.identity import Digest
from slackwater._shared.tables.cells import cell_text, plain
from slackwater._shared.tables.table import Record, Table

METADATA_KEY = "slackwater_table"
# A metadata value holds 512 characters.
_ROOM_FOR_NAMES = 340
_ROOM_IN_FIRST_FORMAT = 400
_THIS_PROCESS = uuid.uuid4().hex


@dataclass(slots=True)
class Fingerprint:
    """Of all that went into the prompts, so other columns may come and go."""

    columns: list[str] | int
    """Their names or, where those do not fit, how many from the left."""
    head: bool
    cells: Literal["text", "values"] | None = None
    """A template sends the text of cells, and a function sees their values.

    The first format has None. It took text, but only from strings and numbers, and only from the
    columns whose names fitted.
    """
    rows: int = 0
    sha256: str = ""
    shares_errors: bool = False
    """Whether new errors go into the table's own `error` column: see `stages`."""

    @classmethod
    def start(cls, table: Table, used: list[str], *, by_text: bool, head: bool) -> "Fingerprint":
        if len(json.dumps(used)) > _ROOM_FOR_NAMES:
            return cls(len(table.columns), head, "values")
        return cls(used, head, "text" if by_text else "values")

    def names(self, table: Table) -> list[str]:
        return table.columns[: self.columns] if isinstance(self.columns, int) else self.columns

    def rows_sent(self, table: Table) -> Table:
        """Those that stand where the submitted rows stood. `mismatch` compares them."""
        table = table.having(self.names(table))
        return table.head(self.rows) if self.head else table

    def identity(self, row: Record, names: Sequence[str]) -> list[Any]:
        if self.cells == "values":
            return [[name, _typed(plain(row[name]))] for name in names if name in row]
        return [cell_text(row.get(name), opaque) for name in names]

    def mismatch(self, table: Table) -> str | None:
        """Why these are not the rows that were sent, if they are not."""
        names = self.names(table)
        if missing := [name for name in names if name not in table.columns]:
            return f"This table lacks {missing[0]!r}, a column of the one that was submitted."
        digest, rows = Digest(), 0
        for row in table.rows(names):
            digest.add(self.identity(row, names))
            rows += 1
        if rows != self.rows:
            return f"This table has {rows:,} rows, and the batch has {self.rows:,}."
        if not str(digest).startswith(self.sha256):
            which = f"the first {self.columns} columns" if names != self.columns else names
            return (
                f"The cells in {str(which).strip('[]')} are not those that were submitted, or not "
                "in the same order. Pass the table as it was, or give this one to rerun()."
            )
        return None

    def covers(self, table: Table) -> bool:
        """False if a column that went into the prompts may have been left out."""
        names = self.names(table)
        longest = (json.dumps([*names, name]) for name in table.columns if name not in names)
        return bool(self.cells) or max(map(len, longest), default=0) <= _ROOM_IN_FIRST_FORMAT

    def __str__(self) -> str:
        return json.dumps(asdict(self))


def _typed(value: Any) -> Any:
    """Two values that a function could tell apart differ in this."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if type(value) in (list, tuple):
        return [type(value).__name__, *map(_typed, value)]
    if isinstance(value, dict):
        return ["dict", *([_typed(key), _typed(item)] for key, item in value.items())]
    if isinstance(value, set | frozenset):
        return ["set", *sorted(json.dumps(_typed(item)) for item in value)]
    if isinstance(value, date | time | timedelta):
        # Each library has classes of its own for these.
        return ["time", str(value)]
    return ["object", opaque(value)]


def opaque(value: object) -> str:
    """Stands for a value that has no text, such as an image."""
    pickler = pickle.Pickler(content := io.BytesIO(), protocol=4)
    # Otherwise the bytes would depend on which of its parts happen to be one object.
    pickler.fast = True
    try:
        pickler.dump(value)
    except Exception:
        # Any class can refuse in its own way. It is then equal only to itself.
        return f"{_THIS_PROCESS}:{id(value)}"
    return base64.b64encode(hashlib.sha256(content.getbuffer()).digest()).decode()
