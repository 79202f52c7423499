"""`slackwater doctor`"""

import asyncio
import textwrap
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

from app.backends.addresses import DNS, parse_address
from app.contract.document import Declaration
from slackwater._shared.text import printable
from workers.cli.contract import read_contract
from workers.cli.options import FILE
from workers.doctor import checks
from workers.doctor.findings import Diagnosis, Finding, Level
from workers.doctor.probe import LONGEST_SECONDS, probe, wake_plugin
from workers.engines.load import LoadReader, Reading
from workers.engines.vllm.client import Client
from workers.engines.vllm.failures import Failure

_COLOURS = {Level.OK: "green", Level.NOTE: "blue", Level.WARNING: "yellow", Level.PROBLEM: "red"}
_MARGIN = 9
_NOT_PROBED = (
    "The probe did not fill the engine. The plugin keeps the work that it holds back out of vLLM's "
    "waiting gauge, so the slots cannot be counted from here. It knows their number itself."
)


@click.command()
@click.option(
    "--backend", required=True, type=parse_address, metavar="[NAME=]URL", help="The server's root."
)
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
def doctor(backend: tuple[str, str], probing: bool, contract_file: Path | None) -> None:
    """Check a backend, and say how to fix what it lacks.

    Its key is taken from SLACKWATER_BACKEND_API_KEY.
    """
    name, url = backend
    if url.startswith(DNS):
        message = "give one replica's own URL, which `slackwater backends` lists"
        raise click.BadParameter(message, param_hint="--backend")
    declared = read_contract(contract_file)[1].declaration(name) if contract_file else None
    diagnosis = Diagnosis()
    asyncio.run(_examine(url, probing, declared, diagnosis))
    click.echo(f"Slackwater {version('slackwater')}")
    for finding in diagnosis.findings:
        _print(finding)
    if any(finding.level is Level.PROBLEM for finding in diagnosis.findings):
        raise SystemExit(1)


async def _examine(
    url: str, probing: bool, declared: Declaration | None, diagnosis: Diagnosis
) -> None:
    try:
        async with checks.connect(url) as client:
            if not (cards := await checks.check_models(client, diagnosis)):
                return
            if probing and not diagnosis.engine.gauges:
                await wake_plugin(client, cards[0])
            plugin_declared = bool(declared and declared.scheduler_cls)
            try:
                reading = await LoadReader(client).read(diagnosis.engine, plugin_declared)
            except Failure as failure:
                # A server that answers, if only with an error, is examined further.
                if failure.status is None:
                    raise
                reading = Reading()
            if diagnosis.engine.gauges:
                checks.check_gauges(reading, diagnosis)
            elif not checks.check_router(reading, diagnosis):
                await _examine_vllm(client, cards[0], probing, diagnosis)
        if declared:
            diagnosis.compare(declared)
    except Failure as failure:
        diagnosis.unanswered(url, failure)


async def _examine_vllm(
    client: Client, card: dict[str, Any], probing: bool, diagnosis: Diagnosis
) -> None:
    sample = await checks.check_metrics(client.url, diagnosis)
    if diagnosis.has_plugin:
        if probing:
            diagnosis.add(Level.NOTE, _NOT_PROBED)
        return
    await checks.check_tokenizer(client, card["id"], diagnosis)
    if probing:
        click.echo(
            f"The probe fills every slot of {client.url} for up to {LONGEST_SECONDS} s, and chat "
            "waits meanwhile. Ctrl-C frees them.\n"
        )
        await probe(client, card, sample is not None, diagnosis)
    else:
        text = "Only --probe can tell whether priority works and how many slots there are."
        diagnosis.add(Level.NOTE, text)


def _print(finding: Finding) -> None:
    paragraphs = [finding.text, *([f"Fix: {finding.fix}"] if finding.fix else [])]
    lines = [
        line
        for paragraph in map(printable, paragraphs)
        for line in textwrap.wrap(paragraph, 90, break_long_words=False, break_on_hyphens=False)
    ]
    label = click.style(finding.level.ljust(_MARGIN), fg=_COLOURS[finding.level], bold=True)
    click.echo(label + ("\n" + " " * _MARGIN).join(lines))
