"""What packing gains when a table's short texts are embedded.

python -m bench.packing http://localhost:8000
"""

import asyncio
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
from openai import AsyncOpenAI

from bench.throughput.deployment import deployed
from slackwater import Job, submit_batch, submit_table
from workers.engines.vllm.packing import EMBEDDINGS
from workers.engines.words import random_words

_TEXTS_IN_A_REQUEST, _OPEN_REQUESTS = 64, 2


@click.command(context_settings={"show_default": True})
@click.argument("backend")
@click.option("--rows", default=3000)
@click.option("--words", default=12, help="In each text.")
def main(backend: str, rows: int, words: int) -> None:
    with tempfile.TemporaryDirectory() as folder, deployed(Path(folder), [backend], False) as ours:

        def packed(texts: list[str]) -> None:
            table = [{"text": text} for text in texts]
            _finish(submit_table(table, "{text}", endpoint=EMBEDDINGS, base_url=ours.url))

        def single(texts: list[str]) -> None:
            _finish(submit_batch(texts, endpoint=EMBEDDINGS, base_url=ours.url))

        senders: dict[str, Callable[[list[str]], None]] = {
            "A table, packed": packed,
            "A request for each row": single,
            "A script that packs": lambda texts: asyncio.run(_script(backend, texts)),
        }
        # The limiter first has to learn the engine.
        packed([random_words(words) for _ in range(rows)])
        seconds = dict.fromkeys(senders, 0.0)
        # There and back, so that a drift in the machine's speed falls on all alike.
        for name in (*senders, *reversed(senders)):
            texts, started = [random_words(words) for _ in range(rows)], time.monotonic()
            senders[name](texts)
            seconds[name] += time.monotonic() - started
    for name, took in seconds.items():
        gain = seconds["A request for each row"] / took
        click.echo(f"{name:<24}{2 * rows / took:8.0f} rows/s{gain:6.2f} times")


def _finish(job: Job) -> None:
    if (ended := job.wait(progress=False)).failed:
        raise click.ClickException(f"Some requests failed: {ended.errors}")


async def _script(backend: str, texts: list[str]) -> None:
    starts = iter(range(0, len(texts), _TEXTS_IN_A_REQUEST))

    async def send() -> None:
        for start in starts:
            some = texts[start : start + _TEXTS_IN_A_REQUEST]
            await client.embeddings.create(model=model, input=some)

    async with AsyncOpenAI(base_url=f"{backend}/v1", api_key="none") as client:
        model = (await client.models.list()).data[0].id
        await asyncio.gather(*(send() for _ in range(_OPEN_REQUESTS)))


if __name__ == "__main__":
    main()
