"""A table's way through the SDK. A fresh process runs it, so that nothing pads its memory."""

import json
import os
import tempfile
import time
from pathlib import Path

import click

from bench.throughput.usage import peak_megabytes
from slackwater import submit_table
from slackwater._shared.extras import require
from slackwater._shared.requests.inputs import Template, write_requests
from slackwater._shared.tables.fingerprint import METADATA_KEY, Fingerprint
from slackwater._shared.tables.opening import open_table
from slackwater._shared.tables.saving import save_table

_PROMPT = "Classify: {text}"
_FILES = 100
_PARTITIONS = 10


def tickets(rows: int, folder: Path) -> Path:
    """A folder of Parquet files in Hive partitions."""
    root = folder / f"tickets-{rows}"
    for part in range(_FILES):
        ids = range(rows * part // _FILES, rows * (part + 1) // _FILES)
        texts = [
            f"Ticket {n} says that the tide table for port {n * 7919} is wrong. " * 3 for n in ids
        ]
        path = root / f"day={part * _PARTITIONS // _FILES}" / f"part-{part}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        table = require("pyarrow").table({"id": ids, "text": texts})
        require("pyarrow.parquet").write_table(table, path)
    return root


def label(url: str, path: Path, rows: int, max_tokens: int) -> tuple[float, float]:
    """The seconds that it took, and the peak of this process's memory."""
    started = time.monotonic()
    job = submit_table(path, _PROMPT, max_tokens=max_tokens, base_url=url)
    job.wait(progress=False)
    job.save(out := f"{path}-labelled/")
    return _measured(started, out, rows)


def label_alone(path: Path, rows: int) -> tuple[float, float]:
    """The same for the client's own work on the table. The answers are made up, with no service."""
    started, table = time.monotonic(), open_table(path)
    with tempfile.TemporaryFile() as requests:
        metadata = write_requests(table, Template({}, prompt=_PROMPT), None, requests.write)
    if cause := Fingerprint(**json.loads(metadata[METADATA_KEY])).mismatch(table):
        raise click.ClickException(cause)
    answers = ({"answer": f"Answer {n}", "error": None} for n in range(rows))
    save_table(table, {"answer": "string", "error": "string"}, answers, out := f"{path}-labelled/")
    return _measured(started, out, rows)


def _measured(started: float, out: str, rows: int) -> tuple[float, float]:
    measured = time.monotonic() - started, peak_megabytes(os.getpid())
    answers = require("pyarrow.parquet").read_table(out, columns=["answer"])["answer"]
    if (answered := len(answers) - answers.null_count) != rows:
        raise click.ClickException(f"{rows:,} rows went in, and {answered:,} have an answer.")
    return measured
