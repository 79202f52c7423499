"""Deadlines, as people write them and as the service then shows them."""

import json
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from slackwater import SlackwaterError, estimate_batch, get_batch, submit_batch
from slackwater._jobs.deadline import resolve
from tests.sdk.test_cli import run
from tests.support.stack import chat_lines, jsonl, wait_until

BERLIN = ZoneInfo("Europe/Berlin")
# Berlin's clocks go forward in the night after the first, and back in that after the second.
SPRING, AUTUMN = (datetime(2027, *day, 20, tzinfo=UTC) for day in [(3, 27), (10, 30)])


@pytest.fixture
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "Europe/Berlin")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("written", "now", "hours"),
    [
        ("09:00", SPRING, 11),
        (" 9:00 ", AUTUMN, 12),
        ("22:30", SPRING, 1.5),
        ("21:00", SPRING, 23),
        ("09:00 America/New_York", SPRING, 17),
        ("09:00 utc", SPRING, 13),
        ("09:00+05:30", SPRING, 7.5),
        ("2027-03-29 09:00", SPRING, 35),
        ("2027-03-28t01:00:00.0z", SPRING, 5),
        ("1d2h30m", SPRING, 26.5),
        (timedelta(days=1), AUTUMN, 24),
        (datetime(2027, 3, 28, 9, tzinfo=BERLIN), SPRING, 11),
        (datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=BERLIN), AUTUMN, 5.5),
    ],
)
def test_each_way_of_writing_a_deadline(in_berlin, written, now, hours):
    assert resolve(written, now) - now == timedelta(hours=hours)


@pytest.mark.parametrize(
    ("written", "now", "message"),
    [
        ("02:30", SPRING, "skipped by the clocks .* 2027-03-28T00:30Z or 2027-03-28T01:30Z"),
        ("02:30", AUTUMN, "comes twice"),
        (datetime(2027, 10, 31, 2, 30, tzinfo=BERLIN), AUTUMN, "comes twice"),
        (datetime(2027, 3, 28, 9), SPRING, r"no time zone.*astimezone\(\)"),
        ("09:00 EST", SPRING, "EST is not the full name"),
        ("09:00 Europe/Atlantis", SPRING, "not the full name"),
        ("25:00", SPRING, "hour must be"),
        ("2027-03-29", SPRING, "not one point in time"),
        ("9", SPRING, "not one point in time"),
        ("", SPRING, "not one point in time"),
        ("999999999d", SPRING, "less than 30 days"),
        (3600, SPRING, "not 3600"),
    ],
)
def test_a_time_that_is_not_one_instant_is_refused(in_berlin, written, now, message):
    with pytest.raises((ValueError, TypeError), match=message):
        resolve(written, now)


def test_a_past_deadline_uploads_nothing_but_a_script_still_attaches(stack):
    job = submit_batch(["a"], name="due", deadline="3d", max_tokens=1)
    assert job.wait().batch["completion_window"] == "96h"
    files, past = stack.http.get("/v1/files").json(), datetime(2020, 1, 1, tzinfo=UTC)
    for deadline in (past, timedelta(hours=-1)):
        with pytest.raises(ValueError, match="has passed"):
            submit_batch(["a"], deadline=deadline)
    assert stack.http.get("/v1/files").json() == files
    assert submit_batch(["a"], name="due", deadline=past, max_tokens=1).id == job.id
    with pytest.raises(SlackwaterError, match="longer completion_window"):
        submit_batch(["a"], deadline="2h", completion_window="1h")


def test_a_batch_that_may_be_late_says_so_and_can_be_changed(stack, engine, caplog):
    engine.hang = True
    lines = jsonl(chat_lines(2))
    assert "Due by" in run("submit - --name soon --by 1h --window 2h", stdin=lines).stderr
    job = get_batch("soon")
    assert job.status().deadline.timestamp() == pytest.approx(time.time() + 3600, abs=120)
    wait_until(lambda: engine.open)
    job.pause()
    wait_until(lambda: (forecast := job.status().forecast) and "paused" in (forecast.reason or ""))
    with pytest.raises(TimeoutError):
        job.wait(timeout=0, progress=False)
    assert "may end late: it is paused" in caplog.text
    assert "MAY BE LATE (it is paused" in run("status soon").stdout
    assert "paused (MAY BE LATE)" in run("list --limit 1").stdout

    changed = json.loads(run("update soon --by 2d --queue-class review --json").stdout)
    assert changed["slackwater"]["queue_class"] == "review"
    assert changed["expires_at"] - 86400 >= changed["slackwater"]["deadline"] > time.time() + 86400
    assert job.update(completion_window="7d").batch["completion_window"] == "7d"
    assert "Give --by" in run("update soon", 2).stderr
    assert "not one point in time" in run("update soon --by soon", 2).stderr
    job.cancel()
    job.wait()
    retry = job.retry(deadline="30m").status()
    assert retry.deadline.timestamp() == pytest.approx(time.time() + 1800, abs=120)
    assert job.cancel().id == retry.id


def test_a_check_says_whether_a_deadline_can_be_met(stack):
    submit_batch(["Hello"] * 20, max_tokens=8).wait()
    wait_until(lambda: estimate_batch(["Hi"], max_tokens=8).forecast)
    estimate = estimate_batch(["Hi"], max_tokens=8, deadline="1h")
    assert estimate.forecast.earliest <= estimate.forecast.expected <= estimate.forecast.latest
    assert (estimate.forecast.outlook, estimate.remedies) == ("on_time", ())
    # The simulated engine needs minutes for these prompts, on any machine.
    rows = [{"custom_id": n, "body": {"prompt": f"{n} " * 1400}} for n in range(1000, 1600)]
    report = run("check - --by 20s", 4, stdin=jsonl(rows)).stdout
    assert "Duration: " in report and ", LATE (" in report and "Move the deadline" in report
