"""Chromium against the real service. Any error in its console fails a test."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from app.fleet.registry import register
from app.infra.db import Database
from bench.dashboard_scale import WEEK, add_batches, add_history
from bench.engine import CPU
from tests.support.engine import SimEngine, chatting, error
from tests.support.history import measured
from tests.support.pages import button, downloaded, drop, region, status
from tests.support.policy import CONTRACT, As, ok, remove_backend
from tests.support.stack import chat_lines, jsonl, wait_until

pytestmark = [pytest.mark.browser, pytest.mark.timeout(240)]

MARKUP = '<img src="x" onerror="alert(1)"><b>bold</b>'


def test_upload_progress_back_off_pause_cancel_download_and_retry(page, stack, engine):
    page.goto("/#/batches")
    drop(page, "tides.jsonl", jsonl(chat_lines(2000)))
    page.get_by_label("Name").last.fill("tides")
    page.get_by_role("combobox").select_option("background")
    button(page, "Start").click()
    expect(status(page)).to_have_text("In progress")
    expect(region(page, "Details")).to_contain_text("background")
    batch_id = page.url.rpartition("/")[2]
    bar = page.get_by_role("progressbar")
    expect(bar).to_have_attribute("aria-valuenow", re.compile(r"^[1-9]\d+$"))
    expect(region(page, "Progress")).to_contain_text("requests/s")
    expect(region(page, "Sample results").locator("details")).to_have_count(10)

    with chatting(engine.url, engine.model):
        expect(region(page, "Progress")).to_contain_text(re.compile("way to chat|chat has slowed"))
        page.get_by_role("link", name="Overview").click()
        expect(region(page, "Back-offs and changes")).to_contain_text("Giving way to chat")
        expect(region(page, "Queue by class")).to_contain_text("1 batch")
        expect(page.locator(".chart").nth(1).locator(".point").first).to_be_visible()
        expect(page.get_by_text("Paced from outside")).to_be_visible()
        expect(page.get_by_text("Engine-hours spare")).to_be_visible()

    page.get_by_role("link", name="Batches", exact=True).click()
    page.get_by_role("link", name="tides").click()
    button(page, "Pause").click()
    expect(status(page)).to_have_text("Paused")
    button(page, "Resume").click()
    expect(status(page)).to_have_text("In progress")
    button(page, "Cancel").click()
    button(page, "Cancel the batch").click()
    expect(status(page)).to_have_text("Cancelled")

    results, errors = downloaded(page, "Download results"), downloaded(page, "Download errors")
    assert results and errors and results + errors == stack.lines(batch_id)

    button(page, "Retry").click()
    button(page.get_by_role("dialog"), "Retry").click()
    expect(page.get_by_role("link", name=batch_id)).to_be_visible()
    expect(bar).to_have_attribute("aria-valuemax", str(len(errors)))
    retry_id = page.url.rpartition("/")[2]
    ok(stack.http.post(f"/v1/batches/{retry_id}/cancel"))
    stack.wait(retry_id)

    page.get_by_role("link", name="Report").click()
    expect(region(page, "gpu")).to_contain_text(re.compile(r"Time per output token.*\d+ ms"))


def test_a_csv_file_runs_without_a_trial_and_a_retry_raises_its_token_limit(page, stack, engine):
    page.goto("/#/batches")
    drop(page, "ports.csv", b"Ports;\r\nid;name\r\n007;Brest\r\n008;{id}\r\n")
    page.get_by_role("textbox", name="Prompt").fill("Tides at {name}")
    page.get_by_label("Token limit").fill("2")
    button(page, "Run all 2 rows").click()
    button(page, "Start").click()
    expect(status(page)).to_have_text("Completed")
    batch_id = page.url.rpartition("/")[2]
    assert len(stack.lines(batch_id)) == 2
    assert any(b"Tides at {id}" in seen.raw for seen in engine.requests)

    button(page, "Retry").click()
    page.get_by_label("New token limit").fill("3")
    button(page.get_by_role("dialog"), "Retry").click()
    expect(page.get_by_role("link", name=batch_id)).to_be_visible()
    assert stack.wait(page.url.rpartition("/")[2])["usage"]["output_tokens"] == 6


def test_by_keyboard_alone_a_hold_stops_the_work_and_chat_is_still_watched(page, stack, engine):
    page.goto("/")
    switch = page.get_by_role("switch")
    expect(switch).to_be_visible()
    for _ in range(20):
        if not switch.evaluate("element => element === document.activeElement"):
            page.keyboard.press("Tab")
    page.keyboard.press("Space")
    expect(page.get_by_text("Batch work is held.")).to_be_visible()
    batch_id = stack.submit(chat_lines(3))

    def chat_alone():
        total = ok(stack.http.get("/slackwater/v1/report"))["total"]
        return total["chat_without_batch"]["seconds"]

    before = chat_alone()
    with chatting(engine.url, engine.model):
        wait_until(lambda: chat_alone() > before + 1)
    expect(region(page, "Back-offs and changes")).to_contain_text("Held by an operator")
    assert stack.batch(batch_id)["request_counts"]["completed"] == 0

    # The page has been redrawn many times since, and the focus has stayed.
    with ThreadPoolExecutor() as pool:
        flex = pool.submit(stack.openai.chat.completions.create, **chat_lines(1)[0]["body"])
        expect(region(page, "Queue by class")).to_contain_text("Flex: 1 waiting")
        page.keyboard.press("Space")
    expect(switch).not_to_be_checked()
    assert flex.result().choices and stack.wait(batch_id)["status"] == "completed"

    page.keyboard.press("Tab")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".timeline h3").last).to_have_text(re.compile(r"^\d\d:\d\d:\d\d"))
    page.get_by_role("link", name="Report").click()
    expect(region(page, "Flex requests").locator("tbody")).to_contain_text("batch")


def test_a_rollback_shows_what_it_will_change_and_then_does_it(page, stack):
    tried = ok(As(stack.http).apply("bound: {slowdown: 1.6}", reason=MARKUP))["version"]
    page.goto("/#/contract")
    expect(region(page, "In plain words")).to_contain_text("within 1.6 times chat alone")
    expect(region(page, "History")).to_contain_text(MARKUP)
    button(page, f"Roll back to version {tried - 1}").click()
    changes = page.get_by_role("dialog").locator("td")
    expect(changes).to_have_text(["bound.slowdown", "1.6", "1.25"])
    page.get_by_label("Reason").fill("Too loose")
    button(page, "Roll back").click()
    expect(region(page, "In plain words")).to_contain_text("within 1.25 times chat alone")
    live = ok(stack.http.get(CONTRACT))
    assert (live["restores"], live["reason"]) == (tried - 1, "Too loose")

    page.get_by_role("link", name=f"Version {tried} ").click()
    expect(status(page)).to_have_text("Not live")
    page.get_by_role("link", name="Overview").click()
    expect(region(page, "Back-offs and changes")).to_contain_text(MARKUP)
    expect(page.locator(".change").first).to_have_text(f"v{tried + 1}")


def test_users_text_stays_text_and_errors_are_grouped(page, stack, engine, monkeypatch):
    def refuse(seen):
        return error(400, MARKUP) if b"Say something" in seen.raw else None

    monkeypatch.setattr(engine, "intercept", refuse)
    lines = [line | {"custom_id": f"{MARKUP}{n}"} for n, line in enumerate(chat_lines(3))]
    batch_id = stack.submit(lines, slackwater={"name": MARKUP}, metadata={MARKUP: MARKUP})
    page.goto(f"/#/batches/{batch_id}")
    expect(status(page)).to_have_text("All failed")
    expect(region(page, "Errors").locator("td").first).to_have_text("3")
    for part in ("Errors", "Sample results", "Details"):
        expect(region(page, part)).to_contain_text(MARKUP)
    assert page.title().startswith(MARKUP) and page.locator("main img").count() == 0

    page.goto("/#/batches")
    page.get_by_role("searchbox").fill("<img")
    expect(page.locator("tbody a")).to_have_text([MARKUP])


def test_what_goes_wrong_is_said_where_it_happens(page, stack, complaints):
    page.goto("/#/batches?search=none-such")
    expect(page.get_by_text("No batch matches")).to_be_visible()
    drop(page, "bad.jsonl", jsonl(chat_lines(1)) + b"not json\n")
    page.get_by_label("Window").fill("soon")
    button(page, "Start").click()
    expect(page.get_by_role("dialog")).to_contain_text("completion_window is 'soon'")
    page.get_by_label("Window").fill("1h")
    button(page, "Start").click()
    expect(region(page, "Why it failed").locator("td").first).to_have_text("2")

    page.goto("/#/batches/batch_missing")
    expect(page.get_by_text("No such batch")).to_be_visible()
    assert [re.search(r"\d{3}", item)[0] for item in complaints] == ["400", "404"]

    page.goto("/#/batches")
    expect(page.locator("tbody")).to_be_visible()
    page.context.set_offline(True)
    expect(page.locator("#outage")).to_contain_text("does not answer")
    page.context.set_offline(False)
    expect(page.locator("#outage")).to_be_hidden()
    assert all("ERR_INTERNET_DISCONNECTED" in item for item in complaints[2:])
    complaints.clear()


@pytest.fixture(scope="module")
def plugin_engine(stack):
    with (
        SimEngine(replace(CPU, plugin=True), model="other") as engine,
        closing(Database(stack.settings.database)) as db,
    ):
        register(db, f"inside={engine.url}")
        yield engine
        remove_backend(db, "inside")


def test_with_the_plugin_tokens_are_charted_evenly_and_a_hold_claims_no_zero_loss(
    page, stack, plugin_engine
):
    answered = stack.submit(chat_lines(2, model="other", max_tokens=120, ignore_eos=True))
    page.goto("/#/?backend=inside")
    expect(page.get_by_text("Paced inside vLLM, by the plugin")).to_be_visible()
    assert stack.wait(answered)["usage"]["output_tokens"] == 240
    cut = stack.submit(chat_lines(2, model="other", max_tokens=4000, ignore_eos=True))
    wait_until(lambda: len(plugin_engine.open) == 2)
    page.get_by_role("switch", name="Hold inside").click()
    wait_until(lambda: not plugin_engine.open)

    expect(page.locator(".backend .pill")).to_have_text("Held")
    figures = page.locator(".stats").first
    expect(figures).to_contain_text("240 out")
    expect(figures).not_to_contain_text(re.compile("wasted|closed"))
    # The answers took about four seconds, and their tokens were all counted at their end.
    chart = page.locator(".chart").nth(3)
    expect(chart).to_have_attribute("data-empty", "")
    rates = [rate for rate in chart.evaluate("chart => chart.data[0].y") if rate]
    assert len(rates) >= 3 and max(rates) <= 240 / 3
    ok(stack.http.post(f"/v1/batches/{cut}/cancel"))
    ok(stack.http.post("/slackwater/v1/release", json={"backend": "inside"}))


def test_with_the_plugin_the_pages_say_so_and_show_percentiles(page, db, plugin_engine):
    page.goto("/#/?backend=inside")
    expect(page.get_by_text("Paced inside vLLM, by the plugin")).to_be_visible()
    measured(db, 1.5, "inside")
    with chatting(plugin_engine.url, plugin_engine.model):
        shown = re.compile(r"Per token, p501\.\d\d.1\.\d\d to 1\.\d\d")
        expect(page.locator(".percentiles")).to_contain_text(shown)
        expect(page.get_by_text("Beyond its bound")).to_be_visible()
        page.get_by_role("link", name="Report").click()
        shown = re.compile(r"first token, p95[\d.]+ m?s")
        expect(region(page, "inside")).to_contain_text(shown)


def test_with_10000_batches_and_a_week_pages_are_small_and_fit_a_dark_phone(page, stack, engine):
    with closing(Database(stack.settings.database)) as db:
        add_batches(db, 10_000)
        add_history(db, "old", WEEK)
        register(db, f"old={engine.url}/gone")
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    for address, shown in {
        "/#/?since=7d&backend=old": ".chart .point",
        "/#/batches": "tbody",
        "/#/tenants": "tbody",
        "/#/files": "tbody",
        "/#/contract": ".clause",
        "/#/report?since=7d": ".halves",
    }.items():
        page.goto(address)
        expect(page.locator(shown).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, address
        assert page.locator("*").count() < 2000, address

    page.goto("/#/batches")
    page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody a").first).to_have_text("job-9974")
    page.goto("/docs")
    expect(page.locator(".info")).to_contain_text(
        re.compile(r"custom_id.*-F purpose.*Bearer", re.S)
    )
    page.locator(".opblock-summary-path", has_text="/slackwater/v1/report").click()
    expect(page.locator(".opblock.is-open")).to_contain_text("spare_hours")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    button(page, "Try it out").click()
    button(page, "Execute").click()
    expect(page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")

    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    button(page, "Switch to the light theme").click()
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "light")


def test_a_key_shows_its_tenants_batches_and_no_more(page, stack, complaints):
    """The last test, since from its first key on the service needs one."""
    boss = As(stack.http).new_key("boss", operator=True)
    user = boss.new_key("ada", tenant="research")
    batch_id = ok(user.submit(chat_lines(1)))["id"]

    page.goto("/")
    page.get_by_label("API key").fill("sw-wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("unknown or revoked")).to_be_visible()
    page.get_by_label("API key").fill(user.secret)
    page.keyboard.press("Enter")
    expect(page.locator("tbody a")).to_have_text(["requests.jsonl"])
    expect(page.locator("#pages a")).to_have_text(["Batches", "Files", "Report", "API"])
    page.get_by_title(batch_id).click()
    assert [line["custom_id"] for line in downloaded(page, "Download results")] == ["r0"]
    page.goto("/#/contract")
    expect(page.get_by_text("needs an operator's key")).to_be_visible()
    assert complaints == []

    page.goto("/#/batches")
    expect(page.locator("tbody")).to_be_visible()
    ok(boss.post("/slackwater/v1/keys/ada/revoke"))
    expect(page.get_by_label("API key")).to_be_visible()
    assert "401" in complaints.pop()
