"""Tables in memory. Each keeps a copy, so that later edits cannot move rows under their answers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from slackwater._shared.extras import require
from slackwater._shared.tables.arrow import (
    CHUNK_ROWS,
    arrow_rows,
    arrow_values,
    by_column,
    by_row,
    has_float32,
)
from slackwater._shared.tables.kinds import Kind, pandas_type, polars_type
from slackwater._shared.tables.table import Record, Table


class ArrowTable(Table):
    def __init__(self, table: Any) -> None:
        self.columns, self.own_schema, self._table = table.column_names, table.schema, table

    def _read(self, columns: Sequence[str]) -> Iterator[Record]:
        return arrow_rows(self.arrow_batches(), columns)

    def arrow_batches(self) -> Iterator[Any]:
        yield from self._table[: self.first].to_batches(CHUNK_ROWS)


class PandasTable(Table):
    def __init__(self, frame: Any) -> None:
        self.columns, self._frame = list(map(str, frame.columns)), frame.copy()

    def _read(self, columns: Sequence[str]) -> Iterator[Record]:
        frame = self._frame.set_axis(self.columns, axis="columns")
        for start in range(0, len(frame), CHUNK_ROWS):
            chunk = frame.iloc[start : start + CHUNK_ROWS]
            yield from by_row(columns, [_pandas_values(chunk[name]) for name in columns])

    def arrow_batches(self) -> Iterator[Any]:
        frame, has_index = self._frame.iloc[: self.first], bool(self.index())
        table = require("pyarrow").Table.from_pandas(frame, preserve_index=has_index)
        yield from table.to_batches(CHUNK_ROWS)

    def index(self) -> list[tuple[str, Iterable[Any]]]:
        index = self._frame.index[: self.first]
        if index.names == [None] and index.equals(require("pandas").RangeIndex(len(index))):
            return []
        return [
            ("index" if name is None else str(name), index.get_level_values(level))
            for level, name in enumerate(index.names)
        ]

    def joined(self, kinds: Mapping[str, Kind], answers: Iterator[Record]) -> Any:
        pandas = require("pandas")
        frame = self._frame.iloc[: self.first].drop(columns=list(kinds.keys() & self.columns))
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
        self.columns, self._frame = frame.columns, frame.clone()

    def _read(self, columns: Sequence[str]) -> Iterator[Record]:
        for chunk in self._frame.iter_slices(CHUNK_ROWS):
            yield from by_row(columns, [_polars_values(chunk[name]) for name in columns])

    def arrow_batches(self) -> Iterator[Any]:
        require("pyarrow")
        yield from self._frame[: self.first].to_arrow().to_batches(CHUNK_ROWS)

    def joined(self, kinds: Mapping[str, Kind], answers: Iterator[Record]) -> Any:
        polars = require("polars")
        frame = self._frame[: self.first, [name for name in self.columns if name not in kinds]]
        return frame.with_columns(
            polars.Series(name, values, polars_type(kinds[name]))
            for name, values in by_column(kinds, answers).items()
        )


def _polars_values(series: Any) -> list[Any]:
    """As `arrow_values`, since Polars may be installed without pyarrow."""
    polars = require("polars")

    def float32_as(other: Any, kind: Any) -> Any:
        if isinstance(kind, polars.Struct):
            return polars.Struct({f.name: float32_as(other, f.dtype) for f in kind.fields})
        if isinstance(kind, polars.List | polars.Array):
            return polars.List(float32_as(other, kind.inner))
        return other if kind == polars.Float32 else kind

    text, wide = (float32_as(other, series.dtype) for other in (polars.String, polars.Float64))
    return list((series if text == wide else series.cast(text).cast(wide)).to_list())


class ListTable(Table):
    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows: list[Record] = []
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise TypeError(f"Row {index} (counting from 0) is not a dict: {row!r:.80}")
            self._rows.append(dict(row))
        self.columns = list(dict.fromkeys(name for row in self._rows for name in row))
        # A `datasets.Dataset` has widened its numbers, and only its schema says from what.
        for field in getattr(getattr(rows, "features", None), "arrow_schema", ()):
            if field.name in self.columns and has_float32(field.type):
                self._narrow(field)

    def _narrow(self, field: Any) -> None:
        cells = require("pyarrow").array([row[field.name] for row in self._rows], field.type)
        for row, value in zip(self._rows, arrow_values(cells), strict=True):
            row[field.name] = value

    def _read(self, columns: Sequence[str]) -> Iterator[Record]:
        return map(dict, self._rows)

    def arrow_batches(self) -> Iterator[Any]:
        table = require("pyarrow").table(by_column(self.columns, self._rows[: self.first]))
        yield from table.to_batches(CHUNK_ROWS)

    def joined(self, kinds: Mapping[str, Kind], answers: Iterator[Record]) -> Any:
        return [
            {name: cell for name, cell in row.items() if name not in kinds} | answer
            for row, answer in zip(self._rows[: self.first], answers, strict=True)
        ]
