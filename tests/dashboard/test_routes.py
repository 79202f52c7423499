"""What the server does for the pages. `test_pages.py` drives the pages themselves."""

import re
from pathlib import Path

import pytest

from app.dashboard import assets
from bench.dashboard_scale import WEEK, add_batches, add_history
from tests.support.batch_files import read
from tests.support.history import chat, record
from tests.support.policy import As, chat_line, ok

STATIC = Path(assets.__file__).parent / "static"


def timeline(http, since, backend="a"):
    return http.get("/dashboard/timeline", params={"backend": backend, "since": since})


def test_the_page_and_all_that_it_names_are_served_from_here_under_a_strict_policy(http):
    page = http.get("/")
    policy = page.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and not re.search(r"unsafe|http|\*", policy)
    for address in [*re.findall(r'(?:src|href)="([^"#]+)"', page.text), "docs"]:
        assert http.get(f"/{address}").status_code == 200, address

    library = http.get("/dashboard/static/plotly.min.js", headers={"Accept-Encoding": "identity"})
    assert b"plotly.js v" in library.content[:100]
    again = http.get(library.url, headers={"If-None-Match": library.headers["etag"]})
    assert again.status_code == 304
    assert http.get("/dashboard/static/..%2Fassets.py").status_code == 404


def test_the_worked_example_of_the_reference_is_accepted(http):
    api = ok(http.get("/openapi.json"))
    line = re.search(r"```json\n(.*)", api["info"]["description"])[1]
    requests, problems = read(line.encode(), endpoint=None)
    assert (len(requests), problems) == (1, [])
    file_id = ok(As(http).upload([chat_line(0)]))["id"]
    [body] = api["components"]["schemas"]["CreateBatch"]["examples"]
    ok(http.post("/v1/batches", json=body | {"input_file_id": file_id}))
    for name in ("swagger-ui-bundle.js", "swagger-ui.css"):
        assert http.get(f"/dashboard/static/{name}").headers["content-encoding"] == "gzip"


def test_no_script_turns_text_into_markup():
    scripts = list(STATIC.rglob("*.js"))
    sinks = re.compile(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|DOMParser|eval\(")
    assert scripts and [path.name for path in scripts if sinks.search(path.read_text())] == []


def test_keys_and_tenants_apply_as_in_the_api(http):
    assert ok(http.get("/dashboard/viewer"))["has_key"] is False
    boss = As(http).new_key("boss", operator=True)
    owner, stranger = boss.new_key("owner", tenant="a"), boss.new_key("stranger", tenant="b")
    file_id = ok(owner.upload([chat_line(0)]))["id"]
    batch_id = ok(owner.create(file_id))["id"]

    assert ok(http.get("/dashboard/viewer")) is None
    assert ok(owner.get("/dashboard/viewer"))["tenant"] == "a"
    assert [item["id"] for item in ok(owner.get("/dashboard/batches"))["data"]] == [batch_id]
    assert ok(stranger.get("/dashboard/batches", search=batch_id))["data"] == []
    assert http.get("/dashboard/batches").status_code == 401

    def download(who):
        return http.post("/dashboard/download", data={"file_id": file_id, "key": who.secret or ""})

    assert [download(who).status_code for who in (As(http), stranger, boss)] == [401, 404, 404]
    assert "attachment" in download(owner).headers["content-disposition"]

    query = {"backend": "a", "since": "1h", "old": 0, "new": 0}
    for path in ("/dashboard/timeline", "/dashboard/queues", "/dashboard/differences"):
        statuses = [who.get(path, **query).status_code for who in (As(http), owner, boss)]
        assert statuses == [401, 403, 200], path


@pytest.mark.both_stacks
def test_the_timeline_has_latency_back_offs_and_changes_on_one_axis(http, services):
    record(services.db, ago=40, seconds=20, open_seconds=600, output_tokens=4000)
    beside = chat(10, 0.11, 0.022)
    record(services.db, ago=30, reason="chat_active", open_seconds=30, pauses=27, **beside)
    record(services.db, "another", ago=30, open_seconds=9000)
    ok(As(http).apply("bound: {slowdown: 1.5}", reason="Looser"))
    found = ok(timeline(http, "5m"))

    (episode,) = found["episodes"]
    assert (episode["kind"], episode["message"]) == ("back_off", "giving way to chat")
    assert (episode["seconds"], episode["pauses"]) == pytest.approx((10, 27))
    index = int(episode["start"] + 5 - found["start"]) // found["width"]
    during, before, after = (
        {name: values[at] for name, values in found["series"].items()} for at in (index, 5, -1)
    )
    assert (during["open"], during["ttft"]) == (3, 0.11)
    assert (before["open"], before["ttft"]) == (30, None)
    # The point in which the two stretches meet takes a share of the tokens for all of its time.
    assert before["generated"] == pytest.approx(200, rel=0.01)
    assert set(after.values()) == {None}
    assert [(item["version"], item["reason"]) for item in found["changes"]] == [(1, "Looser")]


def test_tokens_are_charted_over_the_time_that_their_answers_ran(http, services):
    record(services.db, ago=30, seconds=9, open_seconds=18)
    record(services.db, ago=29, seconds=1, open_seconds=2, output_tokens=500)
    record(services.db, ago=19, seconds=10, open_seconds=20)
    rates = ok(timeline(http, "5m"))["series"]["generated"]
    known = [rate for rate in rates if rate is not None]
    assert 10 <= len(known) <= 12 and known == pytest.approx([50] * len(known), rel=0.11)


@pytest.mark.both_stacks
def test_replies_stay_small_however_much_there_is(http, services):
    add_history(services.db, "a", WEEK)
    for since in ("5m", "1h", "24h", "7d", "30d"):
        reply = timeline(http, since)
        assert 25 <= len(ok(reply)["series"]["open"]) <= 242 and len(reply.content) < 50_000, since

    add_batches(services.db, 1000)

    def names(**query):
        page = ok(http.get("/dashboard/batches", params=query))
        return [item["slackwater"]["name"] for item in page["data"]], page["last_id"]

    newest, last_id = names()
    assert newest == [f"job-{n}" for n in range(999, 974, -1)]
    assert names(after=last_id)[0][0] == "job-974"
    assert len(names(show="open")[0]) == 20
    assert names(search="JOB-123")[0] == ["job-123"]
    assert names(search="%")[0] == names(show="errors")[0] == []
