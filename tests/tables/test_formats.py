"""Workbooks, JSON records and encodings, as people and programs save them."""

import io
import json
import re
import tempfile
import zipfile
from datetime import UTC, date, datetime
from functools import partial

import openpyxl
import pyarrow
import pytest

from slackwater._shared.tables.files import TableFile
from slackwater._shared.tables.opening import open_table, read_upload
from tests.tables.joining import prompts, rows, save

TABLE = [["id", "text"], ["007", "Late, again"], ["008", "Thanks"]]
RECORDS = [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]
NOTES = [["Exported in May"], ["Ask the help desk"]]
SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def workbook(formats=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, cells in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "Hidden" else "visible"
        for row in cells:
            sheet.append(row)
    for cell, number_format in dict(formats).items():
        book.worksheets[0][cell].number_format = number_format
    book.save("t.xlsx")
    return "t.xlsx"


def patched(path, old, new, part=SHEET):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    parts[part], changes = re.subn(old.encode(), new.encode(), parts[part])
    assert changes
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


def written(name, content):
    with open(name, "wb") as file:  # noqa: PTH123
        file.write(content.encode() if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize(
    "sheets",
    [
        {"Data": TABLE},
        {"Data": [["Tickets"], [], *TABLE[:2], [], [None, " "], TABLE[2]]},
        {"Data": [[], *([None, *row] for row in TABLE)]},
        {"Data": [["Tickets", "May"], [], *TABLE]},
        {"Data": [[" id", "text "], *TABLE[1:]]},
        {"Notes": NOTES, "Data": TABLE},
        {"Lookup": [["code", "name"], [1, "a"]], "Data": TABLE, "Empty": []},
        {"Data": TABLE, "Hidden": TABLE[:2]},
    ],
)
def test_a_workbook_s_table_is_found_by_the_prompt_s_columns(sheets):
    assert prompts(workbook(**sheets), "{id} {text}") == ["007 Late, again", "008 Thanks"]


def test_sheets_that_are_alike_have_to_be_named():
    path = workbook(May=TABLE, June=TABLE[:2])
    for prompt in ("{text}", "{TEXT}", lambda row: row["text"]):
        with pytest.raises(ValueError, match="in several sheets: 'May', 'June'"):
            prompts(path, prompt)
    assert rows(path, sheet="June") == RECORDS[:1]
    with pytest.raises(ValueError, match=r"no sheet 'July'\. It has 'May', 'June'"):
        open_table(path, sheet="July")


def test_a_cell_is_read_as_it_was_typed():
    cells = [7.0, 0.1 + 0.2, 501, date(2026, 3, 1), datetime(2026, 3, 1), True, "a_x000D_\nb", None]
    path = workbook({"A4": "00000"}, Data=[["text", "n"], *([cell, 1] for cell in cells)])
    patched(path, r"<v>0\.3</v>", "<v>0.30000000000000004</v>")
    patched(path, 'dimension ref="[^"]*"', 'dimension ref="A1"')
    expected = ["7", "0.3", "00501", "2026-03-01", "2026-03-01 00:00:00", "True", "a\r\nb", ""]
    assert prompts(path) == expected


def test_a_formula_gives_its_result_or_is_refused_if_it_has_none():
    path = workbook(Data=[["id", "text"], [1, "a"], [2, "=1+1"], [3, '=""']])
    with pytest.raises(ValueError, match="sheet 'Data', cell B3: this formula was never"):
        prompts(path)
    patched(path, r"<f>1\+1</f><v ?/>", "<f>1+1</f><v>2</v>")
    assert prompts(patched(path, 'r="B4"', 'r="B4" t="str"')) == ["a", "2", ""]


def test_a_cell_far_down_beside_the_table_is_not_dropped():
    with pytest.raises(ValueError, match="cell C202: its column has no name in row 1"):
        rows(workbook(Data=[TABLE[0], *TABLE[1:] * 100, ["9", "a", "note"]]))


def test_a_workbook_that_we_write_holds_text_as_text():
    texts = ["=1+1", "+A1", "#N/A", "007", "1e3", " a\r\nb ", "\x00\x1b", "_x000D_", "\U0001f30a"]
    save([{"text": text, "=x": 1} for text in texts], "out.xlsx")
    assert [row["answer"] for row in rows("out.xlsx")] == texts
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert {cell.data_type for cell in (*sheet["A"], *sheet["C"], *sheet[1])} == {"s"}

    cells = [5, 1.5, True, date(2026, 3, 1), 2**62 + 1, datetime(2026, 3, 1, tzinfo=UTC), ["a"]]
    save([{"text": cell} for cell in cells], "out.xlsx")
    as_text = [str(2**62 + 1), "2026-03-01 00:00:00+00:00", '["a"]']
    assert [row["text"] for row in rows("out.xlsx")] == [*cells[:4], *as_text]


def test_a_refused_workbook_leaves_no_rows_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(ValueError, match="does not fit in a workbook"):
        save([{"text": "secret"}, {"text": "x" * 40_000}], "out.xlsx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "part", "message"),
    [
        ("<sheetData>", "<sheetData>" + " " * (9 << 20), SHEET, "unpacked, it has more than"),
        ("</row>", "<c/>" * 100_000 + "</row>", SHEET, "too many cells"),
        ("</sheetData>", '<j a="" b="" c="" d=""/>' * 210_000 + "</sheetData>", SHEET, "formats"),
        ("<sheetData>", "<sheetData>" + " " * (3 << 20), SHEET, "over a megabyte"),
        ("</sheetData>", '<row r="999999999"/></sheetData>', SHEET, "spans too many cells"),
        ("</sheetData>", '<row><c r="XFD4"/></row>' * 200 + "</sheetData>", SHEET, "spans too"),
        ("</cellXfs>", "<xf/>" * 220_000 + "</cellXfs>", "xl/styles.xml", "xl/styles.xml has"),
        ("(<sheet .*?>)", r"\1\1\1", "xl/workbook.xml", "is not packed as"),
    ],
    ids=[
        "bytes",
        "cells",
        "junk",
        "one tag",
        "far row",
        "far columns",
        "styles",
        "one part in many sheets",
    ],
)
def test_an_upload_that_unpacks_to_too_much_is_refused(old, new, part, message):
    def upload(path):
        file = TableFile(partial(open, path, "rb"), path, max_bytes=8 << 20)
        return rows(read_upload(file))

    path = workbook(Data=TABLE)
    assert upload(path) == RECORDS
    with pytest.raises(ValueError, match=message):
        upload(patched(path, old, new, part))


@pytest.mark.parametrize(
    "content",
    [
        "".join(f"{json.dumps(record)}\r\n\n" for record in RECORDS),
        "\ufeff" + json.dumps(RECORDS, indent=2),
        '{"id": "007", "text": "Late, again"}\n{"text": "Thanks", "id": "008"}',
    ],
)
def test_records_are_read_in_any_layout(content):
    assert rows(written("t.jsonl", content)) == RECORDS


def test_a_key_that_a_record_lacks_is_an_empty_cell_and_is_warned_of(caplog):
    assert prompts(written("t.jsonl", '{"id": 1}\n{"id": 2, "text": "a"}')) == ["", "a"]
    assert "t.jsonl: 1 of 2 records lack the key 'text'" in caplog.text


def test_a_column_of_records_has_a_type_that_fits_every_row():
    early = {"text": "a", "n": 1, "late": None, "tags": [], "mixed": 1, "flag": 1.5, "none": {}}
    last = early | {"n": 0.5, "late": 3, "tags": [{"k": "v"}], "mixed": "x", "flag": True}
    save(written("t.json", json.dumps([early] * 600 + [last])), "out.parquet")
    first_saved, *_, last_saved = rows("out.parquet")
    as_text = {"none": "{}", "answer": "a", "error": None}
    assert first_saved == early | as_text | {"mixed": "1", "flag": "1.5"}
    assert last_saved == last | as_text | {"flag": "True"}
    assert open_table("out.parquet").arrow_schema.field("late").type == pyarrow.int64()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", '{"text": "a"}\n["b"]', "t.jsonl, line 2: a record is a JSON object"),
        ("t.jsonl", '{"text": "a"}\n{"text": "b', "t.jsonl, line 2: Not valid JSON"),
        ("t.json", '{"text": {"0": "a", "1": "b"}}', "t.json is one object, which may hold"),
        ("t.jsonl", "", "t.jsonl is empty"),
        ("t.xlsx", "id,text", "t.xlsx cannot be read as an .xlsx workbook"),
        ("t.csv", "id,text\n", "no rows, only the names of its columns"),
        ("t.csv", "id,text\n1,a\0\n", "t.csv, line 2 holds a NUL"),
        ("t.csv", "Text,TEXT\na,b\n", "has no column 'text'. Did you mean"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        prompts(written(name, content))


@pytest.mark.parametrize(
    ("name", "form"), [("t.csv", "id,text\n1,{}\n"), ("t.jsonl", '{{"text": "{}"}}\n')]
)
@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1252", "café €"), ("gb18030", "潮汐"), ("utf-16", "é 潮")]
)
def test_text_is_utf8_unless_its_encoding_is_given(name, form, encoding, text):
    written(name, form.format(text).encode(encoding))
    assert prompts(name, encoding=encoding) == [text]
    with pytest.raises(ValueError, match=rf"{name}, line \d: this is not UTF-8.*--encoding"):
        prompts(name)


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-16", "t.csv: this is not UTF-16"), ("zip", "no text encoding named 'zip'")],
)
def test_a_wrong_encoding_is_named(encoding, message):
    with pytest.raises(ValueError, match=message):
        prompts(written("t.csv", "text\nab\n"), encoding=encoding)


def test_a_header_may_differ_from_the_prompt_in_case_and_have_spaces():
    content = 'ID, TEXT\n007,"Late, again"\n008, Thanks\n'
    assert prompts(written("t.csv", content), "{id} {text}") == ["007 Late, again", "008 Thanks"]


def test_rows_of_units_and_of_totals_are_kept_and_named(caplog):
    table = [["text", "price"], [None, "$"], ["a", 1.5], ["Total", 2], ["b", 2], ["Total", 3.5]]
    lines = "".join(f"{text or ''},{price}\n" for text, price in table)
    for path in (workbook(Sums=table), written("sums.csv", lines)):
        assert prompts(path) == ["", "a", "Total", "b", "Total"]
    assert [message.partition(", and")[0] for message in caplog.messages] == [
        "t.xlsx, sheet 'Sums', row 2 looks like units",
        "t.xlsx, sheet 'Sums', row 6 looks like totals",
        "sums.csv, line 2 looks like units",
        "sums.csv, line 6 looks like totals",
    ]


def test_an_upload_is_never_parquet():
    with pytest.raises(ValueError, match="Parquet cannot be uploaded"):
        read_upload(TableFile(io.BytesIO, "t.parquet"))
