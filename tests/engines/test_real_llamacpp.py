"""The service in front of a real llama.cpp. Its model is made with vLLM's environment."""

import os

import httpx2
import pytest

from tests.doctor.test_doctor import examine
from tests.support.engine import chatting
from tests.support.real_vllm import ROOT
from tests.support.stack import Stack, chat_lines, free_port, spawn, wait_until

pytestmark = [pytest.mark.real_vllm, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("llama") / "log"
    with log.open("w") as output:
        env = os.environ | {"PORT": str(port)}
        command = [ROOT / "scripts/real-llamacpp", "--parallel", "4"]
        process = spawn(command, env=env, stdout=output, stderr=output)
    try:
        wait_until(lambda: "listening" in log.read_text() or process.poll(), 400, log.read_text)
        with httpx2.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False
        ) as http:
            wait_until(lambda: http.get("/health").is_success, 60, log.read_text)
            yield http
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def stack(tmp_path_factory, llama):
    with Stack(tmp_path_factory.mktemp("stack"), str(llama.base_url)) as running:
        yield running


def running(llama):
    return sum(slot["is_processing"] for slot in llama.get("/slots").json())


def gist(reply):
    usage = {name: count for name, count in reply["usage"].items() if name.endswith("tokens")}
    return sorted(reply), reply["object"], reply["choices"], usage


def test_it_is_recognised_and_each_answer_is_the_one_that_it_gives_unstreamed(stack, llama):
    said = examine(str(llama.base_url))[1]
    assert "llama.cpp answers" in said and "counts its requests" in said
    question = [{"role": "user", "content": "What is the capital of France?"}]
    for url, prompt in (
        ("/v1/chat/completions", {"messages": question}),
        ("/v1/chat/completions", {"messages": question, "stop": ["Paris"]}),
        ("/v1/completions", {"prompt": "The capital of France is"}),
    ):
        body = {"model": "test-model", "temperature": 0, "max_tokens": 12, **prompt}
        batch_id = stack.wait(stack.submit([{"custom_id": "a", "url": url, "body": body}]))["id"]
        [line] = stack.lines(batch_id)
        assert gist(line["response"]["body"]) == gist(llama.post(url, json=body).json())


def test_a_batch_leaves_a_slot_gives_way_to_chat_and_finishes(stack, llama):
    def backend():
        return stack.http.get("/slackwater/v1/backends").json()["data"][0]

    batch_id = stack.submit(chat_lines(12, max_tokens=40, ignore_eos=True))
    wait_until(lambda: running(llama) >= 3, 120, stack.log)
    with chatting(str(llama.base_url), tokens=80):
        wait_until(lambda: backend()["reason"] == "chat_active" and running(llama) <= 2)
    batch = stack.wait(batch_id, seconds=300)
    assert batch["usage"]["output_tokens"] == 12 * 40
