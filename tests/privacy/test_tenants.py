"""Whatever one tenant does, and wherever the backends are, another tenant's replies do not show."""

import re

import pytest
from fastapi.routing import iter_route_contexts

from app.backends import slots
from app.backends.labels import label, without_address
from app.backends.models import Backend
from app.backends.repository import save_idle
from app.backends.status import BackendStatus
from app.fleet import registry
from app.ledger import leases
from tests.support.history import chat, record
from tests.support.policy import As, ok
from tests.support.rig import Rig
from tests.support.stack import chat_lines

pytestmark = pytest.mark.usefixtures("lost_wake_ups")

ADDRESS = "gpu-7.invalid:8000"
# The report's span ends at the moment of the call.
_SPAN = re.compile(r'"start":\d+,"end":\d+')


@pytest.fixture
def boss(http):
    return As(http).new_key("boss", operator=True)


@pytest.fixture
def rig(services, http):
    """With a backend that is named by its address, and whose status quotes that address."""
    backend = registry.register(services.db, f"http://{ADDRESS}")
    said = f"no route to {ADDRESS}"
    status = BackendStatus(False, "backend_down", said, [f"see http://{ADDRESS}/metrics"])
    save_idle(services.db, backend, status, models={"test-model": {}})
    slots.announce(services.db, "worker", 1)
    return Rig(services, http)


def finish(rig, who, lines):
    batch_id = ok(who.submit(lines))["id"]
    rig.work()
    rig.lease = rig.lease or leases.acquire(rig.services.db, ADDRESS, seconds=600)
    claims = rig.claim()
    usage = {"prompt_tokens": 1234, "completion_tokens": 56}
    rig.answer([claim for claim in claims if claim.batch_id == batch_id], choices=[], usage=usage)
    rig.work()
    return who.batch(batch_id)


def read_everything(who, ids):
    """The reply of every route that reads, with those that the API reference leaves out."""
    query = {"name": "mine", "since": "1h", "backend": ADDRESS, "old": 0, "new": 0}
    routes = iter_route_contexts(who.http.app.routes)
    paths = [route.path for route in routes if "GET" in (route.methods or ())]
    assert {"/metrics", "/dashboard/queues", "/v1/batches/{batch_id}"} <= set(paths)
    return {path: _SPAN.sub("", who.get(path.format(**ids), **query).text) for path in paths}


def test_no_reply_changes_with_another_tenants_work_or_shows_an_address(rig, boss):
    watcher, other = boss.new_key("watcher", tenant="a"), boss.new_key("other", tenant="b")
    own = finish(rig, watcher, chat_lines(1))
    ids = {"batch_id": own["id"], "file_id": own["output_file_id"], "webhook_id": "none"}
    ids["proof_id"] = "none"
    before, bosses = read_everything(watcher, ids), read_everything(boss, ids)

    finish(rig, other, chat_lines(3))
    ok(other.submit(chat_lines(5)))
    rig.work()
    record(rig.services.db, ADDRESS, output_tokens=30, **chat(10, 0.2, 0.02))

    assert read_everything(watcher, ids) == before
    assert [path for path, text in before.items() if "gpu-7" in text] == []
    assert 'tenant_tokens_total{direction="input",tenant="a"} 1234' in before["/metrics"]
    changed = {path for path, text in read_everything(boss, ids).items() if text != bosses[path]}
    assert {"/metrics", "/dashboard/queues", "/slackwater/v1/report"} <= changed


def test_a_waiting_batch_calls_its_backend_by_the_label_that_an_operator_can_look_up(rig, boss):
    user = boss.new_key("user", tenant="a")
    batch_id = ok(user.submit(chat_lines(1)))["id"]
    rig.work()
    [backend] = ok(boss.get("/slackwater/v1/backends"))["data"]
    told = user.batch(batch_id)["slackwater"]
    assert (backend["name"], backend["label"]) == (ADDRESS, "backend-1")
    assert told["waiting"]["message"] == "no route to backend-1"
    assert told["warnings"] == ["backend-1: see backend-1/metrics"]


@pytest.mark.parametrize(
    ("name", "url", "shown"),
    [
        ("big", "http://10.0.3.7:8000", "big"),
        ("pool@10.0.3.7", "http://10.0.3.7:8000", "backend-4"),
        ("pool@fd00::7", "http://[fd00::7]:8000", "backend-4"),
        ("GPU:8000/llama", "https://GPU:8000/llama", "backend-4"),
    ],
)
def test_a_name_is_shown_unless_it_holds_the_address(name, url, shown):
    backend = Backend(id=4, name=name, url=url)
    assert label(backend) == without_address(backend, name) == shown
    assert without_address(backend, f"{url} is down") == f"{shown} is down"


def test_only_the_routes_that_are_meant_to_be_open_answer_without_a_key(http, boss):
    answered = set()
    for route in iter_route_contexts(http.app.routes):
        for method in route.methods or ():
            form = {"file_id": "x"} if method == "POST" else None
            reply = http.request(method, re.sub(r"\{\w+\}", "x", route.path), data=form)
            if reply.status_code != 401:
                answered.add(route.path)
    assert answered == {"/", "/docs", "/openapi.json", "/healthz", "/readyz", "/dashboard/viewer"}
