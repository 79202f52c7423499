"""The file store behaves the same in a folder and in a bucket."""

import random

import pytest
from click.testing import CliRunner

from tests.support.stack import chat_lines
from workers.cli.service import migrate

pytestmark = pytest.mark.both_stacks


def write(storage, key, chunks):
    writer = storage.writer(key)
    for chunk in chunks:
        writer.write(chunk)
    return writer.finish()


def test_an_object_of_several_parts_is_read_back_in_every_way(services):
    storage, content = services.storage, random.Random(0).randbytes(11 * 1024**2)
    chunks = (content[at : at + 70_001] for at in range(0, len(content), 70_001))
    assert write(storage, "a/big", chunks) == storage.size("a/big") == len(content)
    assert b"".join(storage.stream("a/big")) == content
    assert b"".join(storage.stream("a/big", 5, 9)) == content[5:9]
    assert storage.read_spans("a/big", [(6_000_000, 3), (1, 2)]) == [
        content[6_000_000:6_000_003],
        content[1:3],
    ]
    with storage.open("a/big") as file:
        file.seek(-4, 2)
        assert (file.read(), file.read()) == (content[-4:], b"")


def test_an_empty_object_exists(services):
    assert write(services.storage, "a/empty", []) == 0
    assert list(services.storage.stream("a/empty")) == []


@pytest.mark.parametrize("megabytes", [0, 6])
def test_a_write_that_fails_leaves_no_object(services, megabytes):
    def chunks():
        yield bytes(megabytes * 1024**2 + 1)
        raise KeyError

    with pytest.raises(KeyError):
        write(services.storage, "a/cut", chunks())
    with pytest.raises(FileNotFoundError):
        services.storage.size("a/cut")


def test_deleting_a_folder_spares_one_whose_name_begins_the_same(services):
    storage = services.storage
    for key in ("a/1/x", "a/1/y/z", "a/10/x"):
        storage.put(key, b"kept")
    for _ in range(2):
        storage.delete_folder("a/1")
        storage.delete("a/1/x")
    assert storage.read_spans("a/10/x", [(0, 4)]) == [b"kept"]
    for key in ("a/1/x", "a/1/y/z"):
        with pytest.raises(FileNotFoundError):
            storage.read_spans(key, [(0, 1)])


@pytest.mark.scaled_out
@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "Cannot use --storage-url"),
        ({"SLACKWATER_STORAGE_URL": "s3://no-such-bucket"}, "Cannot use --storage-url"),
    ],
)
def test_a_bucket_that_cannot_be_used_is_found_at_the_start(settings, mistake, said):
    result = CliRunner().invoke(migrate, ["--data-dir", str(settings.data_dir)], env=mistake)
    assert (result.exit_code, said in result.output) == (1, True), result.output


@pytest.mark.scaled_out
def test_a_result_file_stays_within_the_parts_that_s3_takes(rig, services, monkeypatch):
    """With two parts in place of 10,000, so that 12 MB are too much for the smallest."""
    monkeypatch.setattr("app.infra.storage._MOST_PARTS", 2)
    monkeypatch.setattr(services.storage, "_largest_bytes", 0)
    batch_id = rig.start(chat_lines(12))
    rig.answer(rig.claim(), choices=[{"text": "x" * 1024**2}])
    rig.work()
    file_id = rig.batch(batch_id)["output_file_id"]
    assert len(rig.lines(file_id)) == 12
    # An object's tag ends with the number of its parts.
    assert services.storage._store.head(f"files/{file_id}/content")["e_tag"].endswith('-2"')
