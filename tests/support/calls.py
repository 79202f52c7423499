"""Drive a `Call` by hand, as the dispatcher would."""

import asyncio
from contextlib import nullcontext

from workers.engines.vllm.call import Call
from workers.engines.vllm.probe import probe

MODEL = "test-model"


def chat(text, **fields):
    messages = [{"role": "user", "content": text}]
    return {"model": MODEL, "messages": messages, "temperature": 0, **fields}


async def traits_of(client):
    return await probe(client, MODEL, 10, lambda work: nullcontext())


async def prepared(client, path, body, traits=None):
    call = Call(client, traits or await traits_of(client), path, body)
    await call.tokenize()
    return call


async def run_for(call, tokens):
    """Its answer, or None if it was paused once that many more tokens had come."""

    def count(new):
        nonlocal tokens
        tokens -= new
        if tokens <= 0:
            task.cancel()

    task = asyncio.create_task(call.run(10, count))
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()


async def run_with_pauses(call, every, pauses=1000):
    for _ in range(pauses):
        if answer := await run_for(call, every):
            return answer
    return await call.run(10, lambda count: None)


def comparable(reply):
    """Everything but what differs between any two replies."""
    return {name: value for name, value in reply.items() if name not in ("id", "created")}


def text_of(reply):
    choice = reply["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]
