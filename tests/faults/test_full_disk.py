"""On a full disk, people can still fetch and delete their files."""

import shutil
from dataclasses import replace

import pytest

from tests.faults.volume import Volume

pytestmark = pytest.mark.faults


@pytest.fixture
def volume(tmp_path):
    with Volume(tmp_path / "volume") as mounted:
        yield mounted


@pytest.fixture
def settings(settings, volume):
    return replace(settings, data_dir=shutil.copytree(settings.data_dir, volume.path / "data"))


def test_a_full_disk_shows_and_allows_downloads_and_deletes(http, volume):
    def upload():
        return http.post("/v1/files", files={"file": content}, data={"purpose": "batch"})

    content = b"x" * 4 * 1024**2
    file = f"/v1/files/{upload().json()['id']}"
    volume.fill()
    assert (upload().status_code, http.get("/readyz").status_code) == (503, 503)
    assert http.get(f"{file}/content").content == content
    assert http.delete(file).json()["deleted"]
    assert (http.get(file).status_code, http.get("/readyz").status_code) == (404, 200)
