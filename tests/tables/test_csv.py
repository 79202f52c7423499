"""CSV files as people save them, and as a spreadsheet opens ours."""

import csv
import io
import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater._shared.tables.csv_files import CsvTable, write_csv
from slackwater._shared.tables.files import TableFile

HEADER = ["id", "price", "text"]
ROWS = [["007", "1,50", 'She said "no";\nand left'], ["008", "NA", "café | {id}"], ["9", "", " x "]]


def saved(separator=",", rows=(HEADER, *ROWS), end="\n", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\r\n", **options).writerows(rows)
    return text.getvalue().replace("\r\n", end)


def read(content, name="t.csv", wanted=()):
    content = content.encode() if isinstance(content, str) else content
    table = CsvTable(TableFile(lambda: io.BytesIO(content), name)).having(wanted)
    return [table.columns, *(list(row.values()) for row in table.rows(table.columns))]


SAME = {
    "plain": lambda s: saved(s),
    "all quoted": lambda s: saved(s, quoting=csv.QUOTE_ALL),
    "a byte-order mark": lambda s: saved(s).encode("utf-8-sig"),
    "CRLF": lambda s: saved(s, end="\r\n"),
    "CR": lambda s: saved(s, end="\r"),
    "no last newline": lambda s: saved(s)[:-1],
    "empty rows": lambda s: saved(s, [[], HEADER, [], ROWS[0], ["", "", ""], *ROWS[1:], []]),
    "a title": lambda s: "Prices, March\n\n" + saved(s),
    "a padded title": lambda s: saved(s, [["Prices", "", ""], ["As of", "May", ""]]) + saved(s),
    "Excel's hint": lambda s: f"sep={s}\n" + saved(s),
    "empty last columns": lambda s: saved(s, [[*row, "", ""] for row in (HEADER, *ROWS)]),
    "a padded header": lambda s: saved(s, [[f" {name} " for name in HEADER], *ROWS]),
}


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("form", SAME)
def test_each_form_gives_the_cells_as_typed(form, separator):
    assert read(SAME[form](separator)) == [HEADER, *ROWS]


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ('text\n"a, b"\nc; d\ne, f\ng\n', [["text"], ["a, b"], ["c; d"], ["e, f"], ["g"]]),
        ('a, b\n1, "x,y"\n2, z\n', [["a", "b"], ["1", "x,y"], ["2", "z"]]),
        (",text\n0,a\n1,b\n", [["column_1", "text"], ["0", "a"], ["1", "b"]]),
        ("a;b\n1,5;2,5\n3,5;4,5\n", [["a", "b"], ["1,5", "2,5"], ["3,5", "4,5"]]),
        ("id;text\n1;a 5\" disk\n2;it's\n", [["id", "text"], ["1", 'a 5" disk'], ["2", "it's"]]),
        ("a,b,c\n1,,\n2,,\n", [["a", "b", "c"], ["1", "", ""], ["2", "", ""]]),
        ("a,b\n1," + "x" * 200_000, [["a", "b"], ["1", "x" * 200_000]]),
        ('a,b\r\n1,"x\r\ny"\r\n2,"x\ny"\r\n', [["a", "b"], ["1", "x\r\ny"], ["2", "x\ny"]]),
        ("ask\nHi, a tree\nNow, a fish\n", [["ask"], ["Hi, a tree"], ["Now, a fish"]]),
        ('ask\nHi, you\n"a; b\nc"\nd, e, f\n', [["ask"], ["Hi, you"], ["a; b\nc"], ["d, e, f"]]),
        ("Prices\na,b\n1,2\n", [["a", "b"], ["1", "2"]]),
    ],
    ids=range(11),
)
def test_tables_that_could_mislead(content, cells):
    assert read(content) == cells


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ("colours\nred,green\nblue,pink\n", ["colours", "red,green", "blue,pink"]),
        ("Ask, in full\nHi, a tree\nNow, a fish\n", ["Ask, in full", "Hi, a tree", "Now, a fish"]),
    ],
)
def test_the_prompt_decides_between_a_title_and_a_single_column(content, cells):
    assert read(content, wanted=cells[:1]) == [[cell] for cell in cells]


