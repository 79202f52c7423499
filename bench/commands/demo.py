"""`slackwater demo`"""

import asyncio

import click

from app.backends.addresses import parse_address
from bench.demo import run
from slackwater import SlackwaterError
from workers.doctor.checks import check_models, connect
from workers.doctor.findings import Diagnosis


@click.command()
@click.option(
    "--backend",
    metavar="URL",
    help="Run the batch on this vLLM, with no made-up chat.  [default: a simulated engine]",
)
@click.option("--requests", type=click.IntRange(1, 100_000), default=72, show_default=True)
def demo(backend: str | None, requests: int) -> None:
    """Run an example batch, and watch it give way while chat comes and goes."""
    try:
        url = parse_address(backend)[1] if backend else None
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--backend") from error
    try:
        run(url, asyncio.run(_first_model(url)) if url else "simulated-model", requests)
    except SlackwaterError as error:
        raise click.ClickException(str(error)) from error


async def _first_model(url: str) -> str:
    async with connect(url) as client:
        cards = await check_models(client, report := Diagnosis())
    if not cards:
        raise click.ClickException(f"{report.findings[-1].text} {report.findings[-1].fix}")
    return str(cards[0]["id"])
