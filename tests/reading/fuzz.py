"""Fuzzes the reader. It needs `pip install atheris`, and is not part of the test run:

python -m tests.reading.fuzz -max_total_time=300
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["app", "slackwater._shared.reading", "zipfile", "tarfile"]
):
    from app.inputs.reading import repeats
    from slackwater._shared.reading import ReadLimits
    from tests.reading.test_forms import ENCODINGS, LAYOUTS, PACKINGS
    from tests.support.batch_files import jsonl, read, row, tarred

LIMITS = ReadLimits(max_file_bytes=100_000, max_line_bytes=50_000, max_depth=12)
repeats._BUCKETS = 2  # or walking empty buckets takes most of each run


def plain_lines(content):
    """By the standard library alone: the number of lines if each is a JSON object, else 0."""
    try:
        values = [json.loads(line.decode()) for line in content.splitlines() if line.strip()]
    except (ValueError, RecursionError):
        return 0
    return len(values) if all(isinstance(value, dict) for value in values) else 0


def check(content):
    requests, problems = read(content, endpoint=None, limits=LIMITS)
    assert requests or problems
    assert all(problem.message.isprintable() for problem in problems)
    assert all(json.loads(request.body_json) == request.body for request in requests)
    if lines := plain_lines(content):
        faults = [problem for problem in problems if problem.code != "duplicate_custom_id"]
        assert len(requests) + len(faults) == lines

    again, problems_again = read(content, step=7, endpoint=None, limits=LIMITS)
    assert bool(problems) == bool(problems_again)
    if not problems:
        assert again == requests
        assert len({request.custom_id for request in requests}) == len(requests)


def seeds():
    rows = [row(1, 'é"\\', stream=True, extra_body={"n": 1}, stop=None), row("b", [{"text": None}])]
    yield from (layout(rows).encode() for layout in LAYOUTS.values())
    yield from (encode(jsonl(*rows).decode()) for encode in ENCODINGS.values())
    yield from (pack(jsonl(*rows)) for pack in PACKINGS.values())
    yield tarred({"é" * 80: jsonl(*rows)})[:3072]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-max_len=4096", "-timeout=20", corpus], check)
        atheris.Fuzz()
