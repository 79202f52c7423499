"""Whatever parsers a real vLLM runs, a paused request ends in the reply that it gets directly."""

import asyncio
import random

import pytest

from tests.support.calls import MODEL, chat, comparable, prepared, run_for, traits_of
from tests.support.real_vllm import real_vllm
from workers.engines.vllm.client import Client
from workers.engines.vllm.shaping import CHAT, COMPLETIONS

pytestmark = [pytest.mark.real_vllm, pytest.mark.timeout(600)]

PARSERS = {
    "plain": None,
    "tools": "--enable-auto-tool-choice --tool-call-parser qwen3_coder",
    "reasoning": "--reasoning-parser granite",
}
# An answer is forced to consist of the tokens of one of these.
ALPHABETS = ["<<", " <", " ", "\n", "<tool_call>", "</think> a", "é龘", None, None]


@pytest.fixture(scope="module", params=PARSERS)
def server(request, tmp_path_factory):
    if flags := PARSERS[request.param]:
        with real_vllm(tmp_path_factory.mktemp(request.param), "chat", flags) as url:
            yield request.param, url
    else:
        yield request.param, request.getfixturevalue("vllm_url")


async def varied(client, rng, alphabet):
    text = rng.choice(["Describe the sea.", "Write some HTML.", "What is 2+2?"])
    fields = {"max_tokens": rng.randint(8, 24)}
    if alphabet:
        fields["allowed_token_ids"], _ = await client.tokenize({"model": MODEL, "prompt": alphabet})
    if rng.random() < 0.3:
        fields["stop"] = [rng.choice(["@@", " the", "<", "The"])]
    if rng.random() < 0.2:
        return COMPLETIONS, {"model": MODEL, "prompt": text, "temperature": 0, **fields}
    return CHAT, chat(text, add_generation_prompt=rng.random() < 0.8, **fields)


async def test_every_field_equals_the_direct_reply(server):
    parser, url = server
    async with Client(url) as client:
        traits = await traits_of(client)

        async def compare(seed, alphabet):
            rng = random.Random(seed)
            path, body = await varied(client, rng, alphabet)
            call, answer = await prepared(client, path, body, traits), None
            for tokens in (rng.randint(1, 6), rng.randint(1, 6), 1000):
                answer = answer or await run_for(call, tokens)
            direct = await client.post(path, body, 10, f"direct-{seed}")
            assert comparable(answer.body) == comparable(direct), body
            return path, answer.resumed

        ways = set(await asyncio.gather(*map(compare, range(99), ALPHABETS * 3)))
    assert (COMPLETIONS, True) in ways
    assert ((CHAT, True) in ways) == (parser == "plain")
