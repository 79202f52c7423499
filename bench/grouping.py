"""What grouping gains on a shuffled file of questions about shared documents.

    python -m bench.grouping http://localhost:8000

The documents together should be several times the size of that server's KV cache.
"""

import random
import tempfile
import time
from pathlib import Path

import click

from bench.throughput.deployment import deployed
from slackwater import submit_table

_WORDS = ("tide", "moon", "port", "ship", "wind", "sand", "rock", "wave", "salt", "fish")


@click.command(context_settings={"show_default": True})
@click.argument("backend")
@click.option("--documents", default=24)
@click.option("--questions", default=8, help="About each document.")
@click.option("--words", default=400, help="In each document.")
def main(backend: str, documents: int, questions: int, words: int) -> None:
    seconds = {False: 0.0, True: 0.0}
    with tempfile.TemporaryDirectory() as folder, deployed(Path(folder), [backend], False) as ours:
        # There and back, so that a drift in the machine's speed falls on both alike.
        for seed, grouped in enumerate((False, True, True, False)):
            rows = _shuffled(random.Random(seed), documents, questions, words)
            started = time.monotonic()
            ended = submit_table(
                rows,
                "{document}\nQuestion {number}: what is this about?",
                group_prefixes=grouped,
                max_tokens=4,
                base_url=ours.url,
            ).wait(progress=False)
            if ended.completed != len(rows):
                raise click.ClickException(f"Some requests failed: {ended.errors}")
            seconds[grouped] += (took := time.monotonic() - started)
            click.echo(f"{'Grouped' if grouped else 'In file order':<14}{took:7.1f} s")
    click.echo(f"Grouping is {seconds[False] / seconds[True]:.1f} times as fast.")


def _shuffled(
    chance: random.Random, documents: int, questions: int, words: int
) -> list[dict[str, object]]:
    """Each seed gives other documents, so that no run finds them in the cache."""
    texts = [" ".join(chance.choices(_WORDS, k=words)) for _ in range(documents)]
    rows = [{"document": text, "number": n} for text in texts for n in range(questions)]
    return chance.sample(rows, len(rows))


if __name__ == "__main__":
    main()
