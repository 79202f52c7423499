"""A column goes to the model as images only where the prompt says so."""

import base64
import io
import os
import re

import datasets
import fsspec
import numpy
import pandas
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from slackwater._shared.requests.fields import SKIP_FIELD
from slackwater._shared.tables.files import TableFile
from slackwater._shared.tables.opening import read_upload
from tests.tables.joining import bodies, prompts

IMAGE = PIL.Image.frombytes("RGB", (2, 1), bytes([255, 0, 0, 0, 0, 255]))


def encoded(kind="PNG", image=IMAGE, **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def decoded(part):
    head, _, content = part["image_url"]["url"].partition(",")
    image = PIL.Image.open(io.BytesIO(base64.b64decode(content)))
    assert head == f"data:{PIL.Image.MIME[image.format]};base64"
    return image


@pytest.fixture(autouse=True)
def _a_picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(encoded())


def in_parquet(cell):
    pyarrow.parquet.write_table(pyarrow.table({"x": [cell]}), "t.parquet")
    return "t.parquet"


def in_a_bucket():
    fsspec.filesystem("memory").pipe_file("/images/a.png", encoded())
    return [{"x": "memory://images/a.png"}]


TABLES = {
    "an image": lambda: pandas.DataFrame({"x": [IMAGE]}),
    "an array": lambda: [{"x": numpy.asarray(IMAGE)}],
    "bytes": lambda: in_parquet(encoded()),
    "a bitmap": lambda: [{"x": encoded("BMP")}],
    "WebP": lambda: [{"x": encoded("WEBP", lossless=True)}],
    "a path": lambda: [{"x": "a.png"}],
    "a bucket": in_a_bucket,
    "a dataset": lambda: datasets.Dataset.from_dict({"x": [IMAGE]}),
    "a dataset's file": lambda: in_parquet({"bytes": encoded(), "path": "gone.png"}),
}


@pytest.mark.parametrize("table", TABLES)
def test_the_image_stands_where_the_prompt_has_it(table):
    [[before, image, after]] = prompts(TABLES[table](), "Is {{this}} {x|image} red?")
    assert (before["text"], after["text"]) == ("Is {this} ", " red?")
    assert decoded(image).tobytes() == IMAGE.tobytes()


def test_a_file_goes_as_it_is_and_a_url_is_left_to_the_engine():
    photo, url = encoded("JPEG"), "https://images.invalid/a.png"
    sent = [f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}", url]
    [parts] = prompts([{"x": [photo, url]}], "{x|image}")
    assert parts == [{"type": "image_url", "image_url": {"url": url}} for url in sent]
    [body] = bodies([{"x": url, "y": "Hi"}], "{y}{x|image}", endpoint="/v1/responses")
    assert body["input"][0]["content"] == [
        {"type": "input_text", "text": "Hi"},
        {"type": "input_image", "image_url": url, "detail": "auto"},
    ]


def test_a_photo_that_was_taken_on_its_side_arrives_upright():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    photo = PIL.Image.open(io.BytesIO(encoded("JPEG", IMAGE.convert("CMYK"), exif=exif)))
    [[part]] = prompts([{"x": photo}], "{x|image}")
    assert decoded(part).size == (1, 2)


def test_a_cell_that_is_not_marked_stays_text():
    cells = ["a.png", "file:///a.png", "https://images.invalid/a.png", "{x|image}"]
    assert prompts([{"x": cell} for cell in cells], "{x}") == cells
    with pytest.raises(ValueError, match=re.escape("write {x|image} in the prompt")):
        prompts([{"x": IMAGE}], "{x}")


def test_a_row_without_an_image_fails_alone():
    *empty, whole = bodies([{"x": x} for x in (None, "", [], "a.png")], "See {x|image}")
    assert [body[SKIP_FIELD] for body in empty] == ["The column 'x' has no image in this row."] * 3
    assert SKIP_FIELD not in whole


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("gone.png", "there is no file"),
        ("memory://gone.png", "memory://gone.png was not found"),
        (os.devnull, "there is no file"),
        (__file__, "is not a PNG, JPEG"),
        (7, "it holds int"),
        (encoded() + bytes(24 << 20), "larger than 24 MB"),
    ],
    ids=range(6),
)
def test_what_is_no_image_is_refused_with_its_place(cell, message):
    with pytest.raises(ValueError, match=rf"Row 1 \(counting from 0\), column 'x': .*{message}"):
        prompts([{"x": IMAGE}, {"x": cell}], "{x|image}")


def test_an_uploaded_table_opens_no_file_of_the_server_s():
    table = read_upload(TableFile(lambda: io.BytesIO(b"Photos\n\nx\na.png\n"), "t.csv"))
    with pytest.raises(ValueError, match="An uploaded table cannot have images"):
        prompts(table, "{x|image}")
