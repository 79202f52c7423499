"""The whole service beside chat that goes straight to a real vLLM."""

import threading
from contextlib import contextmanager

import httpx2
import pytest

from tests.support.stack import Stack, chat_lines, wait_until

pytestmark = [pytest.mark.real_vllm, pytest.mark.timeout(400)]


@contextmanager
def chatting(url):
    stop = threading.Event()
    body = chat_lines(1, max_tokens=24, ignore_eos=True)[0]["body"]

    def chat():
        while not stop.is_set():
            httpx2.post(f"{url}/v1/chat/completions", json=body, timeout=120, trust_env=False)

    user = threading.Thread(target=chat)
    user.start()
    try:
        yield
    finally:
        stop.set()
        user.join()


def test_the_limit_falls_when_chat_arrives_and_rises_after_it_has_gone(tmp_path, vllm_url):
    with Stack(tmp_path, vllm_url) as stack:

        def figures():
            (backend,) = stack.http.get("/slackwater/v1/backends").json()["data"]
            return backend["figures"]

        def open_requests():
            return figures().get("open_sequences", 0)

        stack.submit(chat_lines(200, max_tokens=500, ignore_eos=True))
        wait_until(lambda: open_requests() >= 16, 120, stack.log)
        with chatting(vllm_url):
            wait_until(lambda: open_requests() <= 8, 30, stack.log)
            assert figures()["pauses"] >= 8 >= figures()["limit"]
        wait_until(lambda: open_requests() >= 16, 120, stack.log)
        assert figures()["limit"] >= 16
