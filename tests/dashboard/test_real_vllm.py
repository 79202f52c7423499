"""The dashboard's figures and switches, with a real vLLM behind the service."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.pages import button, drop, region, status
from tests.support.stack import Stack, chat_lines, jsonl

pytestmark = [pytest.mark.real_vllm, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def stack(tmp_path_factory, vllm_url):
    with Stack(tmp_path_factory.mktemp("dashboard"), f"cpu={vllm_url}") as running:
        yield running


def test_a_batch_is_dropped_held_cancelled_and_reported_exactly(page, stack):
    page.goto("/")
    expect(page.get_by_role("switch")).to_be_visible()
    drop(page, "tides.jsonl", jsonl(chat_lines(3000, max_tokens=2)))
    button(page, "Start").click()
    expect(region(page, "Progress")).to_contain_text("requests/s")
    batch_id = page.url.rpartition("/")[2]

    page.get_by_role("link", name="Overview").click()
    page.get_by_role("switch").click()
    expect(page.locator(".backend .pill")).to_have_text("Held")
    page.go_back()
    expect(region(page, "Progress")).to_contain_text("Why it waits")
    expect(region(page, "Progress")).not_to_contain_text("requests/s")
    button(page, "Cancel").click()
    button(page, "Cancel the batch").click()
    expect(status(page)).to_have_text("Cancelled")

    batch = stack.batch(batch_id)
    answered, usage = batch["request_counts"]["completed"], batch["usage"]
    expect(region(page, "Progress")).to_contain_text(f"answered, {3000 - answered:,} not run")
    page.get_by_role("link", name="Report").click()
    figures = answered, 0, usage["input_tokens"], usage["output_tokens"]
    cells = region(page, "By tenant").locator("td")
    expect(cells).to_have_text(
        ["default", *(f"{figure:,}" for figure in figures), re.compile(r"~\d|\u2013")]
    )
