"""The real `serve`, as another user of its machine finds it."""

import http.client
import json
import os
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.engine import SimEngine
from tests.support.servers import Redis
from tests.support.stack import Stack, chat_lines, descendants
from tests.support.users import socket_of_nobody

pytestmark = pytest.mark.faults

CHAT = chat_lines(1)[0]["body"]


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    (folder / "stack").mkdir()
    (folder / "stack" / "notes.txt").touch()
    umask = os.umask(0)
    with SimEngine() as engine, Redis(flags=["--requirepass", "hush-hush"]) as redis:
        url = f"redis://:hush-hush@127.0.0.1:{redis.port}?db=2"
        with Stack(folder, engine.url, "--redis-url", url, gateway=True, forked=False) as running:
            os.umask(umask)
            running.wait(running.submit(chat_lines(1)))
            yield running


def call_as_nobody(url, method, path, headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    with socket_of_nobody() as connection.sock:
        connection.sock.connect((connection.host, connection.port))
        connection.request(method, path, json.dumps(CHAT) if method == "POST" else None, headers)
        reply = connection.getresponse()
        return reply.status, json.load(reply).get("error", {}).get("code")


def test_without_keys_only_the_user_who_started_it_is_served(stack):
    reads = ["/", "/metrics", "/v1/files", "/v1/batches", "/v1/models", "/dashboard/batches"]
    calls = [(stack.url, "GET", path) for path in reads] + [
        (stack.url, "POST", "/v1/chat/completions"),
        (stack.gateway_url, "POST", "/v1/chat/completions"),
        (stack.gateway_url, "POST", "/tokenize"),
        (stack.gateway_url, "GET", "/v1/models"),
    ]
    for url, method, path in calls:
        ours = stack.http.request(method, url + path, json=CHAT if method == "POST" else None)
        assert ours.status_code == 200, path
        for headers in ({}, {"X-Forwarded-For": "127.0.0.1"}):
            assert call_as_nobody(url, method, path, headers) == (403, "foreign_request"), path


def test_a_proxy_of_our_own_does_not_let_others_in(stack):
    for url in (stack.url, stack.gateway_url):
        for headers in ({"X-Forwarded-For": "127.0.0.1"}, {"Forwarded": "for=192.0.2.1"}):
            assert stack.http.get(f"{url}/v1/models", headers=headers).status_code == 403


def test_nothing_in_its_folder_is_open_to_others(stack):
    stack.openai.chat.completions.create(**CHAT)
    entries = list(stack.settings.data_dir.iterdir())
    assert any(path.name == "slackwater.db" for path in entries)
    assert [path.name for path in entries if path.stat().st_mode & 0o077] == ["notes.txt"]


def test_no_command_line_shows_a_password(stack):
    for pid in (stack.process.pid, *descendants(stack.process.pid)):
        assert b"redis://:*********@127" in Path(f"/proc/{pid}/cmdline").read_bytes()
