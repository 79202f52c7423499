"""Tables in folders, under globs and at URLs, and results that go to the same places."""

import functools
import gzip
import http.server
import json
import re
import sys
import threading
import uuid
from pathlib import Path

import fsspec
import pyarrow
import pyarrow.dataset
import pyarrow.parquet
import pytest

from slackwater._shared.tables.opening import open_table
from slackwater._shared.tables.saving import check_target
from tests.support.servers import S3
from tests.tables.joining import prompts, rows, save

FORMATS = [".parquet", ".csv", ".tsv", ".jsonl", ".xlsx", ".csv.gz", ".jsonl.zst"]
PARTS = {
    "lang=de/part-2.csv": "text\nzwei\n",
    "lang=de/part-10.csv": "text\nzehn\nelf\n",
    "lang=en%2Fus/part-0.csv": "text\none\n",
    "lang=__HIVE_DEFAULT_PARTITION__/part-0.csv": "text\nnone\n",
    "lang=de/part-3.csv": "",
    "lang=de/part-4.csv": "text\n",
}
LITTER = ["_SUCCESS", "_temporary/0/a.csv", "lang=de/.part-2.csv.crc", "~$a.xlsx", "a_$folder$"]
ROWS = [
    {"text": text, "lang": lang}
    for text, lang in zip(
        ["none", "zwei", "zehn", "elf", "one"], [None, "de", "de", "de", "en/us"], strict=True
    )
]


@pytest.fixture(scope="module")
def s3():
    with S3() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in (server.env | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(params=["local", "memory", pytest.param("s3", marks=pytest.mark.scaled_out)])
def root(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3").new_folder()
    return f"memory://{uuid.uuid4().hex}" if request.param == "memory" else str(tmp_path)


def filesystem_of(url):
    # A client that is kept would go on asking this module's server.
    return fsspec.url_to_fs(url, skip_instance_cache=True)


def put(folder, files):
    filesystem, root = filesystem_of(str(folder))
    for name, content in files.items():
        path = f"{root}/{name}"
        if "://" not in str(folder):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        filesystem.pipe_file(path, content.encode() if isinstance(content, str) else content)
    return str(folder)


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), out := pyarrow.BufferOutputStream())
    return out.getvalue().to_pybytes()


def test_a_folder_is_read_in_order_with_its_partitions_and_without_its_markers(root):
    folder = put(f"{root}/in", PARTS | dict.fromkeys(LITTER, "x"))
    assert rows(folder) == rows(f"{folder}/**/*.csv") == ROWS
    assert prompts(folder, "{lang}", first=3) == ["", "de", "de"]
    assert rows(f"{folder}/lang=d*") == ROWS[1:4]
    assert prompts(f"{folder}/*/part-?.csv") == ["none", "zwei", "one"]
    assert prompts(f"{folder}/lang=de/part-2.csv") == ["zwei"]
    put(folder, {"lang=fr/part-0.csv": "text\nun\n"})
    assert prompts(folder)[-1] == "un"
    for missing in ("other", "other.csv", "in/*.parquet"):
        with pytest.raises(FileNotFoundError, match=re.escape(missing)):
            open_table(f"{root}/{missing}")


@pytest.mark.parametrize(
    ("root", "suffix"),
    [
        *(("local", suffix) for suffix in FORMATS),
        ("memory", ".xlsx"),
        ("memory", ".csv.gz"),
        pytest.param("s3", ".parquet", marks=pytest.mark.scaled_out),
    ],
    indirect=["root"],
)
def test_results_go_to_a_file_or_to_a_folder_that_keeps_the_partitions(root, suffix):
    table = open_table(put(f"{root}/in", PARTS))
    expected = [(row["text"], row["lang"] or "", row["text"]) for row in ROWS]
    for target in (f"{root}/all{suffix}", f"{root}/out/*{suffix}"):
        for _ in range(2):
            check_target(target, table)
            save(table, target)
        found = rows(target.partition("*")[0])
        assert [(row["text"], row["lang"] or "", row["answer"]) for row in found] == expected
    filesystem, path = filesystem_of(f"{root}/out")
    assert filesystem.exists(f"{path}/_SUCCESS")
    assert filesystem.exists(f"{path}/lang=de/part-00001{suffix}")


def test_a_folder_of_results_is_one_dataset_to_other_readers(tmp_path):
    parts = {"n=1/a.jsonl": '{"text": "a", "x": null}', "n=2/a.jsonl": '{"x": 5, "text": "b"}'}
    save(put(tmp_path / "in", parts), f"{tmp_path}/out/")
    assert pyarrow.dataset.dataset(
        tmp_path / "out", partitioning="hive"
    ).to_table().to_pylist() == [
        {"text": "a", "x": None, "answer": "a", "error": None, "n": 1},
        {"text": "b", "x": 5, "answer": "b", "error": None, "n": 2},
    ]


