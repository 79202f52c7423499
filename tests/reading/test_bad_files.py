"""What is ambiguous, damaged or too large is refused with its line and cause."""

import bz2
import gzip
import io
import json
import lzma
import random
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.inputs.reading import read_requests
from slackwater._shared.reading import ReadLimits
from slackwater._shared.reading.problems import InputProblem, ProblemList
from slackwater._shared.reading.unpacking import zstd
from tests.support.batch_files import jsonl, read, row, tarred, zipped

GOOD = jsonl(row("a"), row("b"), row("c"))
COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zstd.compress]
seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def places(problems):
    return [(problem.line, problem.code) for problem in problems]


def with_body(text):
    return b'{"custom_id": "x", "body": ' + text + b"}"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"null", "Found null"),
        (b"[]", "Found an array"),
        (b'"text"', "Found a string"),
        (b"42", "Found a number"),
        (b"{}", 'no "custom_id"'),
        (b"custom_id,prompt", "CSV"),
        (b"# a note", "no comments"),
        (b"```json", "Markdown"),
        (b"}", "Not valid JSON"),
        (b"\0\0\0", "Not valid JSON"),
        (str(row("x")).encode(), "json.dumps()"),
        ("{“custom_id”: 1}".encode(), "straight quotes"),
        (b'{"custom_id": "x", "body": {"messages": [', "ends before"),
        (b'{"custom_id": "x", "body": {"model": "te', "not closed"),
        (with_body(b'{"a": 1,}'), "Not valid JSON"),
        (with_body(b'{"a": "tab\there"}'), "control character"),
        (with_body(b'{"a": "C:\\data"}'), "escape"),
        (with_body(b'{"a": NaN}'), "NaN"),
        (with_body(b'{"a": 1e999}'), "1e999"),
        (with_body(b'{"a": ' + b"9" * 5000 + b"}"), "digits"),
        (with_body(b'{"n": 1, "n": 2}'), '"n" appears twice'),
        (with_body(b'{"a": "caf\xe9"}'), "0xE9 is not UTF-8"),
        (with_body(b'{"messages": [], "a": "\\ud83c"}'), "half of a character"),
        (with_body(b"[" * 101 + b"]" * 101), "100 levels"),
        (with_body(b"[" * 50_000), "100 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_its_neighbours_are_read(line, cause):
    requests, [problem] = read(jsonl(row("a"), line, row("c")))
    assert problem.line == 2
    assert cause in problem.message
    assert [(request.line, request.custom_id) for request in requests] == [(1, "a"), (3, "c")]


@pytest.mark.parametrize("fault", [('"user",', '"user"'), ("tide.", 'tide."'), ("tide", "ti\nde")])
@pytest.mark.parametrize("as_array", [False, True])
def test_a_fault_inside_a_pretty_request_has_its_own_line(fault, as_array):
    rows = [row("a"), row("b"), row("c")]
    text = (
        json.dumps(rows, indent=2) if as_array else "\n".join(json.dumps(r, indent=2) for r in rows)
    )
    at = text.index(fault[0], text.index('"b"'))
    requests, problems = read((text[:at] + text[at:].replace(*fault, 1)).encode())
    after_missing_comma = fault[0].endswith(",")
    assert problems[0].line == text.count("\n", 0, at) + 1 + after_missing_comma
    assert [request.custom_id for request in requests] == ["a", "c"]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("[\nA,\nnull,\nB\n]", 3, "Found null"),
        ("[A, 7, B]", 1, "Found a number"),
        ("[\nA,\n,\nB]", 3, "empty place"),
        ("[\nA,\nB,\n\n", 3, "not closed"),
        ("[]\nB", 1, "More follows this JSON array, on line 2"),
        ("[A, " + "[" * 101 + "]" * 101 + "]", 1, "100 levels"),
    ],
)
def test_faults_of_an_array(text, line, cause):
    text = text.replace("A", json.dumps(row("a"))).replace("B", json.dumps(row("b")))
    _, [problem] = read(text.encode())
    assert problem.line == line
    assert cause in problem.message


