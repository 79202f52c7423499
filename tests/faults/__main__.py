"""python -m tests.faults --stack embedded --seed 1 --faults 300 --answers 50000"""

import logging
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import click

from tests.faults.catalogue import FAULTS
from tests.faults.run import Run, faults_of
from tests.faults.stacks import STACKS


@click.command()
@click.option("--stack", type=click.Choice(list(STACKS)), default="embedded", show_default=True)
@click.option("--seed", type=int, default=1, show_default=True)
@click.option("--faults", "count", type=click.IntRange(0), help="[default: each kind once]")
@click.option("--answers", type=click.IntRange(0), default=1000, show_default=True)
@click.option("--seconds", type=float, default=3600, help="Begin no fault after this long.")
@click.option(
    "--only",
    type=click.Choice([fault.name for fault in FAULTS]),
    multiple=True,
    help="Inflict only this kind. Repeatable.",
)
@click.option("--keep", is_flag=True, help="Keep the logs of a run that passes, too.")
def main(stack, seed, count, answers, seconds, only, keep):
    """Run batches under faults, and exit with 1 if any promise was broken."""
    faults = [fault for fault in faults_of(stack) if not only or fault.name in only]
    if not faults:
        raise click.UsageError(f"The {stack} stack has nothing for that fault to strike.")
    # So that the volume is unmounted and the processes are ended.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The SDK would warn of each outage.
    logging.getLogger("slackwater").setLevel(logging.ERROR)
    folder = Path(tempfile.mkdtemp(prefix=f"faults-{stack}-{seed}-"))
    click.echo(f"The logs are in {folder}")
    run = Run(stack, seed, folder)
    report = run.perform(faults, len(faults) if count is None else count, answers, seconds)
    click.echo(
        f"{stack}, seed {seed}: {report.landed.total()} faults, {report.batches.total()} batches "
        f"{dict(report.batches)}, {report.answers} answers ({report.answers_by_plugin} through "
        f"the plugin, {report.table_rows} in tables, {report.packed_rows} packed), "
        f"{report.errors} error lines, flex {dict(report.flex)}, "
        f"{len(report.breaches)} breaches"
    )
    if report.breaches:
        sys.exit(1)
    if not keep:
        shutil.rmtree(folder)


main()
