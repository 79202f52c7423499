"""CSV files as people save them, and as a spreadsheet opens ours."""

import csv
import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slackwater._tables.csv_files import CsvTable, write_csv

HEADER = ["id", "price", "text"]
ROWS = [["007", "1,50", 'She said "no";\nand left'], ["008", "NA", "café | {id}"], ["9", "", " x "]]


def saved(separator=",", rows=(HEADER, *ROWS), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def read(content, name="t.csv"):
    content = content.encode() if isinstance(content, str) else content
    table = CsvTable(lambda: io.BytesIO(content), name)
    return [table.columns, *(list(row.values()) for row in table.rows(table.columns))]


SAME = {
    "plain": lambda s: saved(s),
    "all quoted": lambda s: saved(s, quoting=csv.QUOTE_ALL),
    "a byte-order mark": lambda s: saved(s).encode("utf-8-sig"),
    "UTF-16": lambda s: saved(s).encode("utf-16"),
    "CRLF": lambda s: saved(s).replace("\n", "\r\n"),
    "CR": lambda s: saved(s).replace("\n", "\r"),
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
    ],
    ids=range(7),
)
def test_tables_that_could_mislead(content, cells):
    assert read(content) == cells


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
    assert cells == ["'=x", *(f"'{one}" for one in formulas), "-5", "-1.5", "007", "", '["a"]']
