"""The reader by itself. A fresh process imports only this, so that nothing pads its memory."""

import os
import time
from pathlib import Path

import click

from app.inputs.reading import read_requests
from bench.throughput.usage import peak_megabytes
from slackwater._shared.reading import InputProblem


def time_and_memory(path: Path, lines: int) -> tuple[float, float]:
    started, requests = time.monotonic(), 0
    with path.open("rb") as file:
        for item in read_requests(file, scratch=path.parent):
            if isinstance(item, InputProblem):
                raise click.ClickException(item.message)
            requests += 1
    if requests != lines:
        raise click.ClickException(f"{lines:,} lines went in, and {requests:,} came out.")
    return time.monotonic() - started, peak_megabytes(os.getpid())
