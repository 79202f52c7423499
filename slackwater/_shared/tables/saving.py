"""Writing results to a file or a folder, in the format that its name says."""

import base64
import importlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, time, timedelta
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias

from slackwater._shared.extras import require
from slackwater._shared.tables.answers import unused_name
from slackwater._shared.tables.cells import as_json, not_text, plain
from slackwater._shared.tables.csv_files import write_csv
from slackwater._shared.tables.files import COMPRESSORS, format_of
from slackwater._shared.tables.folders import data_files
from slackwater._shared.tables.frames import ListTable
from slackwater._shared.tables.kinds import Kind
from slackwater._shared.tables.opening import TABLE_SUFFIXES
from slackwater._shared.tables.parquet import write_parquet
from slackwater._shared.tables.places import Local, place_of, split_glob
from slackwater._shared.tables.table import Record, Table
from slackwater._shared.tables.workbooks import write_workbook

Location: TypeAlias = str | os.PathLike[str]

_NO_TABLE = ListTable([])
_MARKER = "_SUCCESS"
_OTHER_FORMATS = frozenset(
    """
    .7z .arrow .avro .br .db .docx .dta .duckdb .feather .h5 .hdf5 .htm .html .ipc .lz4 .lzma .md
    .npy .npz .ods .orc .pdf .pickle .pkl .psv .pt .rar .rds .sav .snappy .sql .sqlite .sqlite3 .tab
    .tar .tgz .toml .xls .xlsb .xlsm .xml .yaml .yml .zip
    """.split()  # noqa: SIM905
)


class _Target:
    """One file, or a folder of them. In the pattern of their names, `*` stands for the number."""

    def __init__(self, location: Location) -> None:
        self.place = place = place_of(location)
        self.folder, _, self.pattern = place.path.rpartition("/")
        self.is_folder = "*" in place.name and place.is_glob()
        if self.is_folder:
            if split_glob(place)[1] != self.pattern or self.pattern.count("*") > 1:
                raise ValueError(f"Write to a folder, or put one * in a file's name: {place.name}")
        elif place.is_folder():
            self.folder, self.pattern, self.is_folder = place.path.rstrip("/"), "*.parquet", True
        self.format = format_of(self.pattern)

    def files(self, table: Table) -> dict[str, Table]:
        """The rows of each file that is to be written, by its path from the folder."""
        if not self.is_folder:
            return {self.pattern: table}
        number = "part-{:05}" if self.pattern.startswith("*") else "{:05}"
        return {
            subfolder + self.pattern.replace("*", number.format(n)): rows
            for n, (subfolder, rows) in enumerate(table.by_file())
        }

    def check(self, names: Mapping[str, Table], sources: Iterable[str]) -> None:
        real = os.path.realpath if isinstance(self.place, Local) else str
        if not set(map(real, sources)).isdisjoint(real(f"{self.folder}/{name}") for name in names):
            raise ValueError(f"The results would overwrite their own input in {self.place.name}.")
        present = data_files(self.place.files(self.folder, "*")) if self.is_folder else []
        if others := [name for name in present if name not in names]:
            raise ValueError(
                f"{self.place.name} holds {others[0]}, which would be read as a part of the "
                "results. Give a new or empty folder."
            )

    def save(self, table: Table, write: Callable[[Table, IO[bytes], str], None]) -> None:
        files = self.files(table)
        if self.is_folder:
            self.check(files, table.paths)
            self.place.discard(f"{self.folder}/{_MARKER}")
        for name, rows in files.items():
            with self._writing(name) as out:
                write(rows, out, self.format)
        if self.is_folder:
            with self._writing(_MARKER):
                pass

    @contextmanager
    def _writing(self, name: str) -> Iterator[IO[bytes]]:
        with self.place.writing(f"{self.folder}/{name}") as file:
            if module := COMPRESSORS.get(PurePosixPath(name.lower()).suffix):
                with importlib.import_module(module).open(file, "wb") as compressed:
                    yield compressed
            else:
                yield file


