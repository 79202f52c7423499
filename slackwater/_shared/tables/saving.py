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
from slackwater._shared.tables.answers import AnswerColumns, unused_name
from slackwater._shared.tables.cells import as_json, not_text, plain
from slackwater._shared.tables.csv_files import write_csv
from slackwater._shared.tables.files import (
    COMPRESSORS,
    CSV_SUFFIXES,
    PARQUET_SUFFIXES,
    XLSX_SUFFIX,
    format_of,
)
from slackwater._shared.tables.kinds import arrow_type
from slackwater._shared.tables.opening import TABLE_SUFFIXES
from slackwater._shared.tables.parquet import write_parquet
from slackwater._shared.tables.parts import data_files
from slackwater._shared.tables.places import Local, place_of, split_glob
from slackwater._shared.tables.table import Record, Table, by_column, chunks
from slackwater._shared.tables.workbooks import write_workbook

Location: TypeAlias = str | os.PathLike[str]
_Write: TypeAlias = Callable[[IO[bytes], str], None]
"""Fills a file, in the format of an extension."""

_MARKER = "_SUCCESS"
_OTHER_FORMATS = frozenset(
    """
    .7z .arrow .avro .br .db .docx .dta .duckdb .feather .h5 .hdf5 .htm .html .ipc .lz4 .lzma .md
    .npy .npz .ods .orc .pdf .pickle .pkl .psv .pt .rar .rds .sav .snappy .sql .sqlite .sqlite3 .tab
    .tar .tgz .toml .xls .xlsb .xlsm .xml .yaml .yml .zip
    """.split()  # noqa: SIM905
)


class _Target:
    """One file, or a folder of parts. In the pattern of their names, `*` stands for the number."""

    def __init__(self, location: Location) -> None:
        self.place = place = place_of(location)
        self.folder, _, self.pattern = place.path.rpartition("/")
        self.has_parts = True
        if "*" in place.name and place.is_glob():
            if split_glob(place)[1] != self.pattern or self.pattern.count("*") > 1:
                raise ValueError(f"Write to a folder, or put one * in a file's name: {place.name}")
        elif place.is_folder():
            self.folder, self.pattern = place.path.rstrip("/"), "*.parquet"
        else:
            self.has_parts = False
        self.format = format_of(self.pattern)

    def check_format(self) -> None:
        if self.format in _OTHER_FORMATS or self.format in COMPRESSORS:
            raise ValueError(
                f"Results cannot go to {self.format}. Use .jsonl, .json, .csv, .tsv, .parquet or "
                ".xlsx, and add .gz, .bz2, .xz or .zst to compress it."
            )
        if self.format in (*PARQUET_SUFFIXES, XLSX_SUFFIX):
            require("openpyxl" if self.format == XLSX_SUFFIX else "pyarrow")

    def names(self, folders: Iterable[str]) -> list[str]:
        number = "part-{:05}" if self.pattern.startswith("*") else "{:05}"
        return [f + self.pattern.replace("*", number.format(n)) for n, f in enumerate(folders)]

    def check_sources(self, names: Iterable[str], sources: Iterable[str]) -> None:
        real = os.path.realpath if isinstance(self.place, Local) else str
        if not set(map(real, sources)).isdisjoint(real(f"{self.folder}/{name}") for name in names):
            raise ValueError(f"The results would overwrite their own input in {self.place.name}.")

    def check_others(self, names: Iterable[str]) -> bool:
        """Returns whether an earlier writing has marked the folder as complete."""
        present = self.place.files(self.folder, "*")
        if others := sorted(set(data_files(present)).difference(names)):
            raise ValueError(
                f"{self.place.name} holds {others[0]}, which would be read as a part of the "
                "results. Give a new or empty folder."
            )
        return _MARKER in present

    def write(self, parts: Iterable[tuple[str, _Write]], sources: Iterable[str] = ()) -> None:
        folders, writes = zip(*parts, strict=True)
        if not self.has_parts:
            with self._writing(self.place.path) as out:
                writes[0](out, self.format)
            return
        self.check_sources(names := self.names(folders), sources)
        if self.check_others(names):
            self.place.remove(f"{self.folder}/{_MARKER}")
        for name, write in zip(names, writes, strict=True):
            with self._writing(f"{self.folder}/{name}") as out:
                write(out, self.format)
        with self.place.writing(f"{self.folder}/{_MARKER}"):
            pass

    @contextmanager
    def _writing(self, path: str) -> Iterator[IO[bytes]]:
        with self.place.writing(path) as file:
            if module := COMPRESSORS.get(PurePosixPath(path.lower()).suffix):
                with importlib.import_module(module).open(file, "wb") as compressed:
                    yield compressed
            else:
                yield file


