import gc
import os
import shutil
import signal
import urllib.request

import pytest
from fastapi.testclient import TestClient

from app.infra.db import Database
from app.infra.schema import migrate
from app.infra.services import Services
from app.main import create_app
from app.settings import Settings
from tests.support.stack import settings_for


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # With the default of 700, an eighth of the tests' CPU time goes to the collector.
    gc.set_threshold(10_000)


def pytest_collection_modifyitems(items):
    """Files that start the service mostly wait, so they come early, among those that compute."""
    modules = dict.fromkeys(item.module for item in items)
    places = {module: n / 2 if hasattr(module, "Stack") else n for n, module in enumerate(modules)}
    items.sort(key=lambda item: (places[item.module], item.path))


@pytest.fixture(scope="module", autouse=True)
def _frozen_imports():
    """Full collections skip what has been imported. A dispatcher undoes this as it ends."""
    gc.collect(1)
    gc.freeze()


@pytest.fixture(scope="session")
def empty_data_dir(tmp_path_factory):
    """Migrated once, to be copied."""
    folder = tmp_path_factory.mktemp("empty")
    db = Database(Settings(data_dir=folder).database)
    migrate(db)
    db.close()
    return folder


@pytest.fixture(scope="session")
def servers():
    """PostgreSQL, Redis and S3, shared by the tests that are marked `scaled_out`."""
    # Imported late, since psycopg takes long to load.
    from tests.support.servers import Servers

    with Servers() as running:
        yield running


@pytest.fixture(scope="session")
def empty_database(servers):
    """The name of one that was migrated, to be copied."""
    db = Database(servers.postgres.new_database())
    migrate(db)
    db.close()
    return db.engine.url.database


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker
    if "scaled_out" in metafunc.fixturenames and (marked("both_stacks") or marked("scaled_out")):
        stacks = [pytest.param(True, id="scaled_out", marks=pytest.mark.scaled_out)]
        if not marked("scaled_out"):
            stacks.insert(0, pytest.param(False, id="embedded"))
        metafunc.parametrize("scaled_out", stacks, indirect=True, scope="module")


@pytest.fixture(scope="module")
def scaled_out(request):
    """Whether this run of the test is on PostgreSQL, Redis and S3."""
    return getattr(request, "param", False)


@pytest.fixture
def state(request, scaled_out, monkeypatch):
    """The variables that put a service on this run's stack: `Stack(..., env=state)`."""
    if not scaled_out:
        yield {}
        return
    servers = request.getfixturevalue("servers")
    variables = servers.new_state(request.getfixturevalue("empty_database"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    yield variables
    servers.postgres.drop_database(variables["SLACKWATER_DATABASE_URL"])


@pytest.fixture
def settings(tmp_path, empty_data_dir, state):
    """Override this fixture to change a setting: `dataclasses.replace(settings, ...)`."""
    return settings_for(shutil.copytree(empty_data_dir, tmp_path / "data"), state)


@pytest.fixture
def services(settings):
    """A real, empty database and file store. No worker is listening."""
    opened = Services.open(settings)
    yield opened
    opened.close()


@pytest.fixture
def http(services):
    """The job API in this process, as a caller on this machine sees it."""
    with TestClient(create_app(services), "http://127.0.0.1", client=("127.0.0.1", 1)) as client:
        yield client


def _real_server(variable):
    url = os.environ.get(variable)
    if not url:
        pytest.fail(f"{variable} is not set: start a server with scripts/real-vllm", pytrace=False)
    try:
        urllib.request.urlopen(f"{url}/health", timeout=30).close()
    except OSError as error:
        pytest.fail(f"No vLLM answers at {variable}={url}: {error}", pytrace=False)
    return url


@pytest.fixture(scope="session")
def vllm_url():
    return _real_server("TEST_VLLM_URL")


@pytest.fixture(scope="session")
def vllm_embed_url():
    return _real_server("TEST_VLLM_EMBED_URL")


@pytest.fixture(scope="session")
def vllm_rerank_url():
    return _real_server("TEST_VLLM_RERANK_URL")


def pytest_make_parametrize_id(val, argname):
    """Archives hold the time of day, and the test processes have to agree on every test's name."""
    return argname if isinstance(val, bytes) else None
