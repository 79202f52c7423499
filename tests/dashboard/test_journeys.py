"""What a user without a terminal does from start to end, and where that went wrong."""

import json
import re
import time
from datetime import datetime, timedelta

import openpyxl
import pytest
from aiohttp import web
from playwright.sync_api import expect
from sqlalchemy import update

from app.backends.models import Backend
from app.fleet import registry
from app.ledger.models import Batch
from bench.dashboard_scale import add_batches
from tests.support.engine import SimEngine, error
from tests.support.history import record
from tests.support.pages import button, downloaded, drop, region, status
from tests.support.policy import As, chat_line, ok, remove_backend
from tests.support.stack import chat_lines, jsonl, wait_until

pytestmark = [pytest.mark.browser, pytest.mark.timeout(240)]

INSTRUCTIONS = "Say which team should mend this, and add a short note. "
HELD_ALWAYS = "timetable: {time_zone: UTC, periods: [{hold: true}]}"


def answering(text, finish_reason="stop"):
    choice = {"index": 0, "message": {"content": text}, "finish_reason": finish_reason}
    return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 9}})


def shown_batch(page, stack):
    expect(page).to_have_url(re.compile("/batches/batch_"))
    return stack.batch(page.url.rpartition("/")[2])


def test_an_analyst_drops_a_workbook_tries_it_runs_it_and_gets_their_table_back(
    page, stack, engine, workbook, monkeypatch, complaints
):
    asked = []

    def classify(seen):
        number = int(re.search(rb"Fault (\d+)", seen.raw)[1])
        asked.append(number)
        if number == 7 and asked.count(7) == 1:
            return answering('{"team": "nobo', "length")
        return answering(json.dumps({"team": ["billing", "network"][number % 2], "note": "=1+1"}))

    monkeypatch.setattr(engine, "intercept", classify)
    rows = [["id", "text"], *([f"{n:03}", f"Fault {n}"] for n in range(8))]
    content = workbook(Old=[["id", "text"], ["1", "Fault 99"]], Tickets=rows)
    page.goto("/#/batches")
    with page.expect_file_chooser() as chooser:
        button(page, "Choose a file").click()
    chooser.value.set_files({"name": "tickets.xlsx", "mimeType": "", "buffer": content})
    expect(page.get_by_label("Sheet")).to_have_value("Old")
    page.get_by_label("Sheet").select_option("Tickets")
    expect(page.locator(".heading")).to_contain_text("8 rows and 2 columns")
    expect(region(page, "First rows").locator("td").first).to_have_text("000")
    expect(page.get_by_label("Model").locator("option")).to_have_text([engine.model])

    prompt = page.get_by_role("textbox", name="Prompt")
    prompt.fill("Who mends {txet}")
    button(page, "Run all 8 rows").click()
    expect(page.get_by_role("form")).to_contain_text("Did you mean 'text'?")
    assert "400" in complaints.pop()
    prompt.fill(INSTRUCTIONS)
    button(page, "text").click()
    button(page, "Add a column").click()
    page.get_by_label("Column name").fill("team")
    page.get_by_label("Kind of answer").select_option("One of a list")
    page.get_by_label("Choices").fill("billing, network")
    button(page, "Add a column").click()
    page.get_by_label("Column name").last.fill("note")
    button(page, "Try 5 rows").click()
    trial = region(page, "Trial")
    expect(trial.locator(".pill")).to_have_text("Completed")
    page.reload()
    expect(trial.locator(".prompt")).to_have_text([f"{INSTRUCTIONS}Fault {n}" for n in range(5)])
    expect(trial.locator(".prompt").last).to_have_text("4", use_inner_text=True)
    expect(trial.locator(".answer").nth(1)).to_have_text("team: networknote: =1+1")

    button(page, "Run all 8 rows").click()
    button(page, "Start").click()
    expect(page.locator("h1")).to_have_text("tickets.xlsxPartly failed")
    expect(region(page, "Progress")).to_contain_text("7 of 8 answered, 1 failed")
    expect(region(page, "Sample results").locator("summary").last).to_contain_text(
        re.compile("Fault 7.*nobo.*token limit")
    )
    button(page, "Retry").click()
    page.get_by_label("New token limit").fill("300")
    button(page.get_by_role("dialog"), "Retry").click()
    expect(page.locator("h1")).to_have_text("tickets.xlsx (retry)Completed")
    assert sorted(asked) == [*range(8), 7] and b'"max_tokens":300' in engine.requests[-1].raw

    button(page, "Download table").click()
    with page.expect_download() as download:
        button(page, "Download").click()
    assert download.value.suggested_filename == "tickets-answers.xlsx"
    with download.value.path().open("rb") as file:
        sheet = openpyxl.load_workbook(file).active
    assert list(sheet.values) == [
        ("id", "text", "team", "note", "error"),
        *((*row, ["billing", "network"][n % 2], "=1+1", None) for n, row in enumerate(rows[1:])),
    ]
    assert {cell.data_type for row in sheet["A2:D9"] for cell in row} == {"s"}


