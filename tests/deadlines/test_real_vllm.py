"""A tight deadline beside a long batch, through the whole service."""

import time

import pytest

from app.http.moments import rfc3339
from tests.support.policy import As, ok
from tests.support.stack import Stack, chat_lines, wait_until

pytestmark = [pytest.mark.real_vllm, pytest.mark.timeout(400)]
KEY = "the-operator-key-of-this-test"


def test_a_deadline_of_1_4_times_its_time_alone_is_met_beside_another_tenants_batch(
    tmp_path, vllm_url
):
    lines = chat_lines(400, max_tokens=4, ignore_eos=True)
    with Stack(tmp_path, vllm_url, env={"SLACKWATER_OPERATOR_KEY": KEY}) as stack:
        stack.wait(stack.submit(lines[:16]))
        began = time.time()
        stack.wait(stack.submit(lines), seconds=150)
        alone_s = time.time() - began

        other = As(stack.http).new_key("other", tenant="other")
        file_id = ok(other.upload(chat_lines(3000, max_tokens=4, ignore_eos=True)))["id"]
        long = ok(other.post("/v1/batches", input_file_id=file_id, completion_window="7d"))["id"]
        wait_until(lambda: other.batch(long)["request_counts"]["completed"])
        began = time.time()
        tight = stack.submit(lines, metadata={"deadline": rfc3339(began + 1.4 * alone_s)})
        ended = stack.wait(tight, seconds=200)
        took_s = time.time() - began
        print(f"alone {alone_s:.1f} s, beside the long batch {took_s:.1f} s")
        assert ended["request_counts"]["completed"] == len(lines)
        assert took_s <= 1.4 * alone_s
        assert other.batch(long)["slackwater"]["forecast"]["outlook"] == "on_time"