def test_a_single_column_may_have_a_title():
    assert read("March\n\nask\nHi, you\nBye\n", wanted=["ask"]) == [["ask"], ["Hi, you"], ["Bye"]]


def test_a_header_is_not_taken_for_a_title_if_the_prompt_names_its_columns():
    with pytest.raises(ValueError, match="line 2: the row has 3 cells, and the header in line 1"):
        read("id,text\n1,a,b\n2,c,d\n", wanted=["text"])


@pytest.mark.parametrize(
    ("typed", "cells"),
    [
        (['"Go on, he said', "Fine", 'It is 27"', "Last"], None),
        (['"B I G" letters on a wall', "Fine"], None),
        (['"Hello"', "Fine"], None),
        (['"Hi, you"', "Fine, thanks"], None),
        (['"Never closed', "Fine"], None),
        (['"Hi, you"', "Fine"], ["Hi, you", "Fine"]),
        (['"Say ""hi"""', "Fine"], ['Say "hi"', "Fine"]),
        (['"Two\nlines"', '"a\ttab"'], ["Two\nlines", "a\ttab"]),
    ],
)
def test_quotation_marks_in_a_tsv_are_text_unless_they_are_a_writer_s_quoting(typed, cells):
    content = "id\ttext\n" + "".join(f"{n}\t{cell}\n" for n, cell in enumerate(typed))
    assert [text for _, text in read(content, "t.tsv")] == ["text", *(cells or typed)]


def test_in_a_single_column_of_a_tsv_two_stray_marks_are_ambiguous():
    assert read('text\n"B I G" letters\nIt is 27"\n', "t.tsv")[1:] == [
        ['"B I G" letters'],
        ['It is 27"'],
    ]
    with pytest.raises(ValueError, match="line 2: this quotation mark is ambiguous"):
        read('text\n"Go on\nIt is 27"\n', "t.tsv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a" + b"," * (20 << 20) + b"b\n1\n", "line 1: the row is too large"),
        (b"a,b\n" + (b'"\n"' + b"," * 1000) * 20_000, "line 2: the row is too large"),
        (b"a," * 20_000 + b"\n" + b"a," * 20_000, "may have 16,384 columns"),
    ],
    ids=["header", "row of many lines", "columns"],
)
def test_a_table_past_a_limit_is_refused_before_it_is_parsed(content, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            read(content)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "t.csv is empty"),
        ("a,b\n1,2\n3,x, y\n5,6\n", "t.csv, line 3: the row has 3 cells"),
        ("a,b\n1,2\n5,6\n3", "t.csv, line 4: the row has 1 cells"),
        ('a,b\n1,2\n3,"cut\noff', "t.csv, line 3: unexpected end of data"),
        ("a,b\n1,2\n3,café\n".encode("cp1252"), "t.csv, line 3: this is not UTF-8"),
        ("a,a\n1,2\n", "more than one column named 'a'"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_place(content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(content)


CELL = st.text(" ,;|\t\"'\nab1", max_size=6)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(",;\t"), st.lists(st.tuples(CELL, CELL), min_size=1, max_size=6))
def test_any_cells_come_back(separator, cells):
    rows = [HEADER, *([str(n), *pair] for n, pair in enumerate(cells))]
    assert read(saved(separator, rows)) == rows


def test_nothing_that_we_write_opens_as_a_formula():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "  =1", "\r=1", "- item"]
    values, out = [*formulas, "-5", -1.5, "007", None, ["a"]], io.BytesIO()
    write_csv(["=x"], [{"=x": value} for value in values], out, tabs=False)
    cells = [cell for (cell,) in csv.reader(io.StringIO(out.getvalue().decode(), newline=""))]
    assert cells == ["'=x", *(f"'{item}" for item in formulas), "-5", "-1.5", "007", "", '["a"]']
