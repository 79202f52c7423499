"""Uploaded tables on the server: how they are read, their limits, and the table of answers."""

import csv
import io
import zipfile

import PIL.Image
import pytest
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from app.dashboard import uploads
from tests.support.policy import As, ok, refused
from tests.support.rig import lost_wake_ups, rig  # noqa: F401

URGENT = [{"name": "urgent", "kind": "boolean"}]


@pytest.fixture
def api(rig):  # noqa: F811
    rig.add_backend()
    return As(rig.http)


def upload(api, name, content):
    files = {"file": (name, content)}
    return ok(api.request("POST", "/v1/files", files=files, data={"purpose": "batch"}))["id"]


def start(api, file_id, prompt="{text}", **form):
    made = ok(api.post("/dashboard/table", file_id=file_id, prompt=prompt, **form))
    body = {"input_file_id": made["file_id"], "metadata": made["metadata"]}
    return ok(api.post("/v1/batches", **body, slackwater={"validate_answers": True}))["id"]


def finish(rig, *answers):  # noqa: F811
    rig.work()
    for claim, answer in zip(rig.claim(), answers, strict=True):
        if answer is None:
            rig.answer([claim], 400, error={"message": "No."})
        else:
            rig.answer([claim], choices=[{"message": {"content": answer}, "finish_reason": "stop"}])
    rig.work()


def joined(api, batch_id):
    reply = api.get(f"/dashboard/batches/{batch_id}/table", suffix="csv")
    assert reply.content.startswith(b"\xef\xbb\xbf"), reply.text
    return list(csv.reader(io.StringIO(reply.content.decode("utf-8-sig"))))


def test_the_encoding_is_kept_for_the_download_and_a_formula_stays_text(api, rig):  # noqa: F811
    file_id = upload(api, "a.csv", "id;text\n007;café\n".encode("cp1252"))
    assert "UTF-8" in ok(api.post("/dashboard/table/preview", file_id=file_id))["problem"]
    found = ok(api.post("/dashboard/table/preview", file_id=file_id, encoding="cp1252"))
    assert (found["rows"], found["problem"]) == ([["007", "café"]], None)

    batch_id = start(api, file_id, encoding="cp1252")
    refused(api.get(f"/dashboard/batches/{batch_id}/table"), 409, "conflict")
    finish(rig, "=1+1")
    assert joined(api, batch_id) == [
        ["id", "text", "answer", "error"],
        ["007", "café", "'=1+1", ""],
    ]


def test_a_retry_gives_every_row_its_latest_outcome_until_answers_are_deleted(api, rig):  # noqa: F811
    first = start(api, upload(api, "a.csv", b"text\nup\ndown\n"), fields=URGENT)
    finish(rig, '{"urgent": false}', None)
    rows = joined(api, first)
    assert rows[1] == ["up", "False", ""] and rows[2] == ["down", "", "No."]

    retry = ok(rig.act(first, "retry"))["id"]
    finish(rig, '{"urgent": true}')
    assert joined(api, retry)[1:] == [["up", "False", ""], ["down", "True", ""]]
    titles = ok(api.get("/dashboard/titles", ids=f"{first},{retry}"))
    assert titles == {first: "a.csv", retry: "a.csv (retry)"}

    ok(api.request("DELETE", f"/slackwater/v1/batches/{first}"))
    refused(api.get(f"/dashboard/batches/{retry}/table"), 410, "results_deleted")


@pytest.mark.parametrize(
    ("form", "said"),
    [
        ({"model": "gpt"}, "No backend serves the model"),
        ({"prompt": "{txet}"}, "Did you mean 'text'"),
        ({"prompt": "{text|image}"}, "An uploaded table cannot have images"),
        ({"encoding": "punycode"}, "not one of utf-8"),
        ({"sheet": "One"}, "not a workbook"),
        ({"fields": URGENT * 2}, "Two of the new columns are named 'urgent'"),
        ({"fields": [{"name": "a", "kind": "choice", "choices": ["x y"]}]}, "with commas"),
    ],
)
def test_a_question_that_cannot_run_is_refused_and_leaves_nothing(api, form, said):
    form = {"file_id": upload(api, "a.csv", b"text\nup\n"), "prompt": "{text}"} | form
    for path in ("/dashboard/table/check", "/dashboard/table"):
        assert said in refused(api.post(path, **form), 400, None)
    assert len(ok(api.get("/v1/files"))["data"]) == 1