def test_a_deadline_is_set_warned_of_and_changed(page, stack):
    def local(**ahead):
        return f"{datetime.now() + timedelta(**ahead):%Y-%m-%dT%H:%M}"

    page.goto("/#/batches")
    drop(page, "tides.jsonl", jsonl(chat_lines(2000)))
    page.get_by_role("textbox", name="Deadline").fill(local(hours=60))
    page.get_by_role("textbox", name="Deadline").blur()
    expect(page.get_by_label("Window")).to_have_value("3d")
    button(page, "Start").click()
    progress = region(page, "Progress")
    expect(progress).to_contain_text(
        re.compile(r"Time left~.*ends .*\d to .*\d.*Deadline.*On time")
    )
    batch = shown_batch(page, stack)
    assert batch["slackwater"]["deadline"] == pytest.approx(time.time() + 60 * 3600, abs=180)

    button(page, "Pause").dblclick(delay=150)
    expect(status(page)).to_have_text("Paused")
    expect(progress).to_contain_text("It may miss its deadline: it is paused")
    expect(page.get_by_text("nobody can say for how long")).to_have_count(1)
    button(page, "Reschedule").click()
    page.get_by_role("textbox", name="Deadline").fill("")
    page.get_by_label("Window").fill("5d")
    page.get_by_role("combobox").select_option("review")
    button(page, "Save").click()
    expect(region(page, "Details")).to_contain_text(re.compile("review.*5d, until"))
    expect(progress).to_contain_text("It may expire unfinished")
    changed = shown_batch(page, stack)
    assert changed["slackwater"]["paused"]
    assert changed["slackwater"]["deadline"] == changed["expires_at"]

    ok(As(stack.http).apply(HELD_ALWAYS))
    button(page, "Resume").click()
    expect(status(page)).to_have_text("On hold")
    expect(progress).to_contain_text("the timetable holds batch work")
    page.get_by_role("link", name="Batches", exact=True).first.click()
    expect(page.locator("tbody tr").first).to_contain_text(
        re.compile("On hold(At risk|Likely late)")
    )
    ok(stack.http.post(f"/v1/batches/{batch['id']}/cancel"))
    stack.wait(batch["id"])
    ok(As(stack.http).apply("{}"))


def test_a_retry_repeats_what_is_ticked_and_the_page_offers_what_is_left(
    page, stack, engine, monkeypatch
):
    def reply(seen):
        return error(400, "No.") if b"refuse" in seen.raw else answering("Cut", "length")

    monkeypatch.setattr(engine, "intercept", reply)
    first = stack.wait(stack.submit([chat_line(0, "refuse"), chat_line(1), chat_line(2)]))
    page.goto(f"/#/batches/{first['id']}")
    button(page, "Retry").click()
    expect(page.get_by_label("New token limit")).to_be_disabled()
    page.get_by_label("Also repeat").check()
    page.get_by_label("New token limit").fill("500")
    page.get_by_label("Also repeat").uncheck()
    button(page.get_by_role("dialog"), "Retry").click()
    expect(status(page)).to_have_text("All failed")
    retry = shown_batch(page, stack)
    assert retry["request_counts"]["total"] == 1

    ok(stack.http.delete(f"/v1/files/{first['error_file_id']}"))
    wait_until(lambda: not ok(stack.http.get(f"/dashboard/batches/{first['id']}"))["has_results"])
    page.go_back()
    expect(region(page, "Sample results")).to_contain_text("The other can still be downloaded")
    expect(button(page, "Download errors")).to_have_count(0)
    assert len(downloaded(page, "Download results")) == 2
    ok(stack.http.delete(f"/slackwater/v1/batches/{first['id']}"))
    page.go_forward()
    expect(region(page, "Details")).to_contain_text("Retry ofa batch that has been deleted")


def test_a_body_that_lacks_its_messages_is_a_bad_line(page):
    page.goto("/#/batches")
    lacking = chat_line(1) | {"body": {"message": "Hello"}}
    drop(page, "bad.jsonl", jsonl([chat_line(0), lacking]))
    button(page, "Start").click()
    expect(region(page, "Why it failed").locator("tbody tr")).to_have_text(
        re.compile('^2The body has no "messages"')
    )


