"""From whatever was passed as a table to a `Table`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from slackwater._extras import require
from slackwater._tables.csv_files import CsvTable
from slackwater._tables.frames import ArrowTable, ListTable, PandasTable, PolarsTable
from slackwater._tables.parquet import ParquetTable
from slackwater._tables.table import Table

CSV_SUFFIXES = (".csv", ".tsv")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (*CSV_SUFFIXES, *PARQUET_SUFFIXES)
_KINDS = "a pandas, Polars or Arrow table, a list of dicts, or the path of a CSV or Parquet file"


def open_table(source: Any) -> Table:
    if isinstance(source, str | os.PathLike):
        return _open_file(Path(source).expanduser().absolute())
    # Going by names spares importing each library only to find that the table is not its own.
    classes = {f"{one.__module__.partition('.')[0]}.{one.__name__}" for one in type(source).__mro__}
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


def _open_file(path: Path) -> Table:
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        return ParquetTable(path)
    # Excel's "Unicode Text" is a TSV file that ends in .txt.
    if suffix in (*CSV_SUFFIXES, ".txt"):
        return CsvTable(lambda: path.open("rb"), path.name)
    raise ValueError(f"{path.name} is not named as a table. Save it as .csv, .tsv or .parquet.")