def test_a_cell_cannot_name_a_picture_on_the_server(api, tmp_path):
    PIL.Image.new("L", (1, 1)).save(picture := tmp_path / "private.png")
    file_id = upload(api, "a.csv", f"path\n{picture}\n".encode())
    reply = api.post("/dashboard/table", file_id=file_id, prompt="{path|image}")
    assert "cannot have images" in refused(reply, 400, None)


def sharing_a_text(content):
    """The workbook with each number 0 turned into a reference to one long text."""
    texts = f"<sst xmlns='{SHEET_MAIN_NS}'><si><t>{'long ' * 6000}</t></si></sst>"
    listed = f'<Override PartName="/texts.xml" ContentType="{SHARED_STRINGS}"/></Types>'
    source, packed = zipfile.ZipFile(io.BytesIO(content)), io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as target:
        target.writestr("texts.xml", texts)
        for name in source.namelist():
            part = source.read(name).decode()
            target.writestr(name, part.replace('t="n"', 't="s"').replace("</Types>", listed))
    return packed.getvalue()


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ([["text", *"abcdefghi"]] * 102, "more than 1,000 cells"),
        ([["text"], *[[0]] * 40], "more than 1 MB of text"),
        ([["text"], *[[f"{n} " + "long " * 6000] for n in range(40)]], "unpacked, it has"),
        (None, "workbook"),
    ],
)
def test_a_small_workbook_that_holds_too_much_is_refused(api, monkeypatch, workbook, rows, said):
    monkeypatch.setattr(uploads, "MAX_CELLS", 1000)
    monkeypatch.setattr(uploads, "MAX_UNPACKED_BYTES", 1 << 20)
    content = sharing_a_text(workbook(Sheet=rows)) if rows else b"PK not a workbook"
    file_id = upload(api, "a.xlsx", content)
    assert len(content) < 20_000
    assert said in ok(api.post("/dashboard/table/preview", file_id=file_id))["problem"]
    reply = api.post("/dashboard/table", file_id=file_id, prompt="{text}")
    assert said in refused(reply, 400, None)


@pytest.mark.parametrize(
    ("url", "body", "reply", "answer"),
    [
        (
            "embeddings",
            {"input": "Hi"},
            {"data": [{"embedding": [1, 0]}]},
            "A vector of 2 dimensions",
        ),
        ("completions", {"prompt": "Hi"}, {"choices": [{"text": "cut \ud83c"}]}, "cut ?"),
        ("rerank", {"query": "Hi", "documents": ["a"]}, {"results": [1]}, "[1]"),
    ],
)
def test_a_sample_has_its_prompt_whatever_the_route(api, rig, url, body, reply, answer):  # noqa: F811
    batch_id = rig.start([{"custom_id": "a", "url": f"/v1/{url}", "body": body}])
    rig.answer(rig.claim(), **reply)
    [sample] = ok(api.get(f"/dashboard/batches/{batch_id}/samples"))
    assert (sample["prompt"], [*sample["answer"].values()]) == ("Hi", [answer])
    assert not sample["failed"]


def test_a_table_its_samples_and_its_name_are_its_tenants(api, rig):  # noqa: F811
    boss = api.new_key("boss", operator=True)
    owner = boss.new_key("owner", tenant="a", models=["test-model"])
    stranger = boss.new_key("stranger", tenant="b", models=["another"])
    file_id = upload(owner, "salaries.csv", b"text\nup\n")
    batch_id = start(owner, file_id)
    finish(rig, "Yes.")

    for path in ("/table", "/table/check", "/table/preview"):
        for other in (stranger, boss):
            assert other.post(f"/dashboard{path}", file_id=file_id, prompt="x").status_code == 404
    for path in ("", "/samples", "/table"):
        replies = [
            who.get(f"/dashboard/batches/{batch_id}{path}") for who in (owner, stranger, boss)
        ]
        assert [reply.status_code for reply in replies] == [200, 404, 404]
    titles = [ok(who.get("/dashboard/titles", ids=batch_id)) for who in (stranger, boss)]
    assert titles == [{}, {batch_id: "salaries.csv"}]
    models = [ok(who.get("/dashboard/viewer"))["models"] for who in (owner, stranger)]
    assert models == [["test-model"], []]
