"""What every kind of table can do."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from slackwater._extras import require
from slackwater._tables.kinds import Kind, arrow_type

T = TypeVar("T")
Record: TypeAlias = dict[str, Any]

# Few enough that so many embeddings fit in memory as Python's floats.
CHUNK_ROWS = 512


class Table(ABC):
    label = "The table"
    """What a message calls it when a column is missing."""

    def __init__(self, columns: Iterable[str]) -> None:
        self.columns = list(columns)
        if repeated := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise ValueError(f"The table has more than one column named {repeated[0]!r}.")

    @abstractmethod
    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        """Each row, with at least these columns. A missing value is None."""

    @abstractmethod
    def head(self, count: int) -> "Table": ...

    @abstractmethod
    def arrow_batches(self) -> Iterator[Any]:
        """All of its rows and columns."""

    def joined(self, kinds: Mapping[str, Kind], answers: Iterator[Record]) -> Any:
        """A new table with a column more for each of `kinds`. By default an Arrow table."""
        return require("pyarrow").Table.from_batches(self.joined_batches(kinds, answers))

    def joined_batches(self, kinds: Mapping[str, Kind], answers: Iterator[Record]) -> Iterator[Any]:
        pyarrow = require("pyarrow")
        types = {name: arrow_type(kind) for name, kind in kinds.items()}
        for batch in self.arrow_batches():
            for name, values in by_column(kinds, islice(answers, len(batch))).items():
                batch = batch.append_column(name, pyarrow.array(values, types[name]))
            yield batch


def by_column(names: Iterable[str], rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    listed = list(rows)
    return {name: [row.get(name) for row in listed] for name in names}


def chunks(items: Iterator[T]) -> Iterator[list[T]]:
    return iter(lambda: list(islice(items, CHUNK_ROWS)), [])


def cell_text(value: object) -> str:
    """A cell as it goes into a prompt or a CSV file."""
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=cell_text)
    # NaN is the only value that differs from itself.
    return "" if value is None or value != value else str(value)