@pytest.mark.parametrize("content", [b"", b" \r\n\n", b"\xef\xbb\xbf", b"[ ]", gzip.compress(b"")])
def test_an_empty_file(content):
    assert places(read(content)[1]) == [(None, "empty_file")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PAR1\x15\x04" + bytes(50), "Parquet"),
        (b"\x89PNG\r\n\x1a\n" + bytes(50), "binary data"),
        (b"<!DOCTYPE html>\n<p>Sign in</p>", "HTML"),
        (zipped({"[Content_Types].xml": b""}), "Office"),
        (zipped({"a.jsonl": GOOD, "b.jsonl": GOOD}), '2 files ("a.jsonl", "b.jsonl")'),
        (zipped({}), "0 files"),
        (zipped({"a": GOOD}, zipfile.ZIP_BZIP2), "deflate"),
        (zipped({"a": GOOD})[:-30], "cannot be read"),
        (zipped({f"{n}{'x' * 60_000}": b"" for n in range(20)}), "index is too large"),
        (tarred({"a": GOOD}) + tarred({"b": GOOD}), "2 files"),
        (tarred({"a": GOOD})[:700], "cannot be read"),
        (
            gzip.compress(gzip.compress(gzip.compress(gzip.compress(gzip.compress(GOOD))))),
            "4 times",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_gets_one_answer(content, cause):
    requests, [problem] = read(content)
    assert (requests, problem.code) == ([], "invalid_file")
    assert cause in problem.message


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_rows_lost_in_compression_are_noticed(compress):
    for damaged in (compress(GOOD)[:-3], compress(GOOD) + jsonl(row("d"))):
        assert [problem.code for problem in read(damaged)[1]] == ["invalid_file"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_utf16_is_refused_by_name(encoding):
    [problem] = read('{"custom_id": "a", "body": {}}\n'.encode(encoding))[1]
    assert problem.code == "invalid_encoding" and "UTF-16" in problem.message


def test_a_failing_stream_is_not_blamed_on_the_file():
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise OSError("storage is down")
            return super().read(600)

    for content in (GOOD * 9, zipped({"a": GOOD * 9}, zipfile.ZIP_STORED), bz2.compress(GOOD)):
        with pytest.raises(OSError, match="storage is down"):
            list(read_requests(Failing(content)))


def test_limits_are_inclusive():
    size = len(GOOD.splitlines()[0])
    exact = {"max_file_bytes": len(GOOD), "max_requests": 3, "max_line_bytes": size, "max_depth": 4}
    assert read(GOOD, limits=ReadLimits(**exact))[1] == []
    refusals = [
        places(read(GOOD, limits=ReadLimits(**{name: value - 1}))[1])[0]
        for name, value in exact.items()
    ]
    assert refusals == [
        (1, "file_too_large"),
        (3, "too_many_tasks"),
        (1, "line_too_long"),
        (1, "nesting_too_deep"),
    ]


@pytest.mark.parametrize(
    ("start", "filler", "code"),
    [
        (b"", b"\n", "file_too_large"),
        (b'{"custom_id": "', b"x", "line_too_long"),
        (b'[{"a": [', b"0,\n", "line_too_long"),
        (b"", b"x", "line_too_long"),
    ],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_endless_file_is_refused_at_the_limit(start, filler, code, pack):
    class Endless:
        def __init__(self):
            self.reads = 0

        def read(self, size):
            self.reads += 1
            assert self.reads < 100
            return pack((start if self.reads == 1 else b"") + filler * 100_000)

    limits = ReadLimits(max_file_bytes=3_000_000, max_line_bytes=500_000)
    assert [problem.code for problem in read_requests(Endless(), limits=limits)] == [code]


def test_a_trailing_comma_is_named():
    _, [problem] = read(b'{"custom_id": "a", "body": {"n": 1, }}')
    assert "comma" in problem.message


def test_a_request_of_countless_tiny_arrays_is_not_parsed():
    _, [problem] = read(with_body(b"[" + b"[]," * 250_000 + b"0]"))
    assert "250,000 objects and arrays" in problem.message


def test_repeats_are_found_among_ids_that_went_to_disk():
    ids = [f"id-{n}" for n in range(50_000)] + ["id-7", "id-49999", "id-7"]
    _, problems = read(
        b"".join(b'{"custom_id":"%s","body":{"messages":[]}}\n' % i.encode() for i in ids)
    )
    assert [(problem.line, problem.message) for problem in problems] == [
        (50_001, 'The custom_id "id-7" is already used on line 8.'),
        (50_002, 'The custom_id "id-49999" is already used on line 50000.'),
        (50_003, 'The custom_id "id-7" is already used on line 8.'),
    ]


def test_ids_are_compared_whole_and_as_text():
    _, problems = read(jsonl(row("x" * 500 + "a"), row("x" * 500 + "b"), row(1), row("1")))
    assert places(problems) == [(4, "duplicate_custom_id")]


def test_the_first_hundred_problems_are_kept_with_the_total():
    problems = ProblemList()
    for line in random.Random(0).sample(range(1, 251), 250):
        problems.add(InputProblem("invalid_request", "Wrong.", line))
    *listed, summary = problems.as_errors()
    assert [error["line"] for error in listed] == list(range(1, 101))
    assert "250 problems" in summary["message"]


@seeded
@given(st.lists(st.none() | st.integers(1, 140), min_size=1, max_size=8), st.integers(1, 400))
def test_every_line_that_was_cut_is_named_and_no_other(cuts, step):
    content = jsonl(*(jsonl(row(str(n)))[:-1][:cut] for n, cut in enumerate(cuts)))
    requests, problems = read(content, step)
    assert [p.line for p in problems] == [n for n, cut in enumerate(cuts, 1) if cut]
    assert [r.line for r in requests] == [n for n, cut in enumerate(cuts, 1) if not cut]


@seeded
@given(
    content=st.sampled_from(
        [
            GOOD,
            json.dumps([row("a"), row("b"), row("c")], indent=1).encode(),
            gzip.compress(GOOD, mtime=0),
            lzma.compress(GOOD),
            tarred({"a": GOOD})[:1536],
        ]
    ),
    place=st.floats(0, 1, exclude_max=True),
    byte=st.sampled_from(b'\0\n\r"\\{}[],:x\xff\x1b'),
)
def test_one_damaged_byte_never_loses_a_row_silently(content, place, byte):
    damaged = bytearray(content)
    damaged[int(place * len(content))] = byte
    requests, problems = read(bytes(damaged))
    assert problems or len(requests) == 3
    assert all(problem.message.isprintable() for problem in problems)
