"""Tables in memory. Each keeps a copy, so that later edits cannot move rows under their answers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from slackwater._extras import require
from slackwater._tables.kinds import Kind, pandas_type, polars_type
from slackwater._tables.table import CHUNK_ROWS, Record, Table, by_column


class ArrowTable(Table):
    def __init__(self, table: Any) -> None:
        super().__init__(table.column_names)
        self._table = table

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        for batch in self.arrow_batches():
            yield from batch.select(columns).to_pylist()

    def head(self, count: int) -> Table:
        return ArrowTable(self._table.slice(0, count))

    def arrow_batches(self) -> Iterator[Any]:
        yield from self._table.to_batches(CHUNK_ROWS)


class PandasTable(Table):
    def __init__(self, frame: Any) -> None:
        super().__init__(map(str, frame.columns))
        self._frame = frame.copy()

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        places = [self.columns.index(name) for name in columns]
        for start in range(0, len(self._frame), CHUNK_ROWS):
            part = self._frame.iloc[start : start + CHUNK_ROWS, places].astype(object)
            for cells in part.where(part.notna(), None).to_numpy().tolist():
                yield dict(zip(columns, cells, strict=True))

    def head(self, count: int) -> Table:
        return PandasTable(self._frame.head(count))

    def arrow_batches(self) -> Iterator[Any]:
        return ArrowTable(require("pyarrow").Table.from_pandas(self._frame)).arrow_batches()

    def joined(self, kinds: Mapping[str, Kind], answers: Iterator[Record]) -> Any:
        pandas, frame = require("pandas"), self._frame.copy()
        for name, values in by_column(kinds, answers).items():
            # An array goes in by position, which holds also where the index repeats.
            frame[name] = pandas.Series(values, dtype=pandas_type(kinds[name])).array
        return frame


class PolarsTable(Table):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame.columns)
        self._frame = frame.clone()

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        yield from self._frame[list(columns)].iter_rows(named=True)

    def head(self, count: int) -> Table:
        return PolarsTable(self._frame.head(count))

    def arrow_batches(self) -> Iterator[Any]:
        require("pyarrow")
        return ArrowTable(self._frame.to_arrow()).arrow_batches()

    def joined(self, kinds: Mapping[str, Kind], answers: Iterator[Record]) -> Any:
        polars = require("polars")
        return self._frame.with_columns(
            polars.Series(name, values, polars_type(kinds[name]))
            for name, values in by_column(kinds, answers).items()
        )


class ListTable(Table):
    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows: list[Record] = []
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise TypeError(f"Row {index} (counting from 0) is not a dict: {row!r:.80}")
            self._rows.append(dict(row))
        super().__init__(dict.fromkeys(name for row in self._rows for name in row))

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        return map(dict, self._rows)

    def head(self, count: int) -> Table:
        return ListTable(self._rows[:count])

    def arrow_batches(self) -> Iterator[Any]:
        return ArrowTable(
            require("pyarrow").table(by_column(self.columns, self._rows))
        ).arrow_batches()

    def joined(self, kinds: Mapping[str, Kind], answers: Iterator[Record]) -> Any:
        return [row | answer for row, answer in zip(self._rows, answers, strict=True)]
