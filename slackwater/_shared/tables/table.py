"""What every kind of table can do. A kind has to give only its columns and its rows."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import islice
from typing import Any, Self, TypeAlias

from slackwater._shared.extras import require
from slackwater._shared.tables.arrow import by_column, inferred_schema, pandas_range, typed_batches
from slackwater._shared.tables.kinds import Kind, arrow_type

Record: TypeAlias = dict[str, Any]

# As many as a spreadsheet has.
MOST_COLUMNS = 16_384


class Table(ABC):
    columns: list[str]
    label = "The table"
    """What a message calls it when a column is missing."""
    first: int | None = None
    """How many of its source's rows it has, if not all."""
    paths: Sequence[str] = ()
    """Of the files that it is read from."""
    sheets: Sequence[str] = ()
    """All those of its workbook, if it is in one."""
    sheet: str | None = None
    is_upload = False
    """Whether someone else has sent it to this machine."""
    is_all_text = False
    own_schema: Any = None
    """The Arrow types that its source states, if it does."""

    @abstractmethod
    def _read(self, columns: Sequence[str]) -> Iterator[Record]: ...

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        """Each row, with at least these columns. `cells` says what their values mean."""
        # Only now, since `having` may find another reading of a file, in which no name repeats.
        if repeated := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise ValueError(f"The table has more than one column named {repeated[0]!r:.80}.")
        return islice(self._read(columns), self.first)

    def head(self, count: int) -> Self:
        table = copy(self)
        table.first = count
        return table

    def having(self, columns: Sequence[str]) -> Self:
        """Of a file that can be read in several ways, the reading that has these columns."""
        return self

    def by_file(self) -> Iterator[tuple[str, "Table"]]:
        """Its rows in order, as the files of a folder. Each comes with its subfolder's path."""
        yield "", self

    def index(self) -> list[tuple[str, Iterable[Any]]]:
        """The name and the values of each label that its rows have beside their cells."""
        return pandas_range(self.own_schema) if self.own_schema else []

    @cached_property
    def arrow_schema(self) -> Any:
        if self.is_all_text:
            return require("pyarrow").schema(dict.fromkeys(self.columns, "str"))
        return self.own_schema or inferred_schema(self.columns, self.rows(self.columns))

    def arrow_batches(self) -> Iterator[Any]:
        """All of its rows and columns."""
        return typed_batches(self.rows(self.columns), self.arrow_schema)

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
