import asyncio
import json
import logging
import subprocess
import sys

import pytest

from app.infra import logs
from app.infra.ids import new_id

PROMPT = "my private words"
log = logging.getLogger("app.test")


@pytest.fixture(params=[logs.JsonFormatter, logs.TextFormatter])
def written(request, caplog):
    caplog.handler.setFormatter(request.param())
    return caplog


@pytest.fixture
def entries(caplog):
    caplog.handler.setFormatter(logs.JsonFormatter())
    caplog.set_level(logging.INFO, "app")
    return lambda: [json.loads(line) for line in caplog.text.splitlines()]


async def test_ids_and_the_context_become_fields_also_in_a_thread(entries):
    batch_id = new_id("batch_")
    with logs.context(backend="a"):
        await asyncio.to_thread(log.warning, "%s is late", batch_id)
    log.warning("Later")
    first, second = entries()
    assert (first["batch_id"], first["backend"], first["level"]) == (batch_id, "a", "warning")
    assert not {"batch_id", "backend"} & second.keys()


def test_a_change_or_a_refusal_is_logged_under_the_id_that_its_caller_got(http, entries):
    batch_id = new_id("batch_")
    http.get("/v1/batches")
    reply = http.post(f"/v1/batches/{batch_id}/cancel", params={"note": PROMPT})
    (entry,) = entries()
    assert entry["request_id"] == reply.headers["x-request-id"]
    assert (entry["batch_id"], entry["status"]) == (batch_id, 404)
    assert "private" not in str(entry)


def test_an_error_keeps_its_place_and_kind_and_loses_what_it_quotes(written):
    try:
        try:
            float(PROMPT)
        except ValueError as error:
            raise ExceptionGroup("tasks", [KeyError(PROMPT), OSError("disk full")]) from error
    except ExceptionGroup:
        log.exception("Broke")
    error = ValueError(PROMPT)
    log.error("Task raised unexpected: %r", error, exc_info=error)
    assert PROMPT not in written.text
    for kept in ("float(PROMPT)", "ValueError", "KeyError", "OSError: disk full"):
        assert kept in written.text


@pytest.mark.parametrize(
    "leak",
    [
        "sw-hunter2" + "a" * 30,
        "whsec_hunter2" + "a" * 30,
        "{'Authorization': 'Bearer hunter2'}",
        "redis://:hunter2@cache:6379",
        "postgresql://user:hunter2@db/name",
    ],
)
def test_a_secret_is_removed_from_a_message_and_from_an_error(written, leak):
    log.error("Cannot use %s", leak, exc_info=OSError(leak))
    assert "hunter2" not in written.text and written.text.count("[secret]") == 2


def test_a_callers_text_can_neither_forge_a_line_nor_drive_the_terminal(written):
    log.warning("GET %s", "/x\nERROR forged\x1b[2J\x9b")
    assert len(written.text.splitlines()) == 1
    assert written.handler.stream.getvalue().strip().isprintable()


@pytest.mark.parametrize(
    "start", ["threading.Thread(target=fail).start()", "Child(Program('API', fail)).process.join()"]
)
def test_an_error_that_nobody_catches_goes_through_the_log_too(start):
    script = f"""
import logging, threading
from app.infra import logs
from workers.runtime.supervisor import Child, Program
logs.start(logging.INFO, as_json=True)
fail = lambda: float({PROMPT!r})
{start}
"""
    written = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "ValueError" in json.loads(written)["traceback"]
    assert PROMPT not in written
