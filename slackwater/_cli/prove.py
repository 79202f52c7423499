"""`slackwater prove`"""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from tqdm import tqdm

from slackwater._cli.options import pass_api
from slackwater._cli.output import Block, Bold, echo, show
from slackwater._cli.proof_page import harvest, page
from slackwater._cli.slowdown import describe_slowdown
from slackwater._http.connection import Connection

_ROUTE = "/slackwater/v1/proofs"
_POLL_SECONDS = 5.0
_EXIT_CODES = {"beyond": 1, "unclear": 3}


@click.command()
@click.argument("backend", required=False)
@click.option("--for", "duration", default="10m", show_default=True, metavar="TIME")
@click.option(
    "--rate",
    type=click.FloatRange(0, 100, min_open=True),
    help="Send so many chats a second to each backend, and time those, not the real ones.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="slackwater-proof.html",
    show_default=True,
    help="The page with the plot.",
)
@pass_api
def prove(
    api: Connection, backend: str | None, duration: str, rate: float | None, output: Path
) -> None:
    """Measure how much batch work slows chat, on BACKEND or on all.

    Batch work stops for half of the time, at random. If there is none, throwaway work is sent.
    It exits with 0 within the bound, 1 beyond it, and 3 with too few chats to tell.
    """
    if not (output.exists() or os.access(output.parent, os.W_OK)):
        raise click.BadParameter(f"cannot write to the folder {output.parent}", param_hint="-o")
    proof = api.post(_ROUTE, duration=duration, backend=backend, chats_per_second=rate)
    try:
        _wait(api, proof)
    except KeyboardInterrupt:
        echo("Stopped early.", err=True)
    proof = api.post(f"{_ROUTE}/{proof['id']}/stop")
    output.write_text(page(proof), encoding="utf-8")
    show(proof, *_describe(proof, rate), "", f"Wrote {output}")
    verdicts = {found["verdict"] for found in proof["backends"]}
    raise SystemExit(next((code for name, code in _EXIT_CODES.items() if name in verdicts), 0))


def _wait(api: Connection, proof: dict[str, Any]) -> None:
    total = round(proof["ends_at"] - proof["began_at"])
    with tqdm(total=total, bar_format="{bar} {n}/{total} s{postfix}", leave=False) as bar:
        while proof["running"]:
            time.sleep(min(_POLL_SECONDS, max(0.1, total - proof["seconds"])))
            proof = api.post(f"{_ROUTE}/{proof['id']}/renew")
            chats = sum(found["chats"] + found["control_chats"] for found in proof["backends"])
            bar.set_postfix_str(f"{chats:,} chats counted", refresh=False)
            bar.update(round(proof["seconds"]) - bar.n)


def _describe(proof: dict[str, Any], rate: float | None) -> Iterator[Block]:
    for found in proof["backends"]:
        yield from ("", Bold(found["name"]), *describe_slowdown(found))
        if found["blocks"] and not (found["control_chats"] or rate):
            yield "If it has no chat now, send some with --rate."
        if found["blocks"]:
            yield harvest(found)
        else:
            yield "No pair of windows was completed. Give it a few minutes with --for."
        yield from (f"Warning: {warning}" for warning in found["warnings"])
