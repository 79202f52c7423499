import json
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_network

import click
import pytest
from click.testing import CliRunner
from sqlalchemy import text

from app.backends.addresses import parse_address
from app.backends.repository import api_key, list_backends
from app.infra.db import Database
from app.infra.schema import migrate as upgrade
from app.infra.schema import require_current
from workers.cli.backends import backends
from workers.cli.options import job_options, service_options, take_settings
from workers.cli.service import api, gateway, listen, migrate, serve


def call(command, *words, **env):
    return CliRunner().invoke(command, [str(word) for word in words], env=env)


def test_several_may_migrate_a_new_database_at_once(tmp_path):
    databases = [Database(f"sqlite:///{tmp_path}/new.db") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(upgrade, databases))
    require_current(databases[0])
    with databases[0].read() as session:
        assert session.scalar(text("PRAGMA foreign_keys")) == 1


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--database-url", "nonsense"),
        ("--database-url", "mysql://x.invalid/y"),
        ("--database-url", "sqlite://"),
        ("--database-url", "postgresql://x.invalid:port/y"),
        ("--storage-url", "ftp://x/y"),
        ("--redis-url", "localhost"),
    ],
)
def test_a_bad_url_is_explained(tmp_path, flag, value):
    result = call(migrate, "--data-dir", tmp_path, flag, value)
    assert isinstance(result.exception, SystemExit)
    assert flag in result.output


def test_a_port_that_is_taken_is_explained(settings):
    with listen("127.0.0.1", 0) as taken:
        result = call(api, "--data-dir", settings.data_dir, "--port", taken.getsockname()[1])
    assert "Address already in use" in result.output


def test_each_setting_is_a_flag_and_a_variable(tmp_path):
    seen = []
    command = click.command()(service_options(job_options(lambda settings: seen.append(settings))))
    (tmp_path / "key").write_text("secret\n")
    call(
        command,
        *("--max-requests", 5),
        SLACKWATER_MAX_REQUESTS="6",
        SLACKWATER_ALIAS="a=b, c=d",
        SLACKWATER_WEBHOOK_ALLOW="10.0.0.0/8",
        SLACKWATER_OPERATOR_KEY_FILE=str(tmp_path / "key"),
    )
    [settings] = seen
    assert (settings.max_requests, settings.model_aliases) == (5, {"a": "b", "c": "d"})
    assert settings.webhook_allowed_networks == (ip_network("10.0.0.0/8"),)
    assert settings.operator_key == "secret"
    assert "secret" not in repr(settings)


@pytest.mark.parametrize("command", [serve, api, gateway])
def test_each_process_that_takes_flex_requests_can_be_told_its_address(command):
    with command.make_context(command.name, ["--advertised-host", "pod-1"]) as context:
        assert take_settings(context.params).advertised_host == "pod-1"


@pytest.mark.parametrize(
    ("address", "parsed"),
    [
        ("http://gpu:8000", ("gpu:8000", "http://gpu:8000")),
        ("http://gpu:8000/v1/", ("gpu:8000", "http://gpu:8000")),
        ("big=https://gpu/llm/v1", ("big", "https://gpu/llm")),
    ],
)
def test_addresses(address, parsed):
    assert parse_address(address) == parsed


@pytest.mark.parametrize("address", ["gpu:8000", "http://", "http://gpu:x", "http://me:pw@gpu"])
def test_bad_addresses(address):
    with pytest.raises(ValueError, match=r"URL|Port"):
        parse_address(address)


def test_backends_are_added_changed_and_removed(services, tmp_path):
    def run(*words):
        return call(backends, *words, "--data-dir", services.settings.data_dir)

    def listed():
        return [
            (backend["name"], backend["url"])
            for backend in json.loads(run("--json").output)["data"]
        ]

    (tmp_path / "key").write_text("secret")
    run("add", "http://one.invalid")
    run("add", "a=http://one.invalid/v1", "--key", f"file:{tmp_path}/key")
    run("add", "http://one.invalid")
    run("add", "b=http://two.invalid")
    assert listed() == [("a", "http://one.invalid"), ("b", "http://two.invalid")]
    with services.db.read() as session:
        assert api_key(list_backends(session)[0]) == "secret"
    assert "already the backend 'a'" in run("add", "b=http://one.invalid").output
    assert "never the key itself" in run("add", "http://x.invalid", "--key", "sk-1").output
    assert [run("remove", "a").exit_code for _ in range(2)] == [0, 1]
    assert listed() == [("b", "http://two.invalid")]


@pytest.mark.parametrize("words", [(), ("drain", "a"), ("remove", "a")])
def test_backends_makes_no_database_in_the_wrong_folder(tmp_path, words):
    result = call(backends, *words, "--data-dir", tmp_path)
    assert ("No service keeps its data" in result.output, list(tmp_path.iterdir())) == (True, [])
