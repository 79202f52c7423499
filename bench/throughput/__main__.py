"""`python -m bench.throughput`"""

import json
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import click

from bench.throughput import crowding, flex, footprint, router, speed
from bench.throughput.plan import Figure, Plan

_MEASUREMENTS: dict[str, Callable[[Plan], Iterator[Figure]]] = {
    measure.__name__: measure
    for measure in (
        *(speed.rate, speed.start, speed.polling, speed.recovery, speed.fleet, router.router),
        *(crowding.small, crowding.refusals),
        *(flex.flex, flex.waiting),
        *(footprint.idle, footprint.large, footprint.scale, footprint.reader),
        *(footprint.table, footprint.folder),
    )
}
_LISTING = "\n".join(f"{name:<9} {measure.__doc__}" for name, measure in _MEASUREMENTS.items())


@click.command(context_settings={"show_default": True}, epilog=f"\b\n{_LISTING}")
@click.argument(
    "names", nargs=-1, type=click.Choice(list(_MEASUREMENTS)), metavar="[MEASUREMENT]..."
)
@click.option(
    "--scaled-out",
    is_flag=True,
    help="Use the empty database, the Redis and the file store that SLACKWATER_DATABASE_URL, "
    "SLACKWATER_REDIS_URL and SLACKWATER_STORAGE_URL name.",
)
@click.option(
    "--size", type=click.FloatRange(0, min_open=True), default=1.0, help="Of the full size."
)
@click.option("--max-tokens", type=click.IntRange(1, 4096), default=4, help="Of each answer.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def service(
    names: tuple[str, ...], scaled_out: bool, size: float, max_tokens: int, as_json: bool
) -> None:
    """Measure the service's own speed and memory, in front of simulated engines.

    With no measurement named it takes all, which at full size write files of several GB.
    """
    if sys.platform != "linux":
        raise click.ClickException("This needs Linux, where it reads /proc.")
    # So that its processes and files go with it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    found: dict[str, list[dict[str, object]]] = {}
    for name in names or _MEASUREMENTS:
        measure = _MEASUREMENTS[name]
        click.echo(f"\n{name}: {measure.__doc__}", err=as_json)
        with tempfile.TemporaryDirectory(prefix="slackwater-") as folder:
            for figure in measure(Plan(Path(folder), scaled_out, size, max_tokens)):
                click.echo(_line(figure), err=as_json)
                found.setdefault(name, []).append(asdict(figure) | {"met": figure.met})
    if as_json:
        settings = {"scaled_out": scaled_out, "size": size, "max_tokens": max_tokens}
        click.echo(json.dumps({"simulated": True, **settings, "figures": found}, indent=2))


def _line(figure: Figure) -> str:
    line = f"  {figure.name:<52}{figure.value:>10,.2f} {figure.unit:<14}"
    if figure.met is None:
        return line.rstrip()
    target = f"<= {figure.at_most:g}" if figure.at_least is None else f">= {figure.at_least:g}"
    return f"{line}{target:<8}{'met' if figure.met else 'MISSED'}"


if __name__ == "__main__":
    service()