def test_results_neither_replace_their_input_nor_join_other_files(root):
    folder = put(f"{root}/in", {"part-00000.parquet": parquet(text=["a"])})
    other = put(f"{root}/other", {"old.parquet": parquet(text=["b"])})
    for target, message in [(folder, "overwrite their own input"), (other, "holds old.parquet")]:
        with pytest.raises(ValueError, match=message):
            check_target(target, open_table(folder))
        with pytest.raises(ValueError, match=message):
            save(folder, target)
    with pytest.raises(ValueError, match="overwrite their own input"):
        check_target(f"{folder}/part-00000.parquet", open_table(folder))
    assert rows(folder) == [{"text": "a"}]


def test_neither_a_check_nor_a_failed_save_touches_what_is_there(root):
    target = put(root, {"out.xlsx": "old"}) + "/out.xlsx"
    check_target(target)
    check_target(f"{root}/new/")
    with pytest.raises(ValueError, match="row 2, column 'text' has over 32,767 characters"):
        save([{"text": "x" * 40_000}], target)
    filesystem, path = filesystem_of(root)
    assert list(filesystem.cat(filesystem.find(path)).values()) == [b"old"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a.csv": "id,text\n1,a\n", "b.csv": "text,id\na,1\n", "c.csv": "id,body\n1,a\n"},
            "c.csv lacks 'text' of a.csv, and a.csv lacks 'body' of c.csv",
        ),
        ({"a.csv": "body\na\n", "b.csv": "text\nb\n"}, "a.csv lacks 'text' of b.csv"),
        ({"a.csv": "text\na\n", "n=1/b.csv": "text\nb\n"}, "a.csv lacks 'n' of n=1/b.csv"),
        (
            {"a.parquet": parquet(text=["a"], n=[1]), "b.parquet": parquet(text=["b"], n=["1"])},
            "'n' is int64 in a.parquet, and string in b.parquet",
        ),
        ({"a.parquet": parquet(text=["a"]), "b.parquet": b""}, "b.parquet cannot be read as"),
        ({"a.csv": "text\na\n", "a.jsonl": "{}"}, "several kinds: a.csv, a.jsonl. Pick one"),
        ({"a.csv.gz": gzip.compress(b"text\na\n"), "000000_0": "b"}, "such as '**/*.csv.gz'"),
        ({"a.csv.gz": gzip.compress(b"text\na\n")[:-4]}, "a.csv.gz cannot be read as text: The"),
        ({"a.csv": "id,text\n1,a\n", "n/b.csv": "id,text\n1,a\n2,b\n3\n"}, "n/b.csv, line 4"),
        ({"a.parquet": parquet(text=["a"]), "_delta_log/0.json": "{}"}, "is a Delta table"),
    ],
)
def test_parts_that_make_no_one_table_are_named(files, message, tmp_path):
    with pytest.raises(ValueError, match=re.escape(message)):
        prompts(put(tmp_path, files))


def test_parts_may_differ_in_the_order_and_the_width_of_their_columns(tmp_path):
    files = {
        "a.parquet": parquet(text=["a"], n=pyarrow.array([1], pyarrow.int8()), note=[None]),
        "b.parquet": parquet(note=["x"], n=[300], text=pyarrow.array(["b"]).dictionary_encode()),
    }
    save(put(tmp_path / "in", files), tmp_path / "out.parquet")
    assert [list(row.values())[:4] for row in rows(tmp_path / "out.parquet")] == [
        ["a", 1, None, "a"],
        ["b", 300, "x", "b"],
    ]


def test_a_name_that_exists_is_not_a_glob(tmp_path):
    folder = tmp_path / "data [old]"
    folder.mkdir()
    (folder / "a[1].csv").write_text("text\na\n")
    assert prompts(folder) == prompts(folder / "a[1].csv") == prompts(folder / "*.csv") == ["a"]
    save(folder, folder / "out.csv")
    assert prompts(folder / "out.csv", "{answer}") == ["a"]


def test_a_file_on_the_web_is_fetched_once_and_its_signature_is_never_shown(tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    (tmp_path / "t.parquet").write_bytes(parquet(text=["a"]))
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            save(f"{url}/t.parquet?sig=secret", tmp_path / "out.jsonl")
            assert asked == ["/t.parquet?sig=secret"]
            with pytest.raises(OSError, match=r"gone\.csv") as raised:
                open_table(f"{url}/gone.csv?sig=secret")
            assert "secret" not in str(raised.value)
            with pytest.raises(ValueError, match="cannot be written"):
                check_target(f"{url}/out.csv")
        finally:
            server.shutdown()
    assert json.loads((tmp_path / "out.jsonl").read_text())["answer"] == "a"


@pytest.mark.scaled_out
def test_wrong_credentials_are_found_before_the_batch_runs(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for attempt in (check_target, open_table):
        with pytest.raises(OSError, match=r"s3://slackwater/a\.csv: "):
            attempt("s3://slackwater/a.csv")


@pytest.mark.parametrize(
    ("package", "location"),
    [("s3fs", "s3://b/t.csv"), ("fsspec", "memory://t.csv"), ("openpyxl", "t.xlsx")],
)
def test_a_missing_package_is_named_with_its_install_line(package, location, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("t.xlsx").write_text("PK")
    for module in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    for attempt in (open_table, check_target):
        with pytest.raises(ModuleNotFoundError, match=f"pip install {package}"):
            attempt(location)
