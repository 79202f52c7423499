"""Whether a tight deadline is met beside another tenant's long batch, on a real server.

python -m bench.deadlines.tight http://localhost:8000
"""

import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from bench.throughput.deployment import deployed
from slackwater import Job, submit_batch
from slackwater._http.connection import Connection
from workers.engines.words import random_words

_KEYS = "/slackwater/v1/keys"
_TIGHTNESS = 1.4


@click.command(context_settings={"show_default": True})
@click.argument("backend")
@click.option("--lines", default=400, help="In the batch that has the deadline.")
def main(backend: str, lines: int) -> None:
    with tempfile.TemporaryDirectory() as folder, deployed(Path(folder), [backend], False) as ours:
        own = Connection(ours.url).post(_KEYS, name="own", operator=True)["secret"]
        other = Connection(ours.url, own).post(_KEYS, name="other", tenant="other")["secret"]

        def submit(count: int, key: str, **options: Any) -> Job:
            prompts = [random_words(8) for _ in range(count)]
            return submit_batch(prompts, max_tokens=4, base_url=ours.url, api_key=key, **options)

        def seconds(**options: Any) -> float:
            started = time.monotonic()
            submit(lines, own, **options).wait(progress=False)
            return time.monotonic() - started

        # The limiter's slow start would make the time alone look longer than it is.
        submit(lines // 2, own).wait(progress=False)
        alone_s = seconds()
        long = submit(20 * lines, other, completion_window="7d")
        while not (before := long.status().completed):
            time.sleep(0.5)
        beside_s = seconds(deadline=timedelta(seconds=_TIGHTNESS * alone_s))
        others = long.status().completed - before
    click.echo(f"Alone, it took {alone_s:.1f} s. Its deadline was {_TIGHTNESS} times that.")
    click.echo(f"Beside the long batch it took {beside_s / alone_s:.2f} times as long.")
    click.echo(f"The long batch got {others} answers meanwhile.")
    if beside_s > _TIGHTNESS * alone_s:
        raise click.ClickException("The deadline was missed.")


if __name__ == "__main__":
    main()
