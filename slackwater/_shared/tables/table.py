"""What every kind of table can do."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

from slackwater._shared.extras import require
from slackwater._shared.tables.kinds import Kind, arrow_type

Record: TypeAlias = dict[str, Any]

# Few enough that so many embeddings fit in memory as Python's floats.
CHUNK_ROWS = 512
CHUNK_BYTES = 8 << 20
# As many as a spreadsheet has.
MOST_COLUMNS = 16_384


class Table(ABC):
    label = "The table"
    """What a message calls it when a column is missing."""
    sheets: Sequence[str] = ()
    """All those of its workbook, if it is in one."""
    sheet: str | None = None

    def __init__(self, columns: Iterable[str]) -> None:
        self.columns = list(columns)
        require_unique(self.columns)

    @abstractmethod
    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        """Each row, with at least these columns. `cells` says what their values mean."""

    @abstractmethod
    def head(self, count: int) -> "Table": ...

    @abstractmethod
    def arrow_batches(self) -> Iterator[Any]:
        """All of its rows and columns."""

    def paths(self) -> list[str]:
        """Of the files that it is read from."""
        return []

    def having(self, columns: Sequence[str]) -> "Table":
        """Of a file that can be read in several ways, the reading that has these columns."""
        return self

    def pieces(self, typed: bool) -> Iterator[tuple[str, "Table"]]:
        """Its rows in order, as the files of a folder. Each comes with the path of its subfolder.

        If `typed`, they all have the same Arrow types.
        """
        yield "", self

    def index(self) -> list[tuple[str, Iterable[Any]]]:
        """The name and the values of each label that its rows have beside their cells."""
        return []

    def joined(self, kinds: Mapping[str, Kind], answers: Iterator[Record]) -> Any:
        """A new table with a column for each of `kinds`, at its end. By default an Arrow table."""
        return require("pyarrow").Table.from_batches(self.joined_batches(kinds, answers))

    def joined_batches(self, kinds: Mapping[str, Kind], answers: Iterator[Record]) -> Iterator[Any]:
        pyarrow = require("pyarrow")
        types = {name: arrow_type(kind) for name, kind in kinds.items()}
        for batch in self.arrow_batches():
            batch = batch.select([name for name in batch.schema.names if name not in kinds])
            for name, values in by_column(kinds, islice(answers, len(batch))).items():
                batch = batch.append_column(name, pyarrow.array(values, types[name]))
            yield batch


def require_unique(columns: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise ValueError(f"The table has more than one column named {repeated[0]!r:.80}.")


def by_column(names: Iterable[str], rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    listed = list(rows)
    return {name: [row.get(name) for row in listed] for name in names}


def chunks(rows: Iterable[Record]) -> Iterator[list[Record]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += sum(len(cell) if isinstance(cell, str) else 8 for cell in row.values())
        if len(chunk) == CHUNK_ROWS or size >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
