"""Writing results to a file, in the format that its name says."""

import base64
import importlib
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from slackwater._extras import require
from slackwater._tables.answers import AnswerColumns, unused_name
from slackwater._tables.cells import as_json, not_text
from slackwater._tables.csv_files import write_csv
from slackwater._tables.kinds import arrow_type
from slackwater._tables.opening import CSV_SUFFIXES, PARQUET_SUFFIXES, TABLE_SUFFIXES
from slackwater._tables.parquet import write_parquet
from slackwater._tables.table import Record, Table, by_column, chunks

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_COMPRESSORS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": _ZSTD}
_COMPRESSORS[".zstd"] = _ZSTD
_OTHER_FORMATS = frozenset(
    """
    .7z .arrow .avro .br .db .docx .dta .duckdb .feather .h5 .hdf5 .htm .html .ipc .lz4 .lzma .md
    .npy .npz .ods .orc .pdf .pickle .pkl .psv .pt .rar .rds .sav .snappy .sql .sqlite .sqlite3 .tab
    .tar .tgz .toml .xls .xlsb .xlsm .xlsx .xml .yaml .yml .zip
    """.split()  # noqa: SIM905
)


def _format_of(path: Path) -> str:
    """The extension inside any compression."""
    inner = path.with_suffix("") if path.suffix.lower() in _COMPRESSORS else path
    return inner.suffix.lower()


def is_table_file(path: Path) -> bool:
    return _format_of(path) in TABLE_SUFFIXES


def check_format(path: Path) -> None:
    if (suffix := _format_of(path)) in _OTHER_FORMATS or suffix in _COMPRESSORS:
        raise ValueError(
            f"Results cannot go to {suffix}. Use .jsonl, .json, .csv, .tsv or .parquet, and add "
            ".gz, .bz2, .xz or .zst to compress it."
        )
    if suffix in PARQUET_SUFFIXES:
        require("pyarrow")


def format_line(line: Mapping[str, Any]) -> str:
    # ASCII, so that no reader takes a U+2028 for the end of a line.
    try:
        return json.dumps(line, separators=(",", ":"), allow_nan=False) + "\n"
    except ValueError:
        return format_line(as_json(line))


def save_lines(lines: Iterable[Mapping[str, Any]], path: Path) -> None:
    with _writing(path) as out:
        if _format_of(path) != ".json":
            out.writelines(format_line(line).encode() for line in lines)
            return
        out.write(b"[")
        out.writelines(b"," * (n > 0) + format_line(row).encode() for n, row in enumerate(lines))
        out.write(b"]\n")


def save_table(table: Table, new: AnswerColumns, answers: Iterator[Record], path: Path) -> None:
    if _format_of(path) in PARQUET_SUFFIXES:
        with _writing(path) as out:
            write_parquet(table.joined_batches(new.kinds, answers), out)
        return
    own = [name for name in table.columns if name not in new.kinds]
    index: dict[str, Iterator[Any]] = {}
    for name, labels in table.index():
        index[unused_name(name, [*own, *new.kinds, *index])] = iter(labels)

    def rows() -> Iterator[Record]:
        for number, (row, answer) in enumerate(zip(table.rows(own), answers, strict=True)):
            cells = {name: next(labels) for name, labels in index.items()}
            cells |= {name: row[name] for name in own if name in row} | answer
            yield {name: _saved(cell, name, number) for name, cell in cells.items()}

    _save_rows([*index, *own, *new.kinds], rows(), path)


def save_answers(new: AnswerColumns, answers: Iterator[Record], path: Path) -> None:
    """Without a table, each answer has its `custom_id` beside it."""
    kinds = {"custom_id": "string", **new.kinds}
    if _format_of(path) not in PARQUET_SUFFIXES:
        return _save_rows(list(kinds), answers, path)
    pyarrow = require("pyarrow")
    schema = pyarrow.schema({name: arrow_type(kind) for name, kind in kinds.items()})
    batches = (pyarrow.record_batch(by_column(kinds, rows), schema) for rows in chunks(answers))
    with _writing(path) as out:
        return write_parquet(batches, out)


def _save_rows(columns: list[str], rows: Iterable[Record], path: Path) -> None:
    if (suffix := _format_of(path)) in CSV_SUFFIXES:
        with _writing(path) as out:
            write_csv(columns, rows, out, tabs=suffix == ".tsv")
    else:
        save_lines(rows, path)


def _saved(cell: Any, column: str, row: int) -> Any:
    def as_text(value: object) -> str:
        if isinstance(value, bytes | bytearray):
            return base64.b64encode(value).decode()
        return not_text(value)

    try:
        return as_json(cell, as_text)
    except TypeError as error:
        raise ValueError(
            f"Row {row} (counting from 0), column {column!r} cannot be saved: {error}. "
            "Use to_table(), and save what you need of that."
        ) from error


@contextmanager
def _writing(path: Path) -> Iterator[IO[bytes]]:
    with _whole_or_not_at_all(path) as file:
        if module := _COMPRESSORS.get(path.suffix.lower()):
            with importlib.import_module(module).open(file, "wb") as compressed:
                yield compressed
        else:
            yield file


@contextmanager
def _whole_or_not_at_all(path: Path) -> Iterator[IO[bytes]]:
    """A new file is for its owner alone, and one that is replaced keeps its permissions."""
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    descriptor, name = tempfile.mkstemp(".partial", f".{path.name[:100]}.", path.parent)
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
