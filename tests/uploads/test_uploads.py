import base64
import hashlib
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from sqlalchemy import select, update

from app.files import uploads
from app.files.models import File, Upload
from app.http.errors import Conflict
from tests.support.rig import stored_objects

pytestmark = pytest.mark.both_stacks
CONTENT = b"first second"


def start(client, size=12, **options):
    return client.uploads.create(
        bytes=size, filename="in.jsonl", mime_type="text/plain", purpose="batch", **options
    ).id


def send(client, upload_id, *parts):
    return [client.uploads.parts.create(upload_id, data=part).id for part in parts]


def stored(services, folder):
    return [key for key in stored_objects(services) if key.startswith(f"{folder}/")]


def let_time_pass(services, seconds):
    with services.db.write() as session:
        session.execute(update(Upload).values(expires_at=Upload.expires_at - seconds))


def test_the_openai_clients_own_helper(client, services, tmp_path):
    content = bytes(range(256)) * 20_000
    (path := tmp_path / "in.bin").write_bytes(content)
    upload = client.uploads.upload_file_chunked(
        file=path,
        mime_type="text/plain",
        purpose="batch",
        part_size=2_000_000,
        md5=hashlib.md5(content).hexdigest(),
    )
    assert (upload.status, upload.file.filename) == ("completed", "in.bin")
    assert client.files.content(upload.file.id).read() == content
    assert stored(services, "uploads") == []


def test_parts_in_any_order_at_once_and_some_unused(client):
    upload_id = start(client, expires_after={"anchor": "created_at", "seconds": 7200})
    with ThreadPoolExecutor(3) as pool:
        parts = pool.map(lambda p: send(client, upload_id, p)[0], [b"second", b"lost", b"first "])
        second, _, first = parts
    md5 = base64.b64encode(hashlib.md5(CONTENT).digest()).decode()
    file = client.uploads.complete(upload_id, part_ids=[first, second], md5=md5).file
    assert client.files.content(file.id).read() == CONTENT
    assert file.expires_at - file.created_at == 7200


def test_a_refused_completion_can_be_put_right(client, services):
    upload_id = start(client)
    first, second = send(client, upload_id, b"first ", b"second")
    [foreign] = send(client, start(client), b"second")
    for code, options in (
        ("size_mismatch", {"part_ids": [first]}),
        ("invalid_part", {"part_ids": [first, first]}),
        ("invalid_part", {"part_ids": [first, foreign]}),
        (
            "checksum_mismatch",
            {"part_ids": [second, first], "md5": hashlib.md5(CONTENT).hexdigest()},
        ),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            client.uploads.complete(upload_id, **options)
        assert refusal.value.code == code
    assert stored(services, "files") == []
    assert client.uploads.complete(upload_id, part_ids=[first, second]).file.bytes == 12


def test_a_repeated_completion_gives_the_same_file(client):
    upload_id = start(client)
    parts = send(client, upload_id, b"first ", b"second")
    done = client.uploads.complete(upload_id, part_ids=parts)
    assert client.uploads.complete(upload_id, part_ids=parts) == done
    with pytest.raises(openai.ConflictError, match="already completed"):
        client.uploads.complete(upload_id, part_ids=parts[::-1])
    with pytest.raises(openai.ConflictError):
        client.uploads.cancel(upload_id)


@pytest.mark.parametrize("overtaken", ["before joining", "after joining"])
def test_two_completions_at_once_make_one_file(client, services, monkeypatch, overtaken):
    upload_id = start(client)
    parts = send(client, upload_id, CONTENT)
    join, rival = uploads._join, []

    def overtake(*arguments):
        monkeypatch.setattr(uploads, "_join", join)
        if overtaken == "after joining":
            join(*arguments)
        rival.append(client.uploads.complete(upload_id, part_ids=parts))
        if overtaken == "before joining":
            join(*arguments)

    monkeypatch.setattr(uploads, "_join", overtake)
    assert [client.uploads.complete(upload_id, part_ids=parts)] == rival
    with services.db.read() as session:
        assert session.scalars(select(File.id)).all() == [rival[0].file.id]
    assert len(stored(services, "files")) == 1


@pytest.mark.parametrize("size", [10, 12_000_000])
def test_cancel_removes_the_parts_and_one_on_its_way(client, services, size):
    upload_id = start(client)
    send(client, upload_id, b"first ")
    late = uploads.IncomingPart(services, "default", upload_id)
    late.writer.write(bytes(size))
    for _ in range(2):
        assert client.uploads.cancel(upload_id).status == "cancelled"
    with pytest.raises(Conflict, match="already cancelled"):
        late.keep()
    late.close()
    assert stored(services, "uploads") == []


def test_an_upload_lives_an_hour_from_its_last_part(client, services):
    upload_id = start(client)
    for _ in range(2):
        let_time_pass(services, 3000)
        uploads.expire(services)
        parts = send(client, upload_id, CONTENT)
    let_time_pass(services, 3700)
    with pytest.raises(openai.ConflictError, match="expired"):
        client.uploads.complete(upload_id, part_ids=parts)
    uploads.expire(services)
    assert stored(services, "uploads") == []
    let_time_pass(services, 86400)
    uploads.expire(services)
    with pytest.raises(openai.NotFoundError):
        client.uploads.cancel(upload_id)


def test_limits(client, services, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_PART_BYTES", 10)
    upload_id = start(client, size=4)
    send(client, upload_id, bytes(10))
    for call, cause in (
        (lambda: start(client, size=10**30), "larger than the limit"),
        (lambda: send(client, upload_id, bytes(11)), "limit of 10 bytes"),
        (lambda: send(client, upload_id, bytes(10)), "4 bytes announced"),
    ):
        with pytest.raises(openai.APIStatusError, match=cause) as refusal:
            call()
        assert refusal.value.status_code == 413
    assert len(stored(services, "uploads")) == 1


def test_an_idempotency_key_names_one_upload(client):
    headers = {"Idempotency-Key": "once"}
    assert start(client, extra_headers=headers) == start(client, extra_headers=headers)
    with pytest.raises(openai.ConflictError):
        start(client, size=13, extra_headers=headers)


def test_open_uploads_count_against_the_quota(client, http):
    key = http.post(
        "/slackwater/v1/keys",
        json={"name": "first", "operator": True, "quotas": {"stored_bytes": 20}},
    )
    limited = client.with_options(api_key=key.json()["secret"])
    upload_id = start(limited)
    with pytest.raises(openai.PermissionDeniedError, match="quota"):
        start(limited)
    limited.uploads.cancel(upload_id)
    assert start(limited)
