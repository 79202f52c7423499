"""A table in several files, as Spark, DuckDB and pyarrow write one."""

import re
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from slackwater._shared.extras import require
from slackwater._shared.tables.inference import inferred_schema, typed_batches
from slackwater._shared.tables.parquet import ParquetTable
from slackwater._shared.tables.table import Record, Table

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# Markers, checksums, a writer's unfinished work, Excel's lock files and a desktop's litter.
_NOT_DATA = re.compile(
    r"(^|/)(\.|~\$|_[^/=]*(/|$)|_[^/]*$)|(\$folder\$|(^|/)(Thumbs\.db|desktop\.ini))$"
)
_COLUMNS_LISTED = 5


def data_files(paths: Iterable[str]) -> list[str]:
    """In the order of their rows: a folder's own files first, and part-2 before part-10."""

    def order(path: str) -> tuple[list[list[str]], list[str], str]:
        *folders, name = (
            [run.zfill(30) if run.isdigit() else run for run in re.split(r"([0-9]+)", step)]
            for step in path.split("/")
        )
        return folders, name, path

    return sorted((path for path in paths if not _NOT_DATA.search(path)), key=order)


@dataclass(frozen=True)
class Part:
    path: str
    """From the table's folder."""
    table: Table

    @cached_property
    def partition(self) -> dict[str, str | None]:
        """What its `key=value` folders say, and its own columns do not."""
        pairs = (folder.split("=", 1) for folder in self.path.split("/")[:-1] if "=" in folder)
        cells = {unquote(key): None if text == _HIVE_NULL else unquote(text) for key, text in pairs}
        return {name: cell for name, cell in cells.items() if name not in self.table.columns}

    @property
    def columns(self) -> list[str]:
        return [*self.table.columns, *self.partition]


class PartsTable(Table):
    def __init__(self, parts: Sequence[Part], name: str) -> None:
        super().__init__(parts[0].columns)
        self.label, self.parts = name, list(parts)

    def paths(self) -> list[str]:
        return [path for part in self.parts for path in part.table.paths()]

    def having(self, columns: Sequence[str]) -> Table:
        parts = [
            replace(part, table=part.table.having([c for c in columns if c not in part.partition]))
            for part in self.parts
        ]
        table = PartsTable(parts, self.label)
        table._require_agreement()
        return table

    def rows(self, columns: Sequence[str]) -> Iterator[Record]:
        self._require_agreement()
        for part in self.parts:
            own = [name for name in columns if name not in part.partition]
            for row in part.table.rows(own or part.table.columns[:1]):
                row |= part.partition
                yield {name: row[name] for name in columns}

    def head(self, count: int) -> Table:
        self._require_agreement()
        parts: list[Part] = []
        for part in self.parts:
            if count > 0:
                parts.append(replace(part, table=(head := part.table.head(count))))
                count -= sum(1 for _ in head.rows(head.columns[:1]))
        return PartsTable(parts, self.label)

    def arrow_batches(self) -> Iterator[Any]:
        pyarrow, schema = require("pyarrow"), self._schema
        if not self._is_typed:
            yield from typed_batches(self.rows(self.columns), schema)
            return
        yield pyarrow.RecordBatch.from_pylist([], schema)
        for part in self.parts:
            for batch in part.table.arrow_batches():
                for name, cell in part.partition.items():
                    value = pyarrow.scalar(cell, pyarrow.string())
                    batch = batch.append_column(name, pyarrow.repeat(value, len(batch)))
                yield batch.select(schema.names).cast(schema)

    def pieces(self, typed: bool) -> Iterator[tuple[str, Table]]:
        schema = self._schema if typed else None
        for part in self.parts:
            piece = copy(self)
            piece.parts = [part]
            piece.columns = [name for name in self.columns if name not in part.partition]
            if schema:
                piece._schema = require("pyarrow").schema(map(schema.field, piece.columns))
            yield part.path[: part.path.rfind("/") + 1], piece

    @property
    def _is_typed(self) -> bool:
        return isinstance(self.parts[0].table, ParquetTable)

    @cached_property
    def _schema(self) -> Any:
        if not self._is_typed:
            return inferred_schema(self.columns, self.rows(self.columns))
        pyarrow, types = require("pyarrow"), dict[str, tuple[str, Any]]()
        for part in self.parts:
            assert isinstance(part.table, ParquetTable)
            for field in [
                *part.table.schema,
                *pyarrow.schema(dict.fromkeys(part.partition, "str")),
            ]:
                # One writer keeps as a dictionary the text that another keeps plain.
                kind = (
                    field.type.value_type if pyarrow.types.is_dictionary(field.type) else field.type
                )
                path, known = types.setdefault(field.name, (part.path, kind))
                if kind == known:
                    continue
                both = [pyarrow.schema({field.name: each}) for each in (known, kind)]
                try:
                    wider = pyarrow.unify_schemas(both, promote_options="permissive").types[0]
                except pyarrow.ArrowException:
                    raise self._disagreement(
                        f"{field.name!r} is {known} in {path}, and {kind} in {part.path}"
                    ) from None
                types[field.name] = (path if wider == known else part.path, wider)
        return pyarrow.schema({name: types[name][1] for name in self.columns})

    def _require_agreement(self) -> None:
        first = self.parts[0]
        for part in self.parts[1:]:
            if set(part.columns) != set(first.columns):
                lacks = [_lacks(*pair) for pair in ((part, first), (first, part))]
                raise self._disagreement(", and ".join(filter(None, lacks)))
        if self._is_typed:
            # Types that cannot be joined are found now, and not when the batch has run.
            _ = self._schema

    def _disagreement(self, cause: str) -> ValueError:
        return ValueError(
            f"The files of {self.label} disagree about their columns: {cause}. Mend them, or pick "
            "those that agree with a glob."
        )


def _lacks(part: Part, other: Part) -> str | None:
    present = set(part.columns)
    missing = [f"{name!r:.60}" for name in other.columns if name not in present]
    listed = ", ".join(missing[:_COLUMNS_LISTED]) + ", ..." * (len(missing) > _COLUMNS_LISTED)
    return f"{part.path} lacks {listed} of {other.path}" if missing else None
