"""However a file was saved, it gives the requests of the clean file."""

import bz2
import gzip
import json
import lzma
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater._shared.reading.unpacking import zstd
from tests.support.batch_files import jsonl, read, row, tarred, zipped

ROWS = [row("a", 'é 潮 🌊 "}]\\'), row("b", "one\u2028line\x85only\ufeff"), row("c", "x" * 700)]


def lines(rows, **options):
    return [json.dumps(r, **{"ensure_ascii": False} | options) for r in rows]


LAYOUTS = {
    "jsonl": lambda rows: "\n".join(lines(rows)) + "\n",
    "no final newline": lambda rows: "\n".join(lines(rows)),
    "ascii escapes": lambda rows: "\n".join(lines(rows, ensure_ascii=True)),
    "blank lines": lambda rows: "\n \t\n" + "\n\n\xa0\n\f".join(lines(rows)) + "\n\n",
    "indented lines": lambda rows: "  " + " \n\t".join(lines(rows)),
    "no separator": lambda rows: "".join(lines(rows)),
    "commas": lambda rows: ",\n".join(lines(rows)) + ",\n",
    "joined files with marks": lambda rows: "\n\ufeff".join(lines(rows)) + "\n\x1a",
    "text sequence": lambda rows: "".join(f"\x1e{line}\n" for line in lines(rows)),
    "unicode line ends": lambda rows: "\u2028".join(lines(rows)) + "\x85",
    "pretty": lambda rows: "\n".join(lines(rows, indent=2)),
    "pretty without indent": lambda rows: "\n".join(lines(rows, indent=0)),
    "array": lambda rows: json.dumps(rows, ensure_ascii=False),
    "pretty array": lambda rows: json.dumps(rows, indent="\t") + "\n",
    "array of lines": lambda rows: "[\n" + ",\n".join(lines(rows)) + ",\n]",
    "joined arrays": lambda rows: "\n".join(json.dumps([r]) for r in rows),
}
ENCODINGS = {"utf-8": str.encode, "utf-8 with mark": lambda text: text.encode("utf-8-sig")}
PACKINGS = {
    "none": bytes,
    "gzip": gzip.compress,
    "zlib": zlib.compress,
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE, preset=0),
    "zstd": zstd.compress,
    "two gzip members": lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:]),
    "two zstd frames": lambda data: zstd.compress(data[:99]) + zstd.compress(data[99:]),
    "padded gzip": lambda data: gzip.compress(data) + bytes(600),
    "gzip twice": lambda data: gzip.compress(gzip.compress(data)),
    "zip": lambda data: zipped({"in.jsonl": data}),
    "zip from a mac": lambda data: zipped({"d/": b"", "d/in": data, "__MACOSX/d/._in": b"\0"}),
    "tar.gz": lambda data: gzip.compress(tarred({"._in": b"\0", "in": data})),
}
LINE_ENDS = ["\n", "\r\n", "\r", "\r\r\n"]


def assert_reads_as(content, rows, step=1 << 30):
    requests, problems = read(content, step)
    assert problems == []
    assert [(r.custom_id, r.body) for r in requests] == [(r["custom_id"], r["body"]) for r in rows]
    assert [json.loads(r.body_json) for r in requests] == [r["body"] for r in rows]


@pytest.mark.parametrize("step", [1, 1 << 30])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, step):
    assert_reads_as(LAYOUTS[layout](ROWS).encode(), ROWS, step)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings(encoding):
    assert_reads_as(ENCODINGS[encoding](LAYOUTS["jsonl"](ROWS)), ROWS, step=3)


@pytest.mark.parametrize("packing", PACKINGS)
def test_packings_of_several_chunks(packing):
    rows = [row(str(n), "wave " * 4000) for n in range(40)]
    assert_reads_as(PACKINGS[packing](jsonl(*rows)), rows)


@pytest.mark.parametrize("step", [1, 1 << 30])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_lines_are_numbered_as_in_an_editor(line_end, step):
    a, b, c = ROWS
    text = f"\n{lines([c])[0]}\n\n{lines([a], indent=1)[0]}\n{lines([b])[0]}"
    requests, _ = read(text.replace("\n", line_end).encode(), step)
    assert [request.line for request in requests] == [2, 4, 18]


def test_text_that_looks_like_a_tar_header_is_text():
    for padding in range(100, 140):
        rows = [row("a", "x" * padding + "mustard")]
        assert_reads_as(jsonl(*rows), rows)


def test_a_pretty_request_with_thousands_of_strings_and_escapes():
    rows = [row("a", '\\"\n' * 3000, stop=["]"] * 3000)]
    assert_reads_as(LAYOUTS["pretty"](rows).encode(), rows, step=1000)


awkward_text = st.text(st.sampled_from('"\\{}[],:\n\r\0 a\u2028\ufeffé🌊'), max_size=20)
json_values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | awkward_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward_text, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    values=st.lists(json_values, min_size=1, max_size=5),
    layout=st.sampled_from(list(LAYOUTS)),
    line_end=st.sampled_from(LINE_ENDS),
    encoding=st.sampled_from(list(ENCODINGS)),
    packing=st.sampled_from(list(PACKINGS)),
    step=st.integers(1, 600),
)
def test_any_requests_in_any_combination(values, layout, line_end, encoding, packing, step):
    rows = [row(str(n), metadata=[value]) for n, value in enumerate(values)]
    text = LAYOUTS[layout](rows).replace("\n", line_end)
    assert_reads_as(PACKINGS[packing](ENCODINGS[encoding](text)), rows, step)
