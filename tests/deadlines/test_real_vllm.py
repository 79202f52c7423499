"""A tight deadline beside a long batch, through the whole service."""

import time

import pytest

from app.http.moments import rfc3339
from tests.support.policy import As, ok
from tests.support.stack import Stack, chat_lines, wait_until

pytestmark = [pytest.mark.real_vllm, pytest.mark.timeout(400)]
KEY = "the-operator-key-of-this-test"
LINES = 400


def test_a_deadline_of_1_4_times_its_time_alone_is_met_beside_another_tenants_batch(
    tmp_path, vllm_url
):
    lines = chat_lines(5000, max_tokens=4, ignore_eos=True)
    with Stack(tmp_path, vllm_url, env={"SLACKWATER_OPERATOR_KEY": KEY}) as stack:
        other = As(stack.http).new_key("other", tenant="other")
        file_id = ok(other.upload(lines))["id"]
        long = ok(other.post("/v1/batches", input_file_id=file_id, completion_window="7d"))["id"]

        def answers():
            return other.batch(long)["request_counts"]["completed"]

        def seconds_for(first, **options):
            """Each run has its own prompts, so that none gains from the prefix cache."""
            began = time.time()
            ended = stack.wait(stack.submit(lines[first : first + LINES], **options), seconds=150)
            assert ended["request_counts"]["completed"] == LINES
            return time.time() - began

        # The limiter's slow start would make the time alone look longer than it is.
        wait_until(lambda: answers() > 150, 150)
        ok(other.post(f"/slackwater/v1/batches/{long}/pause"))
        alone_s, paused_at = seconds_for(1000), answers()
        ok(other.post(f"/slackwater/v1/batches/{long}/resume"))
        before = wait_until(lambda: (count := answers()) > paused_at and count)

        beside_s = seconds_for(2000, metadata={"deadline": rfc3339(time.time() + 1.4 * alone_s)})
        lent = answers() - before
        print(f"{alone_s:.1f} s alone, and {beside_s:.1f} s beside {lent} of the long batch")
        assert beside_s <= 1.4 * alone_s
        assert 0 < lent <= 0.4 * LINES
