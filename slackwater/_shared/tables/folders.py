"""A table in several files, as Spark, DuckDB and pyarrow write one."""

import re
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self
from urllib.parse import unquote

from slackwater._shared.extras import require
from slackwater._shared.tables.arrow import common_type, inferred_schema, typed_batches
from slackwater._shared.tables.files import FileTable
from slackwater._shared.tables.table import Record, Table

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# Markers, checksums, a writer's unfinished work, Excel's lock files and a desktop's own files.
_NOT_DATA = re.compile(
    r"(^|/)(\.|~\$|_[^/=]*(/|$)|_[^/]*$)|(\$folder\$|(^|/)(Thumbs\.db|desktop\.ini))$"
)
_COLUMNS_LISTED = 5


def data_files(paths: Iterable[str]) -> list[str]:
    """In the order of their rows: a folder's own files first, and part-2 before part-10."""

    def order(path: str) -> tuple[list[list[str]], list[str], str]:
        *folders, name = (
            [run.zfill(30) if run.isdigit() else run for run in re.split(r"([0-9]+)", segment)]
            for segment in path.split("/")
        )
        return folders, name, path

    return sorted((path for path in paths if not _NOT_DATA.search(path)), key=order)


class FolderTable(Table):
    """The name of each of its files is the path from the folder."""

    def __init__(self, tables: list[FileTable], label: str) -> None:
        self.columns, self.label, self._tables = _columns(tables[0]), label, tables
        self.paths = [path for table in tables for path in table.paths]
        self._is_typed = tables[0].own_schema is not None
        # A copy from `by_file` takes its types from here, so that all files get the same.
        self._whole = self

    def having(self, columns: Sequence[str]) -> Self:
        tables = [table.having(_unpartitioned(columns, table)) for table in self._tables]
        folder = type(self)(tables, self.label)
        folder._require_agreement()
        return folder

    def _read(self, columns: Sequence[str]) -> Iterator[Record]:
        self._require_agreement()
        for table in self._tables:
            partition = _partition(table)
            for row in table.rows(_unpartitioned(columns, table) or table.columns[:1]):
                row |= partition
                yield {name: row[name] for name in columns}

    def head(self, count: int) -> Self:
        self._require_agreement()
        tables = []
        for table in self._tables:
            if count > 0:
                tables.append(head := table.head(count))
                count -= sum(1 for _ in head.rows(head.columns[:1]))
        return type(self)(tables, self.label)

    def by_file(self) -> Iterator[tuple[str, Table]]:
        for table in self._tables:
            single = copy(self)
            single._tables, single.columns = [table], _unpartitioned(self.columns, table)
            yield table.file.name[: table.file.name.rfind("/") + 1], single

    def arrow_batches(self) -> Iterator[Any]:
        pyarrow = require("pyarrow")
        schema = pyarrow.schema(map(self._whole.arrow_schema.field, self.columns))
        if not self._is_typed:
            yield from typed_batches(self.rows(self.columns), schema)
            return
        yield pyarrow.RecordBatch.from_pylist([], schema)
        for table in self._tables:
            for batch in table.arrow_batches():
                for name, cell in _partition(table).items():
                    value = pyarrow.scalar(cell, pyarrow.string())
                    batch = batch.append_column(name, pyarrow.repeat(value, len(batch)))
                yield batch.select(schema.names).cast(schema)

    @cached_property
    def arrow_schema(self) -> Any:
        if not self._is_typed:
            return inferred_schema(self.columns, self.rows(self.columns))
        pyarrow, widest = require("pyarrow"), dict[str, tuple[Any, str]]()
        for table in self._tables:
            partition = pyarrow.schema(dict.fromkeys(_partition(table), "str"))
            for field in [*table.own_schema, *partition]:
                # One writer keeps as a dictionary the text that another keeps plain.
                is_encoded = pyarrow.types.is_dictionary(field.type)
                kind = field.type.value_type if is_encoded else field.type
                known, path = widest.setdefault(field.name, (kind, table.file.name))
                try:
                    if kind != known and (wider := common_type(known, kind)) != known:
                        widest[field.name] = wider, table.file.name
                except pyarrow.ArrowException:
                    cause = f"{field.name!r} is {known} in {path}, and {kind} in {table.file.name}"
                    raise self._disagreement(cause) from None
        return pyarrow.schema({name: widest[name][0] for name in self.columns})

    def _require_agreement(self) -> None:
        first, *others = self._tables
        for table in others:
            if causes := [*_lacks(table, first), *_lacks(first, table)]:
                raise self._disagreement(", and ".join(causes))
        if self._is_typed:
            # Types that cannot be joined are found now, and not when the batch has run.
            _ = self._whole.arrow_schema

    def _disagreement(self, cause: str) -> ValueError:
        return ValueError(
            f"The files of {self.label} disagree about their columns: {cause}. Mend them, or pick "
            "those that agree with a glob."
        )


def _partition(table: FileTable) -> dict[str, str | None]:
    """What its `key=value` folders say, and its own columns do not."""
    pairs = (folder.split("=", 1) for folder in table.file.name.split("/")[:-1] if "=" in folder)
    cells = {unquote(key): None if text == _HIVE_NULL else unquote(text) for key, text in pairs}
    return {name: cell for name, cell in cells.items() if name not in table.columns}


def _columns(table: FileTable) -> list[str]:
    return [*table.columns, *_partition(table)]


def _unpartitioned(columns: Sequence[str], table: FileTable) -> list[str]:
    partition = _partition(table)
    return [name for name in columns if name not in partition]


def _lacks(table: FileTable, other: FileTable) -> Iterator[str]:
    present = set(_columns(table))
    if missing := [f"{name!r:.60}" for name in _columns(other) if name not in present]:
        listed = ", ".join(missing[:_COLUMNS_LISTED]) + ", ..." * (len(missing) > _COLUMNS_LISTED)
        yield f"{table.file.name} lacks {listed} of {other.file.name}"
