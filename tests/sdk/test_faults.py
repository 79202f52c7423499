"""The SDK when the network or the service lets it down."""

import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from slackwater import SlackwaterError, get_batch, submit_batch
from slackwater._http import connection as _connection
from slackwater._jobs import upload
from tests.sdk.relay import Relay
from tests.support.stack import free_port, wait_until


def first_of_each():
    """Breaks the reply to each call once."""
    seen = set()

    def breaks(call):
        new = call not in seen
        seen.add(call)
        return new

    return breaks


@pytest.mark.parametrize("part_bytes", [1000, 1 << 20], ids=["in parts", "whole"])
def test_lost_replies_double_nothing_and_lose_nothing(stack, monkeypatch, part_bytes):
    def ids(page):
        return {item.id for item in page}

    monkeypatch.setattr(upload, "PART_BYTES", part_bytes)
    files, batches = ids(stack.openai.files.list(purpose="batch")), ids(stack.openai.batches.list())
    prompts = ["poison", *(f"word {n}" for n in range(30))]

    with Relay(stack.url, first_of_each()) as relay:
        job = submit_batch(prompts, base_url=relay.url, max_tokens=1)
        assert [result.custom_id for result in job.results()] == [str(n) for n in range(31)]
        job.wait()
        retry = job.retry()

    calls = [call for call, _ in relay.requests]
    assert calls.count("POST /v1/batches") == 2
    assert any(call.endswith("/parts") for call in calls) == (part_bytes == 1000)
    assert ids(stack.openai.batches.list()) - batches == {job.id, retry.id}
    assert len(ids(stack.openai.files.list(purpose="batch")) - files) == 1


def test_a_wait_outlasts_a_restart_of_the_service(stack, engine):
    engine.hang = True
    job = submit_batch(["one", "two"], max_tokens=1)
    wait_until(lambda: engine.open)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(job.wait, timeout=100)
        stack.stop()
        try:
            with pytest.raises(TimeoutError, match="Cannot reach"):
                job.wait(timeout=0.2)
        finally:
            engine.hang = False
            stack.start()
        assert waiting.result().completed == 2


def test_a_service_that_was_never_there_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(_connection, "FIRST_CONTACT_SECONDS", 0)
    with pytest.raises(SlackwaterError, match=r"Cannot reach .*slackwater serve"):
        get_batch("any", base_url=f"http://127.0.0.1:{free_port()}")


def test_the_address_of_vllm_is_not_taken_for_the_service(engine):
    with pytest.raises(SlackwaterError, match="Is that Slackwater's address"):
        get_batch("any", base_url=engine.url)


def test_a_key_that_no_header_can_hold_is_refused_without_being_shown():
    with pytest.raises(SlackwaterError, match="API key") as refusal:
        submit_batch(["Hello"], api_key="secret\nsecond line")
    assert "secret" not in str(refusal.value)


def test_nothing_meant_for_openai_is_sent(stack, monkeypatch):
    for variable in ["OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"]:
        monkeypatch.setenv(variable, "for-openai")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer for-openai")
    with Relay(stack.url) as relay:
        submit_batch(["one"], base_url=f"{relay.url}/v1/", max_tokens=1).wait()
    assert [call for call, sent in relay.requests if b"for-openai" in sent] == []


def test_a_service_on_this_machine_is_not_reached_through_a_proxy(stack, monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    assert submit_batch(["Hello"], max_tokens=2).wait().completed == 1


def test_headers_without_end_are_refused(stack):
    with socket.create_connection(("127.0.0.1", urlsplit(stack.url).port), 30) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX-Long: ".ljust(2**20 + 1, b"a"))
        assert connection.recv(100).startswith(b"HTTP/1.1 400")
    assert stack.openai.with_options(default_headers={"X-Long": "a" * 60_000}).batches.list()
