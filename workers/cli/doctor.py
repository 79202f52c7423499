"""`slackwater doctor`"""

import asyncio
import textwrap
from importlib.metadata import version
from pathlib import Path

import aiohttp
import click

from app.backends.addresses import DNS, parse_address
from slackwater._shared.text import printable
from workers.cli.contract import FILE, read_contract
from workers.doctor.checks import (
    check_gauges,
    check_metrics,
    check_models,
    check_router,
    check_tokenizer,
)
from workers.doctor.findings import Finding, Level, Report
from workers.doctor.probe import LONGEST_SECONDS, probe, wake_plugin
from workers.doctor.target import Target

_COLOURS = {Level.OK: "green", Level.NOTE: "blue", Level.WARNING: "yellow", Level.PROBLEM: "red"}
_MARGIN = 9
_NOT_PROBED = (
    "The probe did not fill the engine. The plugin keeps the work that it holds back out of vLLM's "
    "waiting gauge, so the slots cannot be counted from here. It knows their number itself."
)


@click.command()
@click.option("--backend", required=True, metavar="[NAME=]URL", help="The server's root.")
@click.option(
    "--probe",
    "probing",
    is_flag=True,
    help="Also fill a vLLM server, to count its slots and test priority. Chat waits meanwhile.",
)
@click.option(
    "--contract",
    "contract_file",
    type=FILE,
    help="Compare what this contract declares about the engine with what is seen.",
)
def doctor(backend: str, probing: bool, contract_file: Path | None) -> None:
    """Check a backend, and say how to fix what it lacks.

    Its key is taken from SLACKWATER_BACKEND_API_KEY.
    """
    try:
        name, url = parse_address(backend)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--backend") from error
    if url.startswith(DNS):
        message = "give one replica's own URL, which `slackwater backends` lists"
        raise click.BadParameter(message, param_hint="--backend")
    contract = read_contract(contract_file)[1] if contract_file else None
    report = Report()
    plugin_declared = bool(contract and contract.declaration(name).scheduler_cls)
    if asyncio.run(_examine(url, probing, plugin_declared, report)) and contract:
        report.compare(contract.declaration(name))
    click.echo(f"Slackwater {version('slackwater')}")
    for finding in report.findings:
        _print(finding)
    if any(finding.level is Level.PROBLEM for finding in report.findings):
        raise SystemExit(1)


async def _examine(url: str, probing: bool, plugin_declared: bool, report: Report) -> bool:
    """Says whether the backend answered throughout."""
    target = Target(url)
    try:
        async with target.session:
            cards = await check_models(target, report)
            if not cards:
                return False
            if report.engine.gauges:
                await check_gauges(target, report)
                return True
            if probing:
                await wake_plugin(target, cards[0])
            if await check_router(target, report, plugin_declared):
                return True
            sample = await check_metrics(target, report)
            if report.has_plugin:
                if probing:
                    report.add(Level.NOTE, _NOT_PROBED)
                return True
            await check_tokenizer(target, cards[0]["id"], report)
            if probing:
                click.echo(
                    f"The probe fills every slot of {url} for up to {LONGEST_SECONDS} s, and chat "
                    "waits meanwhile. Ctrl-C frees them.\n"
                )
                await probe(target, cards[0], sample is not None, report)
            else:
                text = "Only --probe can tell whether priority works and how many slots there are."
                report.add(Level.NOTE, text)
            return True
    except (aiohttp.ClientError, TimeoutError) as error:
        report.unanswered(url, error)
        return False


def _print(finding: Finding) -> None:
    paragraphs = [finding.text, *([f"Fix: {finding.fix}"] if finding.fix else [])]
    lines = [
        line
        for paragraph in map(printable, paragraphs)
        for line in textwrap.wrap(paragraph, 90, break_long_words=False, break_on_hyphens=False)
    ]
    label = click.style(finding.level.ljust(_MARGIN), fg=_COLOURS[finding.level], bold=True)
    click.echo(label + ("\n" + " " * _MARGIN).join(lines))