def is_table_file(location: Location) -> bool:
    return _Target(location).format in TABLE_SUFFIXES


def check_format(location: Location) -> None:
    _Target(location).check_format()


def check_target(location: Location, source: Table | Location | None = None) -> None:
    """Raises now what saving would raise when the batch has run for hours."""
    target = _Target(location)
    target.check_format()
    names = [target.pattern]
    if target.has_parts:
        pieces = source.pieces(typed=False) if isinstance(source, Table) else [("", None)]
        names = target.names(folder for folder, _ in pieces)
    if source is not None:
        paths = source.paths() if isinstance(source, Table) else [str(Path(source).expanduser())]
        target.check_sources(names, paths)
    if target.has_parts:
        target.check_others(names)
    target.place.check_writable(target.folder or "/", create=target.has_parts)


def format_line(line: Mapping[str, Any]) -> str:
    # ASCII, so that no reader takes a U+2028 for the end of a line.
    try:
        return json.dumps(line, separators=(",", ":"), allow_nan=False) + "\n"
    except ValueError:
        return format_line(as_json(line))


def save_lines(lines: Iterable[Mapping[str, Any]], location: Location) -> None:
    _Target(location).write([("", partial(_write_json, lines))])


def save_table(
    table: Table, new: AnswerColumns, answers: Iterator[Record], location: Location
) -> None:
    target = _Target(location)
    pieces = table.pieces(target.format in PARQUET_SUFFIXES) if target.has_parts else [("", table)]
    parts = ((folder, partial(write_table, piece, new, answers)) for folder, piece in pieces)
    target.write(parts, table.paths())


def save_answers(new: AnswerColumns, answers: Iterator[Record], location: Location) -> None:
    """Without a table, each answer has its `custom_id` beside it."""
    kinds = {"custom_id": "string", **new.kinds}

    def write(out: IO[bytes], suffix: str) -> None:
        if suffix not in PARQUET_SUFFIXES:
            return _write_rows(list(kinds), answers, out, suffix)
        pyarrow = require("pyarrow")
        schema = pyarrow.schema({name: arrow_type(kind) for name, kind in kinds.items()})
        batches = (pyarrow.record_batch(by_column(kinds, rows), schema) for rows in chunks(answers))
        return write_parquet(batches, out)

    _Target(location).write([("", write)])


def write_table(
    table: Table, new: AnswerColumns, answers: Iterator[Record], out: IO[bytes], suffix: str
) -> None:
    """It takes as many of `answers` as the table has rows."""
    if suffix in PARQUET_SUFFIXES:
        write_parquet(table.joined_batches(new.kinds, answers), out)
        return
    own = [name for name in table.columns if name not in new.kinds]
    index: dict[str, Iterator[Any]] = {}
    for name, labels in table.index():
        index[unused_name(name, [*own, *new.kinds, *index])] = iter(labels)
    keeps_times = suffix == XLSX_SUFFIX

    def rows() -> Iterator[Record]:
        for number, row in enumerate(table.rows(own)):
            cells = {name: next(labels) for name, labels in index.items()}
            cells |= {name: row[name] for name in own if name in row} | _next_answer(answers)
            yield {name: _saved(cell, name, number, keeps_times) for name, cell in cells.items()}

    _write_rows([*index, *own, *new.kinds], rows(), out, suffix)


def _next_answer(answers: Iterator[Record]) -> Record:
    if (answer := next(answers, None)) is None:
        raise ValueError("The table has gained rows while its answers were being written.")
    return answer


def _write_rows(columns: list[str], rows: Iterable[Record], out: IO[bytes], suffix: str) -> None:
    if suffix in CSV_SUFFIXES:
        write_csv(columns, rows, out, tabs=suffix == ".tsv")
    elif suffix == XLSX_SUFFIX:
        write_workbook(columns, rows, out)
    else:
        _write_json(rows, out, suffix)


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