def is_table_file(location: Location) -> bool:
    return _Target(location).format in TABLE_SUFFIXES


def check_format(location: Location) -> None:
    suffix = _Target(location).format
    if suffix in _OTHER_FORMATS or suffix in COMPRESSORS:
        raise ValueError(
            f"Results cannot go to {suffix}. Use .jsonl, .json, .csv, .tsv, .parquet or .xlsx, and "
            "add .gz, .bz2, .xz or .zst to compress it."
        )
    if package := {".parquet": "pyarrow", ".xlsx": "openpyxl"}.get(suffix):
        require(package)


def check_target(location: Location, source: Table | Location | None = None) -> None:
    """Raises now what saving would raise when the batch has run for hours."""
    check_format(location)
    target = _Target(location)
    if isinstance(source, Table):
        target.check(target.files(source), source.paths)
    else:
        target.check(target.files(_NO_TABLE), [str(Path(source).expanduser())] if source else [])
    target.place.check_writable(target.folder or "/", create=target.is_folder)


def format_line(line: Mapping[str, Any]) -> str:
    # ASCII, so that no reader takes a U+2028 for the end of a line.
    try:
        return json.dumps(line, separators=(",", ":"), allow_nan=False) + "\n"
    except ValueError:
        return format_line(as_json(line))


def save_lines(lines: Iterable[Mapping[str, Any]], location: Location) -> None:
    _Target(location).save(_NO_TABLE, lambda _, out, suffix: _write_json(lines, out, suffix))


def save_table(
    table: Table, kinds: Mapping[str, Kind], answers: Iterator[Record], location: Location
) -> None:
    _Target(location).save(table, partial(write_table, kinds, answers))


def write_table(
    kinds: Mapping[str, Kind], answers: Iterator[Record], table: Table, out: IO[bytes], suffix: str
) -> None:
    """It takes as many of `answers` as the table has rows."""
    if suffix == ".parquet":
        write_parquet(table.joined_batches(kinds, answers), out)
        return
    own = [name for name in table.columns if name not in kinds]
    index: dict[str, Iterator[Any]] = {}
    for name, labels in table.index():
        index[unused_name(name, [*own, *kinds, *index])] = iter(labels)
    keeps_times = suffix == ".xlsx"

    def rows() -> Iterator[Record]:
        for number, row in enumerate(table.rows(own)):
            if (answer := next(answers, None)) is None:
                raise ValueError("The table has gained rows while its answers were being written.")
            cells = {name: next(labels) for name, labels in index.items()}
            cells |= {name: row[name] for name in own if name in row} | answer
            yield {name: _saved(cell, name, number, keeps_times) for name, cell in cells.items()}

    if suffix in (".csv", ".tsv"):
        write_csv([*index, *own, *kinds], rows(), out, tabs=suffix == ".tsv")
    elif suffix == ".xlsx":
        write_workbook([*index, *own, *kinds], rows(), out)
    else:
        _write_json(rows(), out, suffix)


def _write_json(lines: Iterable[Mapping[str, Any]], out: IO[bytes], suffix: str) -> None:
    if suffix != ".json":
        out.writelines(format_line(line).encode() for line in lines)
        return
    out.write(b"[")
    out.writelines(b"," * (n > 0) + format_line(row).encode() for n, row in enumerate(lines))
    out.write(b"]\n")


def _saved(cell: Any, column: str, row: int, keeps_times: bool) -> Any:
    def as_text(value: object) -> str:
        if isinstance(value, bytes | bytearray):
            return base64.b64encode(value).decode()
        return not_text(value)

    if keeps_times and isinstance(cell := plain(cell), date | time | timedelta):
        return cell
    try:
        return as_json(cell, as_text)
    except TypeError as error:
        raise ValueError(
            f"Row {row} (counting from 0), column {column!r} cannot be saved: {error}. "
            "Use to_table(), and save what you need of that."
        ) from error
