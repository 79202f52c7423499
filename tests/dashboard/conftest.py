import io
from contextlib import closing

import openpyxl
import pytest

from app.infra.db import Database
from bench.engine.profiles import CPU
from tests.support.engine import SimEngine
from tests.support.stack import Stack

PATIENCE_MS = 45_000
# The pages still refresh by their own timers, but sooner. Toasts keep their time.
SHORT_POLLS = """{
    const schedule = setTimeout;
    const isPoll = (ms) => (ms > 400 && ms <= 3000) || ms === 15000;
    window.setTimeout = (call, ms, ...rest) => schedule(call, isPoll(ms) ? 400 : ms, ...rest);
}"""


@pytest.fixture(scope="module")
def browser():
    # Imported late, so that the tests that need no browser do not pay for it.
    from playwright.sync_api import expect, sync_playwright

    from tests.support.servers import find_program

    expect.set_options(timeout=PATIENCE_MS)
    quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        # The whole browser spends more CPU on its own windows than on our pages.
        shell = find_program("chromium-headless-shell")
        yield playwright.chromium.launch(executable_path=shell, args=quiet)


@pytest.fixture(scope="module")
def engine():
    with SimEngine(CPU) as running:
        yield running


@pytest.fixture(scope="module")
def stack(tmp_path_factory, engine, scaled_out, request):
    env = request.getfixturevalue("servers").new_state() if scaled_out else {}
    with Stack(tmp_path_factory.mktemp("dashboard"), f"gpu={engine.url}", env=env) as running:
        yield running


@pytest.fixture
def complaints():
    """What the browser has objected to. A test that provokes something takes it out."""
    found = []
    yield found
    assert found == []


@pytest.fixture
def page(browser, stack, complaints):
    def on_console(message):
        if message.type in ("error", "warning"):
            complaints.append(message.text)

    def on_request(request):
        if not request.url.startswith(stack.url):
            complaints.append(f"fetched {request.url}")

    with browser.new_context(base_url=stack.url) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.add_init_script(SHORT_POLLS)
        page = context.new_page()
        page.on("console", on_console)
        page.on("pageerror", lambda error: complaints.append(error.stack))
        page.on("request", on_request)
        yield page


@pytest.fixture
def db(stack):
    with closing(Database(stack.settings.database)) as opened:
        yield opened


@pytest.fixture
def workbook():
    """Makes the content of a workbook from each sheet's rows."""

    def make(**sheets):
        book, content = openpyxl.Workbook(write_only=True), io.BytesIO()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(content)
        return content.getvalue()

    return make
