"""From whatever was passed as a table to a `Table`."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from slackwater._shared.extras import require
from slackwater._shared.tables.csv_files import CsvTable
from slackwater._shared.tables.files import COMPRESSORS, FileTable, TableFile, format_of
from slackwater._shared.tables.folders import FolderTable, data_files
from slackwater._shared.tables.frames import ArrowTable, ListTable, PandasTable, PolarsTable
from slackwater._shared.tables.json_files import JsonTable
from slackwater._shared.tables.parquet import ParquetTable
from slackwater._shared.tables.places import Place, place_of, split_glob
from slackwater._shared.tables.table import Table
from slackwater._shared.tables.workbooks import WorkbookTable

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq", ".xlsx")
"""Those that a file of requests never has."""

_READERS: dict[str, Callable[[TableFile], FileTable]] = {
    # Excel's "Unicode Text" is a TSV file that ends in .txt.
    **dict.fromkeys([".csv", ".tsv", ".txt"], CsvTable),
    **dict.fromkeys([".jsonl", ".json"], JsonTable),
    **dict.fromkeys([".xlsx", ".xlsm"], WorkbookTable),
    ".parquet": ParquetTable,
}
_FORMATS = ".parquet, .csv, .tsv, .jsonl or .xlsx"
_KINDS = "a pandas, Polars or Arrow table, a list of dicts, or a path, a glob or a URL"


def open_table(source: Any, *, encoding: str | None = None, sheet: str | None = None) -> Table:
    if isinstance(source, str | os.PathLike):
        return _open_place(place_of(source), encoding or "utf-8", sheet)
    if isinstance(source, Table):
        return source
    # Going by names spares importing each library only to find that the table is not its own.
    classes = {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(source).__mro__}
    if "pandas.DataFrame" in classes:
        return PandasTable(source)
    if "polars.DataFrame" in classes:
        return PolarsTable(source)
    if "polars.LazyFrame" in classes:
        return PolarsTable(source.collect())
    if hasattr(source, "__arrow_c_stream__") and not any(".Series" in name for name in classes):
        return ArrowTable(require("pyarrow").table(source))
    if isinstance(source, Iterable) and not (
        isinstance(source, Mapping) or hasattr(source, "read")
    ):
        return ListTable(source)
    raise TypeError(f"A table is {_KINDS}, and not a {type(source).__name__}.")


def read_upload(file: TableFile, sheet: str | None = None) -> Table:
    """A table that someone sent to this machine."""
    if format_of(file.name) == ".parquet":  # Nothing bounds what one of its pages unpacks to.
        raise ValueError(f"{file.name}: Parquet cannot be uploaded. Use `slackwater submit`.")
    return _read(file, sheet) if format_of(file.name) in _READERS else CsvTable(file)


def _read(file: TableFile, sheet: str | None) -> FileTable:
    reader = _READERS.get(format_of(file.name))
    if reader is None:
        raise ValueError(f"{file.name} is not named as a table. Save it as {_FORMATS}.")
    if sheet is not None and reader is not WorkbookTable:
        raise ValueError(f"{file.name} is not a workbook, so it has no sheet {sheet!r}.")
    return reader(file) if sheet is None else WorkbookTable(file, sheet)


def _open_place(place: Place, encoding: str, sheet: str | None) -> Table:
    def read(path: str, name: str) -> FileTable:
        return _read(TableFile(partial(place.open, path), name, encoding, path=path), sheet)

    if not (place.is_glob() or place.is_folder()):
        with place.open(place.path) as content:
            if not content.read(1):
                raise ValueError(f"{place.name} is empty.")
        return read(place.path, place.name.rpartition("/")[2])
    root, pattern = split_glob(place)
    sizes = place.files(root, pattern)
    if any(path.startswith("_delta_log/") for path in sizes):
        raise ValueError(
            f"{place.name} is a Delta table, whose files may hold deleted rows. Read it with a "
            "library for Delta, and pass the rows."
        )
    # Spark writes an empty text file for a part that has no rows. In other formats that is damage.
    binary = (".parquet", ".xlsx")
    paths = data_files(path for path, size in sizes.items() if size or format_of(path) in binary)
    _require_one_format(place.name, paths)
    if not (tables := [table for path in paths if (table := read(f"{root}/{path}", path)).columns]):
        raise FileNotFoundError(f"{place.name} has no {_FORMATS} file with anything in it.")
    return FolderTable(tables, place.name)


def _require_one_format(name: str, paths: list[str]) -> None:
    """To skip a file might lose rows, and one in another format may be a copy of the others."""
    by_reader = {_READERS.get(format_of(path)): path for path in reversed(paths)}
    if len(by_reader) > 1:
        *inner, last = PurePosixPath(next(p for p in paths if format_of(p) in _READERS)).suffixes
        ending = inner[-1] + last if last.lower() in COMPRESSORS else last
        raise ValueError(
            f"{name} has files of several kinds: {', '.join(sorted(by_reader.values()))}. Pick one "
            f"kind with a glob, such as '**/*{ending}' in that folder."
        )
