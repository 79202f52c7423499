"""What the dashboard says and does in the cases where it could mislead."""

import re
import time
from datetime import datetime

import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from app.access.caller import LOCAL_CALLER
from app.fleet import controls, registry
from app.ledger.models import Batch, Suspect
from bench.dashboard_scale import add_batches
from tests.support.engine import SimEngine
from tests.support.history import record
from tests.support.pages import button, drop, region, status
from tests.support.policy import As, ok, remove_backend
from tests.support.stack import chat_lines, jsonl, wait_until

pytestmark = [pytest.mark.browser, pytest.mark.both_stacks, pytest.mark.timeout(240)]

DAY = 86400


def listed(stack, what="batches"):
    return ok(stack.http.get(f"/v1/{what}"))["data"]


def test_holds_and_drains_are_independent_and_trouble_shows(page, stack, db):
    def switch(name, on):
        page.get_by_role("switch", name=name).click()
        expect(page.get_by_role("switch", name=name)).to_be_checked(checked=on)

    with SimEngine(model="other", status=401) as other:
        registry.register(db, f"other={other.url}")
        with db.write() as session:
            controls.drain(session, LOCAL_CALLER, "other")
        page.goto("/")
        pills = region(page, "Backends").locator(".pill")
        switch("Hold gpu", True)
        for name in ("Hold all", "Hold other"):
            switch(name, True)
            switch(name, False)
            expect(pills).to_have_text(["Held", "Drained"])
        switch("Hold gpu", False)
        switch("Hold all", True)
        ok(stack.http.post("/slackwater/v1/release", json={"backend": "gpu"}))
        expect(page.get_by_text("Batch work is held, except on gpu.")).to_be_visible()
        switch("Hold all", False)
        button(page, "End its drain").click()

        batch_id = stack.submit(chat_lines(2, model="other"))
        expect(pills).to_have_text(["Idle", "Key refused"])
        ok(stack.http.post(f"/v1/batches/{batch_id}/cancel"))
        switch("Hold other", True)
    page.goto("/#/?backend=other")
    expect(region(page, "Back-offs and changes")).to_contain_text("The backend is down")
    remove_backend(db, "other")


def test_a_stopped_batch_has_no_forecast_and_what_was_not_run_has_not_failed(page, stack, engine):
    ok(As(stack.http).apply("classes: {batch: {priority: 10, limits: {open_requests: 2}}}"))
    batch_id = stack.submit(chat_lines(3000, max_tokens=2))
    page.goto("/")
    expect(page.locator(".backend")).to_contain_text("as many requests open as it may")
    page.goto(f"/#/batches/{batch_id}")
    progress = region(page, "Progress")
    expect(progress).to_contain_text("requests/s")
    ok(stack.http.post("/slackwater/v1/hold"))
    expect(progress).to_contain_text("on hold")
    expect(progress).not_to_contain_text(re.compile("requests/s|Time left~"))
    button(page, "Cancel").click()
    button(page, "Cancel the batch").click()
    expect(status(page)).to_have_text("Cancelled")
    answered = stack.batch(batch_id)["request_counts"]["completed"]
    expect(progress.locator("h2")).to_have_text(f"{answered} answered, {3000 - answered:,} not run")
    expect(progress).not_to_contain_text("100%")

    button(page, "Retry").click()
    button(page.get_by_role("dialog"), "Retry").click()
    expect(page.get_by_role("link", name=batch_id)).to_be_visible()
    retry_id = page.url.rpartition("/")[2]
    page.go_back()
    page.get_by_role("link", name="Open its retry").click()
    expect(region(page, "Details")).to_contain_text(retry_id)
    ok(stack.http.post(f"/v1/batches/{retry_id}/cancel"))
    button(page, "Delete").click()
    button(page, "Delete the batch").click()
    expect(page.locator("tbody a").first).to_have_attribute("title", batch_id)
    ok(stack.http.post("/slackwater/v1/release"))


def test_a_start_or_a_dialog_happens_once_or_not_at_all(page, stack, complaints):
    def lose_the_reply(route):
        route.fetch()
        route.abort()

    before = len(listed(stack))
    page.goto("/#/report")
    page.route("**/v1/batches", lose_the_reply, times=1)
    drop(page, "once.jsonl", jsonl(chat_lines(1)))
    button(page, "Start").click()
    expect(page.get_by_role("dialog")).to_contain_text("does not answer")
    button(page, "Start").click()
    expect(status(page)).to_have_text("Completed")
    assert len(listed(stack)) == before + 1

    for path in ("files", "batches"):
        files, batches, delayed = listed(stack, "files"), listed(stack), []
        page.route(f"**/v1/{path}", lambda route, _, to=delayed: to.append(route), times=1)
        drop(page, "never.jsonl", jsonl(chat_lines(3000)))
        button(page, "Start").click()
        wait_until(lambda to=delayed: page.wait_for_timeout(20) or to)
        button(page, "Close").click()
        if path == "batches":
            with page.expect_response(lambda reply: reply.request.method == "DELETE"):
                delayed[0].continue_()
            assert stack.wait(listed(stack)[0]["id"])["status"] == "cancelled"
        else:
            assert (listed(stack, "files"), listed(stack)) == (files, batches)
    assert "never.jsonl" not in [file["filename"] for file in listed(stack, "files")]
    assert all("ERR_FAILED" in item for item in complaints)
    complaints.clear()

    page.goto("/#/contract")
    page.get_by_role("button", name="Roll back to").dblclick()
    button(page, "Roll back").click()
    expect(page.get_by_text("is live.")).to_be_visible()
    expect(page.locator("dialog")).to_have_count(0)