def test_a_list_starts_each_page_at_its_top_and_outlives_a_reload(page, db):
    add_batches(db, 100)
    page.goto("/#/batches?show=ended")
    page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody a").first).to_have_text("job-54")
    expect(page.locator("tbody a").first).to_be_in_viewport()
    last = page.get_by_role("link", name="job-30")
    last.scroll_into_view_if_needed()
    page.reload()
    expect(last).to_be_in_viewport()
    last.click()
    expect(status(page)).to_be_visible()
    page.reload()
    page.locator("a.back").click()
    expect(page).to_have_url(re.compile("show=ended&after="))
    expect(last).to_be_in_viewport()

    with db.write() as session:
        session.execute(update(Batch).where(Batch.name == "job-99").values(tenant="research"))
    page.goto("/#/tenants")
    page.get_by_role("link", name="research").click()
    expect(page.get_by_role("link", name="Tenant: research")).to_be_visible()
    page.get_by_role("link", name="All", exact=True).click()
    expect(page.locator("tbody tr")).to_have_count(25)
    page.get_by_role("searchbox").fill("Research")
    expect(page.locator("tbody a.name")).to_have_text(["job-99"])


def test_the_overview_says_only_what_is_known(page, stack, db):
    with SimEngine(model="other", hang=True) as other:
        registry.register(db, f"other={other.url}")
        ok(stack.http.post("/slackwater/v1/hold"))
        ok(stack.http.post("/slackwater/v1/release", json={"backend": "other"}))
        batch_id = stack.submit(chat_lines(2, model="other"))
        wait_until(lambda: other.open)
        page.goto("/")
        expect(page.get_by_text("Nothing is sent to the other backends")).to_be_visible()
    expect(page.get_by_text("They run again")).to_contain_text("upload, of the tenant default")
    expect(page.get_by_text("may crash")).to_have_count(0)
    page.goto(f"/#/batches/{batch_id}")
    expect(status(page)).to_have_text("Backend down")
    ok(stack.http.post(f"/v1/batches/{batch_id}/cancel"))
    remove_backend(db, "other")

    # Its worker has died with a lease, so no other watches it yet.
    full = {"reachable": True, "reason": "engine_full", "message": "the engine is full"}
    with db.write() as session:
        last = {"status": full | {"figures": {"open_sequences": 29}}, "status_at": time.time() - 40}
        lease = {"lease_expires_at": time.time() + 600}
        session.add(Backend(name="lost", url=f"{other.url}/lost", **last, **lease))
    record(db, "lost", ago=20, seconds=10, open_seconds=290)
    page.goto("/#/?backend=lost")
    expect(page.locator(".backend")).to_have_text("lostUnknownNo worker has reported on it lately")
    expect(region(page, "Backends")).not_to_contain_text("29")
    remove_backend(db, "lost")

    ok(stack.http.post("/slackwater/v1/release"))
    page.get_by_role("link", name="Report").click()
    expect(region(page, "By tenant")).to_contain_text("flex requests are among them")


def test_flex_requests_stay_listed_when_their_class_is_dropped(page, stack, db):
    ok(stack.http.post("/slackwater/v1/hold"))
    page.goto("/")
    page.evaluate(
        """(body) => {
            const headers = { "Content-Type": "application/json" };
            window.flex = fetch("v1/chat/completions", { method: "POST", headers, body });
        }""",
        json.dumps(chat_line(0)["body"]),
    )
    queues = region(page, "Queue by class")
    expect(queues).to_contain_text("Flex: 1 waiting")
    with db.write() as session:
        session.execute(update(Batch).where(Batch.paused).values(queue_class="only"))
    ok(As(stack.http).apply("{default_class: only, classes: {only: {priority: 10}}}"))
    expect(queues.locator("b")).to_have_text(["only", "batch"])
    expect(queues).to_contain_text("Flex: 1 waiting")
    ok(stack.http.post("/slackwater/v1/release"))
    assert page.evaluate("async () => (await flex).status") == 200


def test_the_reference_uses_this_address_the_users_key_and_the_usual_expiry(page, stack):
    """The last test, since from its first key on the service needs one."""
    boss = As(stack.http).new_key("boss", operator=True)
    page.goto("/#/files")
    page.get_by_label("API key").fill(boss.secret)
    page.keyboard.press("Enter")
    expect(button(page, "Sign out")).to_be_visible()
    page.get_by_role("link", name="API", exact=True).click()
    expect(page.locator(".info")).to_contain_text(f"URL={stack.url}")
    page.locator(".opblock-post [data-path='/v1/files']").click()
    button(page, "Try it out").click()
    file = {"name": "tried.jsonl", "mimeType": "", "buffer": jsonl(chat_lines(1))}
    page.locator(".opblock input[type=file]").set_input_files(file)
    button(page, "Execute").click()
    expect(page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")
    stored = ok(boss.get("/v1/files"))["data"][0]
    assert stored["filename"] == "tried.jsonl"
    assert stored["expires_at"] - stored["created_at"] == stack.settings.retention_days * 86400
