"""Writing results to a file, in the format that its extension names."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from slackwater._extras import require
from slackwater._tables.answers import AnswerColumns
from slackwater._tables.csv_files import write_csv
from slackwater._tables.kinds import arrow_type
from slackwater._tables.opening import CSV_SUFFIXES, PARQUET_SUFFIXES
from slackwater._tables.parquet import write_parquet
from slackwater._tables.table import Record, Table, by_column, cell_text, chunks

_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".feather", ".arrow", ".npy")


def check_format(path: Path) -> None:
    if (suffix := path.suffix.lower()) in _OTHER_FORMATS:
        raise ValueError(f"Results cannot go to {suffix}. Use .jsonl, .csv, .tsv or .parquet.")
    if suffix in PARQUET_SUFFIXES:
        require("pyarrow")


def format_line(line: Mapping[str, Any]) -> str:
    # ASCII, so that no reader takes a U+2028 for the end of a line.
    return json.dumps(line, separators=(",", ":"), default=_plain) + "\n"


def save_lines(lines: Iterable[Mapping[str, Any]], path: Path) -> None:
    with _whole_or_not_at_all(path) as out:
        out.writelines(format_line(line).encode() for line in lines)


def save_table(table: Table, new: AnswerColumns, answers: Iterator[Record], path: Path) -> None:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        with _whole_or_not_at_all(path) as out:
            write_parquet(table.joined_batches(new.kinds, answers), out)
    else:
        pairs = zip(table.rows(table.columns), answers, strict=True)
        _save_rows([*table.columns, *new.kinds], (row | answer for row, answer in pairs), path)


def save_answers(new: AnswerColumns, answers: Iterator[Record], path: Path) -> None:
    """Without a table, each answer has its `custom_id` beside it."""
    kinds = {"custom_id": "string", **new.kinds}
    if path.suffix.lower() not in PARQUET_SUFFIXES:
        return _save_rows(list(kinds), answers, path)
    pyarrow = require("pyarrow")
    schema = pyarrow.schema({name: arrow_type(kind) for name, kind in kinds.items()})
    batches = (pyarrow.record_batch(by_column(kinds, rows), schema) for rows in chunks(answers))
    with _whole_or_not_at_all(path) as out:
        return write_parquet(batches, out)


def _save_rows(columns: list[str], rows: Iterable[Record], path: Path) -> None:
    if (suffix := path.suffix.lower()) in CSV_SUFFIXES:
        with _whole_or_not_at_all(path) as out:
            write_csv(columns, rows, out, tabs=suffix == ".tsv")
    else:
        save_lines(rows, path)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else cell_text(value)


@contextmanager
def _whole_or_not_at_all(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