def test_a_batch_is_found_by_any_of_its_names_and_the_list_keeps_its_place(page, stack, db):
    content = {"file": ("Tides.jsonl", jsonl(chat_lines(1, temperature=-1)))}
    file = ok(stack.http.post("/v1/files", files=content, data={"purpose": "batch"}))
    body = {"input_file_id": file["id"], "slackwater": {"name": "Évaluation"}}
    source = stack.wait(ok(stack.http.post("/v1/batches", json=body))["id"])
    ok(stack.http.post(f"/slackwater/v1/batches/{source['id']}/retry"))
    add_batches(db, 100)
    for sought in ("tides.json", "évaluation", "e\u0301valuation"):
        page.goto("/#/files")
        page.goto(f"/#/batches?search={sought}")
        expect(page.locator("tbody a")).to_have_text(["Tides.jsonl (retry)", "Évaluation"])

    page.get_by_role("searchbox").fill("job-")
    for leave in (page.go_back, page.locator("a.back").click):
        page.get_by_role("link", name="job-75").click()
        expect(status(page)).to_be_visible()
        leave()
        expect(page.get_by_role("searchbox")).to_have_value("job-")
        expect(page.get_by_role("link", name="job-75")).to_be_in_viewport()


def test_old_events_keep_their_times_and_the_report_is_exact(page, db):
    now = time.time()
    for hours in range(24, 36):
        record(db, "gpu", ago=7 * hours * 3600, seconds=30, reason="chat_active")
    record(db, "gpu", ago=20 * DAY, seconds=90, reason="backend_hung", input_tokens=123_456_789)
    page.goto("/#/?since=30d")
    events = region(page, "Back-offs and changes")
    events.get_by_text("earlier").click()
    began = (datetime.fromtimestamp(now - 20 * DAY - 90 + late) for late in (0, 59))
    times = "|".join(f"{item:%H:%M}" for item in began)
    expect(events.locator("li").last).to_contain_text(
        re.compile(f"not answer.*({times}) for 1 min")
    )

    page.goto("/#/report?since=365d")
    expect(page.locator(".heading p")).to_contain_text(re.compile(r"from .*20\d\d.* to .*20\d\d"))
    expect(region(page, "gpu").locator(".figure").nth(3)).to_have_text(
        re.compile(r"^123,4\d\d,\d+$")
    )


def test_tenants_have_their_own_files_and_classes_and_an_operator_stops_their_batches(
    page, stack, db, complaints
):
    """The last test, since from its first key on the service needs one."""

    def sign_in(who):
        page.get_by_label("API key").fill(who.secret)
        page.keyboard.press("Enter")
        expect(button(page, "Sign out")).to_be_visible()

    boss = As(stack.http).new_key("boss", operator=True)
    ok(boss.post("/slackwater/v1/hold"))
    limits = {"classes": ["review", "background"], "quotas": {"stored_bytes": 1000}}
    ada = boss.new_key("ada", tenant="research", **limits)
    ok(ada.upload(b"x" * 900))
    page.goto("/#/files")
    sign_in(ada)
    drop(page, "small.jsonl", jsonl(chat_lines(3)))
    chosen = page.get_by_role("combobox").locator("option:checked")
    expect(chosen).to_have_text("background: Backfills with no deadline.")
    button(page, "Start").click()
    expect(page.get_by_role("dialog")).to_contain_text("quota of 1,000 stored bytes")
    assert "413" in complaints.pop()
    button(page, "Close").click()
    button(page, "Delete").click()
    button(page, "Delete the file").click()
    expect(page.get_by_text("Your tenant uses 0 B")).to_be_visible()

    batch_id = ok(ada.submit(chat_lines(3)))["id"]
    wait_until(lambda: ada.batch(batch_id)["status"] == "in_progress")
    with db.write() as session:
        held = update(Batch).where(Batch.id == batch_id).values(held_at=1, suspects=1)
        number = session.scalar(held.returning(Batch.number))
        where = {"batch_number": number, "position": 1, "lane": 0, "backend_id": 1}
        session.add(Suspect(**where, crashes=2, accused=True))
    button(page, "Sign out").click()
    sign_in(boss)
    page.goto("/#/tenants")
    page.get_by_role("link", name="research").click()
    expect(page.locator("tbody a.name")).to_have_text(["requests.jsonl"])
    page.get_by_role("link", name="requests.jsonl").click()
    expect(status(page)).to_have_text("Held after a crash")
    expect(page.locator("tbody")).to_contain_text("r1")
    button(page, "Fail these requests").click()
    button(page.get_by_role("dialog"), "Fail these requests").click()
    button(page, "Pause").click()
    expect(region(page, "Progress")).to_contain_text("paused by an operator")
    button(page, "Cancel").click()
    button(page, "Cancel the batch").click()
    expect(region(page, "Progress")).to_contain_text("0 answered, 1 failed, 2 not run")
