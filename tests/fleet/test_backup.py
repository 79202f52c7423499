"""The backup steps of docs/operations.md, on a service that goes on working meanwhile."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import replace

import obstore
import pytest
from fastapi.testclient import TestClient
from sqlalchemy import update

from app.backends.models import Backend
from app.infra.services import Services
from app.main import create_app
from tests.support.rig import Rig
from tests.support.stack import chat_lines


class Embedded:
    def __init__(self, settings, folder):
        self._from, self.restored = settings, replace(settings, data_dir=folder)
        folder.mkdir()

    def save_database(self):
        with closing(sqlite3.connect(self._from.sqlite_file)) as db:
            db.execute("VACUUM INTO ?", [str(self.restored.sqlite_file)])

    def save_files(self):
        shutil.copytree(self._from.data_dir / "store", self.restored.data_dir / "store")


class ScaledOut:
    def __init__(self, settings, servers):
        self._from, self._s3 = settings, servers.s3
        database, storage = servers.postgres.new_database(), servers.s3.new_folder()
        self.restored = replace(settings, database_url=database, storage_url=storage)

    def save_database(self):
        from tests.support.servers import find_program

        dump = [find_program("pg_dump"), "--format=custom", self._from.database_url]
        restore = [find_program("pg_restore"), "--no-owner", "--dbname", self.restored.database_url]
        subprocess.run(restore, input=subprocess.check_output(dump), check=True)

    def save_files(self):
        old, new = (self._s3.store(place.storage_url) for place in (self._from, self.restored))
        for key in self._s3.keys(self._from.storage_url):
            obstore.put(new, key, bytes(obstore.get(old, key).bytes()))


@pytest.mark.both_stacks
def test_a_restored_service_has_its_results_and_finishes_its_batches(
    rig, settings, scaled_out, tmp_path, request
):
    if scaled_out:
        backup = ScaledOut(settings, request.getfixturevalue("servers"))
    else:
        backup = Embedded(settings, tmp_path / "backup")
    done = rig.start(chat_lines(2))
    rig.answer(rig.claim())
    running = rig.start(chat_lines(6))
    claims = rig.claim(4)
    rig.answer(claims[:2], answered="before")
    unread = rig.create(chat_lines(3))

    backup.save_database()
    rig.answer(claims[2:], answered="between")
    rig.work()
    rig.answer(rig.claim(), answered="between")
    rig.work()
    assert rig.batch(running)["status"] == rig.batch(unread)["status"] == "completed"
    backup.save_files()

    with closing(Services.open(backup.restored)) as services:
        with services.db.write() as session:
            session.execute(update(Backend).values(lease_expires_at=0))
        http = TestClient(create_app(services), "http://127.0.0.1", client=("127.0.0.1", 1))
        restored = Rig(services, http)
        fresh = restored.start(chat_lines(1))
        restored.answer(restored.claim(), answered="after")
        restored.work()

        def answers(batch_id):
            lines = restored.lines(restored.batch(batch_id)["output_file_id"])
            return [line["response"]["body"].get("answered") for line in lines]

        assert restored.batch(done) == rig.batch(done)
        assert answers(done) == [None] * 2
        assert answers(running) == ["before"] * 2 + ["after"] * 4
        assert (answers(unread), answers(fresh)) == (["after"] * 3, ["after"])
