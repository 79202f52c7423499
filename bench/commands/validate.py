"""`slackwater contract validate`, which runs the benchmark."""

import asyncio
from pathlib import Path

import click

from app.backends.addresses import parse_address
from app.backends.costs import learned_costs
from app.contract.document import EVERY_BACKEND, Contract
from app.contract.reports import Figures, Report
from app.contract.schemas import LearnedCosts
from bench.live import ServerError
from bench.validation import run_real, run_simulated
from slackwater._cli.options import pass_api
from slackwater._cli.output import show
from slackwater._http.connection import Connection
from workers.cli.contract import ROUTE, contract, fetch_version, read_contract
from workers.cli.contract_output import describe_validation
from workers.cli.options import FILE


@contract.command()
@click.argument("file", type=FILE)
@click.option("--like", metavar="NAME", help="The backend to simulate. By default the first.")
@click.option(
    "--backend",
    metavar="[NAME=]URL",
    help="Run on this real server instead. It is flooded at times, so use one without users.",
)
@pass_api
def validate(api: Connection, file: Path, like: str | None, backend: str | None) -> None:
    """Run FILE beside the live version on its workload, and store the report. Exits 1 on a fail."""
    if like and backend:
        raise click.UsageError("--like is for the simulated engine, and --backend for a real one.")
    text, candidate = read_contract(file)
    # What could not be applied is refused before the run.
    api.post(f"{ROUTE}/diff", text=text)
    live = fetch_version(api)
    contracts = [candidate, Contract.model_validate(live.document)]
    engine, (ours, theirs) = (
        _measure(contracts, backend) if backend else _simulate(api, contracts, like)
    )
    run = {"engine": engine, "candidate": ours.model_dump(), "live": theirs.model_dump()}
    reply = api.post(f"{ROUTE}/validate", text=text, live_version=live.version, **run)
    report = Report.model_validate(reply)
    show(reply, *describe_validation(report))
    if not report.passed:
        raise SystemExit(1)


def _simulate(
    api: Connection, contracts: list[Contract], like: str | None
) -> tuple[str, list[Figures]]:
    known = LearnedCosts.model_validate(api.get(f"{ROUTE}/validate")).backends
    if like is not None and like not in known:
        raise click.BadParameter(f"the backends are: {', '.join(known)}", param_hint="--like")
    name = like or next(iter(known), EVERY_BACKEND)
    learned = known.get(name)
    if learned_costs(learned):
        engine = f"a simulated engine with the learned costs of {name}"
    else:
        engine = "a simulated H100, since no costs have been learned yet"
    _say(f"Running the workload on {engine}.")
    return engine, run_simulated(contracts, name, learned)


def _measure(contracts: list[Contract], address: str) -> tuple[str, list[Figures]]:
    name, url = parse_address(address)
    try:
        return f"the server at {url}", asyncio.run(run_real(contracts, name, url, _say))
    except ServerError as error:
        raise click.ClickException(str(error)) from error


def _say(message: str) -> None:
    click.echo(message, err=True)
