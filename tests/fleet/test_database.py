"""Migrations, locks and the clock, on SQLite and PostgreSQL."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from click.testing import CliRunner
from sqlalchemy import select, text, update
from sqlalchemy.exc import DBAPIError

from app.backends.models import Backend
from app.backends.repository import list_backends
from app.fleet import registry
from app.infra import schema
from app.infra.db import Base, Database
from app.ledger import leases, ledger
from tests.support.stack import chat_lines, clean_environment, wait_until
from workers.cli.service import api, migrate, worker

pytestmark = pytest.mark.both_stacks


@pytest.fixture
def blank(request, scaled_out, tmp_path):
    """The URL of a database without tables."""
    if scaled_out:
        return request.getfixturevalue("servers").postgres.new_database()
    return f"sqlite:///{tmp_path}/new.db"


def call(command, tmp_path, url):
    return CliRunner().invoke(command, ["--data-dir", str(tmp_path), "--database-url", url])


def test_the_migrations_give_the_schema_of_the_models(services):
    with services.db.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_two_processes_may_migrate_at_once(blank):
    # Each waits, with all imported, until both are told to go.
    code = "from app.infra import db, schema; d = db.Database(input()); print(); input()\n"
    code += "schema.migrate(d)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-uc", code]
    both = [subprocess.Popen(command, env=clean_environment(), **pipes) for _ in range(2)]
    for process in both:
        print(blank, file=process.stdin)
        process.stdout.readline()
    for process in both:
        print(file=process.stdin)
    assert [(process.communicate()[0], process.returncode) for process in both] == [("", 0)] * 2
    with closing(Database(blank)) as db:
        schema.require_current(db)


def test_an_older_database_is_refused_until_it_is_migrated_with_its_rows(blank, tmp_path):
    with closing(Database(blank)) as db:
        with db.engine.begin() as connection:
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(schema._SCRIPTS))
            command.upgrade(config, "0003")
            columns, values = "name, url, lease_token", "'a', 'http://a.invalid', 0"
            connection.execute(text(f"INSERT INTO backends ({columns}) VALUES ({values})"))
        assert "Run `slackwater migrate`" in call(api, tmp_path, blank).output
        assert call(migrate, tmp_path, blank).exit_code == 0
        with db.read() as session:
            assert [(b.name, b.takes_work) for b in list_backends(session)] == [("a", True)]


def test_the_holds_and_drains_of_a_release_can_be_ended_one_by_one(blank):
    with closing(Database(blank)) as db:
        with db.engine.begin() as connection:
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(schema._SCRIPTS))
            command.upgrade(config, "0006")
            for statement in (
                "UPDATE fleet SET held = true",
                "INSERT INTO backend_groups (name, url, held, draining, looked_up) "
                "VALUES ('pool', 'a', true, true, true)",
                "INSERT INTO backends (name, group_name, url, lease_token, held, draining) "
                "VALUES ('pool@1', 'pool', 'b', 0, true, true), ('c', NULL, 'c', 0, false, true)",
            ):
                connection.execute(text(statement))
        schema.migrate(db)
        with db.read() as session:
            stops = [sorted(backend.stops) for backend in list_backends(session)]
    assert stops == [["drain:group", "hold:all"], ["drain:own"]]


@pytest.mark.parametrize("part", [migrate, api, worker])
def test_a_newer_database_is_refused(services, tmp_path, part):
    with services.db.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    result = call(part, tmp_path, services.settings.database)
    assert (result.exit_code, "newer than this Slackwater" in result.output) == (1, True)


def test_a_reader_sees_one_moment(services):
    registry.register(services.db, "a=http://a.invalid")
    with services.db.read() as session:
        before = session.scalars(select(Backend.name)).all()
        registry.register(services.db, "b=http://b.invalid")
        assert session.scalars(select(Backend.name)).all() == before == ["a"]


def test_workers_that_start_together_register_one_backend(services):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: registry.register(services.db, "http://a.invalid"), range(4)))
        won = list(pool.map(lambda _: leases.acquire(services.db, "a.invalid"), range(4)))
    assert won.count(None) == 3


def test_a_machine_whose_clock_is_ahead_cannot_take_a_lease(services, monkeypatch):
    registry.register(services.db, "a=http://a.invalid")
    lease = leases.acquire(services.db, "a", seconds=600)
    tomorrow = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    leases.revoke_expired(services.db)
    assert leases.acquire(services.db, "a") is None
    leases.renew(services.db, lease)


def test_backends_that_claim_at_once_never_share_a_request(rig, services):
    def take_all(name):
        lease, taken = leases.acquire(services.db, name, seconds=600), []
        [batch] = ledger.open_batches(services.db, name, ["test-model"])
        while claims := ledger.claim(services, lease, batch, 7):
            taken += [claim.position for claim in claims]
        return taken

    for name in "bcd":
        rig.add_backend(name=name)
    rig.start(chat_lines(200))
    with ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(take_all, "abcd"))
    assert sorted(position for share in shares for position in share) == list(range(200))


@pytest.mark.scaled_out
def test_a_writer_that_is_frozen_loses_its_locks_and_a_reader_is_left_alone(services):
    db = services.db
    registry.register(db, "a=http://a.invalid")
    leases.acquire(db, "a", seconds=-1)
    with db.read() as reader:
        reader.scalar(select(Backend.name))
        with pytest.raises(DBAPIError), db.write() as frozen:
            frozen.execute(update(Backend).values(url="never saved"))
            leases.revoke_expired(db)
            assert db.end_stalled_writers(600) == 0
            assert wait_until(lambda: db.end_stalled_writers(0.05)) == 1
            assert leases.acquire(db, "a").backend.url == "http://a.invalid"
        assert reader.scalar(select(Backend.name)) == "a"
