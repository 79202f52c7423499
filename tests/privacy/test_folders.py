"""What other users of the machine can open, in folders that were there before the service."""

import os
import stat
from contextlib import closing
from dataclasses import replace

import pytest
from click import ClickException

from app.infra.schema import migrate
from app.infra.services import Services
from app.infra.sockets import private_socket
from app.settings import Settings
from tests.support.users import NOBODY, require_root
from workers.cli.startup import prepared


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def open_to_others(folder):
    return sorted(path.name for path in folder.iterdir() if mode(path) & 0o077)


def test_folders_that_were_made_beforehand_are_closed(tmp_path):
    data, store = tmp_path / "data", tmp_path / "store"
    for folder in (data, store):
        folder.mkdir()
    with closing(Services.open(Settings(data, storage_url=str(store)))) as services:
        services.storage.put("results/a/1", b"An answer")
        assert (mode(data), mode(store), mode(store / "results/a/1")) == (0o700, 0o700, 0o600)


@pytest.mark.parametrize("kind", ["tmp", "home", "in use"])
def test_a_shared_folder_keeps_its_mode_and_all_of_ours_in_it_is_closed(
    tmp_path, monkeypatch, kind
):
    tmp_path.chmod(before := 0o1777 if kind == "tmp" else 0o755)
    if kind == "home":
        monkeypatch.setenv("HOME", str(tmp_path))
    others = ["notes.txt"] * (kind == "in use")
    for name in others:
        (tmp_path / name).touch()
    with closing(Services.open(Settings(tmp_path, storage_url=str(tmp_path)))) as services:
        migrate(services.db)
        with services.db.read() as session:
            session.connection()
        services.broker._celery.send_task("notify")
        services.storage.writer("files/a/content").write(bytes(11 * 1024**2))
        names = {path.name for path in tmp_path.iterdir()}
        assert {"files", "slackwater.db", "slackwater.db-wal", "wake-ups.db"} <= names
        assert (mode(tmp_path), open_to_others(tmp_path)) == (before, others)


def test_what_an_earlier_release_left_open_is_closed(services, tmp_path):
    data = services.settings.data_dir
    with services.db.read() as session:
        session.connection()
    services.storage.put("results/a/1", b"An answer")
    for name in ("redis.log", "notes.txt", "store/notes.txt"):
        (data / name).touch()
    for path in (data, *data.rglob("*")):
        path.chmod(0o755)
    Services.open(services.settings).close()
    assert open_to_others(data) == open_to_others(data / "store") == ["notes.txt"]


def test_a_database_outside_the_data_folder_is_closed(settings, tmp_path):
    (file := tmp_path / "elsewhere.db").touch()
    Services.open(replace(settings, database_url=f"sqlite:///{file}")).close()
    assert mode(file) == 0o600


def test_no_socket_is_put_where_another_user_could_take_its_name(tmp_path_factory):
    (shared := tmp_path_factory.mktemp("s")).chmod(0o1777)
    assert mode(private_socket(shared, "redis").parent) == 0o700


@pytest.mark.faults
@pytest.mark.parametrize("name", ["slackwater.db", "slackwater.db-wal", "store"])
def test_what_another_user_has_put_in_a_shared_folder_is_not_used(tmp_path, name):
    require_root()
    tmp_path.chmod(0o1777)
    (tmp_path / name).touch()
    os.chown(tmp_path / name, NOBODY, -1)
    with pytest.raises(PermissionError, match="belongs to another user"):
        Services.open(Settings(tmp_path))


@pytest.mark.faults
def test_the_service_does_not_start_in_a_folder_that_another_user_has_put_there(tmp_path):
    require_root()
    tmp_path.chmod(0o1777)
    settings = Settings(tmp_path / "data")
    settings.data_dir.mkdir()
    os.chown(settings.data_dir, NOBODY, -1)
    with pytest.raises(ClickException, match="belongs to another"), prepared(settings, [], None):
        pass
