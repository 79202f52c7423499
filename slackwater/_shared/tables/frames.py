"""Tables in memory. Each keeps a copy, so that later edits cannot move rows under their answers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from slackwater._shared.extras import require
from slackwater._shared.tables.floats import arrow_values, has_float32, polars_widened
from slackwater._shared.tables.kinds import Kind, pandas_type, polars_type
from slackwater._shared.tables.table import CHUNK_ROWS, Record, Table, by_column


def arrow_rows(batches: Iterable[Any], columns: Sequence[str]) -> Iterator[Record]:
    for batch in batches:
        yield from _records(columns, [arrow_values(batch.column(name)) for name in columns])


def _records(columns: Sequence[str], values: Sequence[Sequence[Any]]) -> Iterator[Record]:
    return (dict(zip(columns, cells, strict=True)) for cells in zip(*values, strict=True))


class ArrowTable(Table):
    def __init__(self, table: Any) -> None:
        super().__init__(table.column_names)
        self._table = table

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        return arrow_rows(self.arrow_batches(), columns)

    def head(self, count: int) -> Table:
        return ArrowTable(self._table.slice(0, count))

    def arrow_batches(self) -> Iterator[Any]:
        yield from self._table.to_batches(CHUNK_ROWS)

    def index(self) -> list[tuple[str, Iterable[Any]]]:
        return pandas_range(self._table.schema)


def pandas_range(schema: Any) -> list[tuple[str, Iterable[Any]]]:
    """pandas keeps an index of evenly spaced numbers in the metadata, and not in a column."""
    return [
        (str(index["name"]), range(index["start"], index["stop"], index["step"]))
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] is not None
    ]


class PandasTable(Table):
    def __init__(self, frame: Any) -> None:
        super().__init__(map(str, frame.columns))
        self._frame = frame.copy()

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        places = dict(zip(self.columns, range(len(self.columns)), strict=True))
        for start in range(0, len(self._frame), CHUNK_ROWS):
            part = self._frame.iloc[start : start + CHUNK_ROWS, [places[name] for name in columns]]
            yield from _records(columns, [_pandas_values(series) for _, series in part.items()])

    def head(self, count: int) -> Table:
        return PandasTable(self._frame.head(count))

    def arrow_batches(self) -> Iterator[Any]:
        frame, index = self._frame, bool(self.index())
        return ArrowTable(require("pyarrow").Table.from_pandas(frame, None, index)).arrow_batches()

    def index(self) -> list[tuple[str, Iterable[Any]]]:
        index = self._frame.index
        if index.names == [None] and index.equals(require("pandas").RangeIndex(len(index))):
            return []
        return [
            ("index" if name is None else str(name), index.get_level_values(level))
            for level, name in enumerate(index.names)
        ]

    def joined(self, kinds: Mapping[str, Kind], answers: Iterator[Record]) -> Any:
        pandas = require("pandas")
        frame = self._frame.drop(columns=[name for name in kinds if name in self.columns])
        for name, values in by_column(kinds, answers).items():
            # An array goes in by position, which holds also where the index repeats.
            frame[name] = pandas.Series(values, dtype=pandas_type(kinds[name])).array
        return frame


def _pandas_values(series: Any) -> list[Any]:
    if hasattr(series.dtype, "pyarrow_dtype"):
        return arrow_values(require("pyarrow").array(series))
    values = series.to_numpy()
    is_narrow = values.dtype.kind == "f" and values.dtype.itemsize < 8
    return list(values if is_narrow else series.astype(object))


class PolarsTable(Table):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame.columns)
        self._frame = frame.clone()

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        for part in self._frame[list(columns)].iter_slices(CHUNK_ROWS):
            yield from polars_widened(part).iter_rows(named=True)

    def head(self, count: int) -> Table:
        return PolarsTable(self._frame.head(count))

    def arrow_batches(self) -> Iterator[Any]:
        require("pyarrow")
        return ArrowTable(self._frame.to_arrow()).arrow_batches()

    def joined(self, kinds: Mapping[str, Kind], answers: Iterator[Record]) -> Any:
        polars = require("polars")
        return self._frame[[name for name in self.columns if name not in kinds]].with_columns(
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
        # A `datasets.Dataset` has widened its numbers, and only its schema says from what.
        for field in getattr(getattr(rows, "features", None), "arrow_schema", ()):
            if field.name in self.columns and has_float32(field.type):
                self._narrow(field)

    def _narrow(self, field: Any) -> None:
        cells = require("pyarrow").array([row[field.name] for row in self._rows], field.type)
        for row, value in zip(self._rows, arrow_values(cells), strict=True):
            row[field.name] = value

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        return map(dict, self._rows)

    def head(self, count: int) -> Table:
        return ListTable(self._rows[:count])

    def arrow_batches(self) -> Iterator[Any]:
        return ArrowTable(
            require("pyarrow").table(by_column(self.columns, self._rows))
        ).arrow_batches()

    def joined(self, kinds: Mapping[str, Kind], answers: Iterator[Record]) -> Any:
        return [
            {name: cell for name, cell in row.items() if name not in kinds} | answer
            for row, answer in zip(self._rows, answers, strict=True)
        ]
