"""Once a batch or its files have gone, none of its text is left anywhere."""

import json

import pytest
from sqlalchemy import select, text, update

from app.files.models import File
from app.infra import schema
from app.infra.db import Base
from app.ledger.models import Batch
from tests.support.policy import chat_line, ok

pytestmark = pytest.mark.both_stacks

SECRET = "the-secret-text"


def places_with_secret(rig):
    with rig.services.db.read() as session:
        places = {
            table.name: repr(session.execute(select(table)).all()).encode()
            for table in Base.metadata.sorted_tables
        }
    # Closing a database's file here drops this process's locks on it, which no other needs.
    files = (path for path in rig.services.settings.data_dir.iterdir() if path.is_file())
    places |= rig.stored() | {path.name: path.read_bytes() for path in files}
    return {name for name, content in places.items() if SECRET.encode() in content}


def refused_by_the_engine(rig):
    batch_id = rig.start([chat_line(n, SECRET) | {"custom_id": f"{SECRET}-{n}"} for n in range(2)])
    for claim, word in zip(rig.claim(), ("Bad", "Worse"), strict=True):
        rig.answer([claim], 400, error={"message": f"{word} input: {SECRET}"})
    rig.work()
    return batch_id


def with_a_bad_line(rig):
    return rig.start(f'{SECRET}\n{{"custom_id": "a", "url": "{SECRET}", "body": {{}}}}'.encode())


def expire_files(rig, _=None):
    with rig.services.db.write() as session:
        session.execute(update(File).values(expires_at=1))


def delete_files(rig, _):
    for file in ok(rig.http.get("/v1/files"))["data"]:
        ok(rig.http.delete(f"/v1/files/{file['id']}"))


def delete_batch(rig, batch_id):
    ok(rig.http.delete(f"/slackwater/v1/batches/{batch_id}?with_input=true"))


@pytest.mark.parametrize("remove", [expire_files, delete_files, delete_batch])
@pytest.mark.parametrize("make", [refused_by_the_engine, with_a_bad_line])
def test_no_copy_is_left(rig, make, remove):
    batch_id = make(rig)
    assert SECRET in json.dumps(rig.batch(batch_id)) and "batches" in places_with_secret(rig)
    remove(rig, batch_id)
    rig.work()
    assert places_with_secret(rig) == set()


def test_codes_counts_and_lines_stay(rig):
    failed, invalid = refused_by_the_engine(rig), with_a_bad_line(rig)
    expire_files(rig)
    rig.work()
    [group] = rig.batch(failed)["slackwater"]["common_errors"]
    assert (group["code"], group["count"]) == ("http_400", 2)
    assert [problem["line"] for problem in rig.batch(invalid)["errors"]["data"]] == [1, 2]


def test_an_upgrade_erases_what_an_earlier_release_kept(rig, services, monkeypatch):
    kept = refused_by_the_engine(rig)
    groups = rig.batch(kept)["slackwater"]["common_errors"]
    expire_files(rig)
    rig.work()
    with services.db.write() as session:
        session.execute(update(Batch).values(error_groups=groups))
        session.execute(text("DROP TABLE conversions"))
        session.execute(text("ALTER TABLE batches RENAME needs_pruning TO untidy"))
        session.execute(text("UPDATE alembic_version SET version_num = '0011'"))
    # The later migrations have not been undone.
    upgrade = schema.command.upgrade
    monkeypatch.setattr(schema.command, "upgrade", lambda config, _: upgrade(config, "0012"))
    schema.migrate(services.db)
    with services.db.write() as session:
        session.execute(text("ALTER TABLE batches RENAME untidy TO needs_pruning"))
    rig.work()
    assert places_with_secret(rig) == set()


class TestTables:
    @pytest.fixture
    def table(self, rig):
        files = {"file": ("rows.csv", f"id,text\n1,{SECRET}\n".encode())}
        return ok(rig.http.post("/v1/files", files=files, data={"purpose": "batch"}))["id"]

    def convert(self, rig, table):
        return ok(rig.http.post("/dashboard/table", json={"file_id": table, "prompt": "{text}"}))

    def run(self, rig, table):
        rig.add_backend()
        wanted = {"input_file_id": self.convert(rig, table)["file_id"]}
        batch = ok(rig.http.post("/v1/batches", json=wanted))
        rig.work()
        rig.answer(rig.claim())
        rig.work()
        return batch

    def test_the_table_goes_with_the_input_and_so_does_a_prompt_that_was_not_run(self, rig, table):
        self.convert(rig, table)
        delete_batch(rig, self.run(rig, table)["id"])
        assert ok(rig.http.get("/v1/files"))["data"] == []
        rig.work()
        assert places_with_secret(rig) == set()

    def test_it_stays_while_another_batch_has_it_and_goes_even_after_its_requests(self, rig, table):
        first, second = self.run(rig, table), self.run(rig, table)
        delete_batch(rig, first["id"])
        ok(rig.http.get(f"/v1/files/{table}"))
        assert rig.http.get(f"/v1/files/{first['input_file_id']}").status_code == 404
        ok(rig.http.delete(f"/v1/files/{second['input_file_id']}"))
        delete_batch(rig, second["id"])
        assert ok(rig.http.get("/v1/files"))["data"] == []
