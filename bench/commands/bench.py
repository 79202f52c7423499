"""`slackwater bench`"""

import asyncio
import json
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from app.contract.document import Contract
from bench import live, report
from bench.arms import FLEX, KINDS, WITH_PLUGIN, Arm, arms_of
from bench.engine.profiles import PROFILES
from bench.results import Run
from bench.traces import TraceError, read_trace
from bench.virtual.comparison import compare
from bench.workloads import BATCHES, CHATS, RAMP_PHASES, chat_workload
from workers.cli.contract import read_contract

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_POSITIVE = click.FloatRange(0, min_open=True)
_COUNT = click.IntRange(1)


@click.command(context_settings={"show_default": True})
@click.option("--backend", metavar="URL", help="Load this real server, not a simulated one.")
@click.option(
    "--plugin-backend", metavar="URL", help="With --backend: the same server, with the plugin."
)
@click.option("--model", help="With --backend: not the first that it lists.")
@click.option("--profile", type=click.Choice(list(PROFILES)), default="h100", help="To simulate.")
@click.option("--prefill-us", type=_POSITIVE, help="A simulated prompt token's cost.")
@click.option(
    "--chat",
    type=click.Choice(list(CHATS)),
    help="[default: light on a CPU or with --backend, else bursty]",
)
@click.option("--rate", type=_POSITIVE, help="Chats a second, in place of the workload's own.")
@click.option("--trace", type=_FILE, help="Replay an Azure or Mooncake trace as the chat.")
@click.option(
    "--batch", type=click.Choice(list(BATCHES)), help="[default: small with light chat, else large]"
)
@click.option("--output-scale", type=_POSITIVE, default=1.0, help="Of the batch's answers.")
@click.option("--contract", type=_FILE, help="In place of the default one.")
@click.option(
    "--arm",
    "kinds",
    type=click.Choice(list(KINDS)),
    multiple=True,
    help="[default: all but plugin-schema and those of flex]",
)
@click.option("--fixed", "sweep", type=_COUNT, multiple=True, help="A limit for the sweep.")
@click.option(
    "--flood",
    type=_COUNT,
    help="Requests at once in a flood, and flex callers. [default: twice the slots]",
)
@click.option("--seconds", type=_POSITIVE, default=900.0, help="Of chat, for each arm.")
@click.option("--seed", type=int, default=0)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="slackwater-bench.json",
    help="The figures. The plot goes beside them, as a PNG.",
)
def bench(**options: Any) -> None:
    """Measure what a batch gains and what chat loses, with Slackwater and without."""
    output: Path = options["output"]
    if not output.parent.is_dir():
        raise click.BadParameter(f"there is no folder {output.parent}", param_hint="--output")
    small = bool(options["backend"]) or options["profile"] == "cpu"
    options["chat"] = options["chat"] or ("light" if small else "bursty")
    options["batch"] = options["batch"] or ("small" if small else "large")
    contract = read_contract(options["contract"])[1] if options["contract"] else Contract()
    try:
        runs = _run(options, contract, small)
    except (TraceError, live.ServerError, ValueError) as error:
        raise click.ClickException(str(error)) from error

    workload = options["trace"].stem if options["trace"] else f"{options['chat']} chat"
    engine = "Real server" if options["backend"] else f"SIMULATED {options['profile'].upper()}"
    title, rows = f"{engine}, {workload}", report.rows_of(runs)
    click.echo(f"\n{title}\n{report.table(rows)}")
    figures = {"simulated": not options["backend"], "options": options, "arms": rows}
    if options["backend"]:
        # A real machine's drift shows only here.
        figures["chats"] = {arm.name: list(map(asdict, run.chats)) for arm, run in runs.items()}
    if workload == "ramp chat" and not options["backend"]:
        figures["phases"] = _phases(runs, options["seconds"])
    output.write_text(json.dumps(figures, indent=1, default=str) + "\n")
    if find_spec("matplotlib"):
        bound = contract.governor_policy("").slowdown
        report.plot(rows, title, bound, picture := output.with_suffix(".png"))
        click.echo(f"\nWrote {output} and {picture}")
    else:
        click.echo(f"\nWrote {output}. For a plot, install Slackwater with its `plot` extra.")


def _run(options: dict[str, Any], contract: Contract, small: bool) -> dict[Arm, Run]:
    seconds, seed = options["seconds"], options["seed"]
    if options["trace"]:
        chats = read_trace(options["trace"], seconds)
    else:
        chats = chat_workload(options["chat"], seconds, seed, options["rate"])
    batch = replace(BATCHES[options["batch"]], output_scale=options["output_scale"])
    profile = PROFILES[options["profile"]]
    sweep = options["sweep"] or ((1, 4, 16) if small else (1, 2, 4, 8, 16, 32, 64, 128))
    flood = options["flood"] or (64 if small else 2 * profile.max_sequences)
    has_plugin = options["plugin_backend"] or not options["backend"]
    usual = [kind for kind in KINDS if kind not in WITH_PLUGIN + FLEX]
    usual += ["plugin"] * bool(has_plugin)
    kinds = list(dict.fromkeys(options["kinds"] or usual))
    if not has_plugin and set(kinds) & set(WITH_PLUGIN):
        raise ValueError("on a real server, the plugin's arms need --plugin-backend")
    if not options["backend"] and set(kinds) & set(FLEX):
        raise ValueError("the arms of flex need --backend")
    arms = arms_of(kinds, sorted(set(sweep)), flood)

    if url := options["backend"]:
        warm_up = min(seconds / 3, 30.0)
        plan = live.Plan(
            chats,
            batch,
            seconds,
            warm_up,
            seed,
            options["model"],
            options["contract"],
            options["plugin_backend"],
        )
        minutes = (len(arms) - 1) * (seconds + warm_up) / 60 + 1
        _say(f"This loads {url} for about {minutes:.0f} minutes, and will slow its real users.")
        return asyncio.run(live.compare(url, arms, plan, _say))
    if options["prefill_us"]:
        profile = replace(profile, prefill_token_seconds=options["prefill_us"] / 1e6)
    runs = {}
    for arm, run in compare(
        profile, arms, chats, batch, contract.governor_policy(""), seconds, seed
    ):
        runs[arm] = run
        _say(f"Simulated: {arm.name}")
    return runs


def _phases(runs: dict[Arm, Run], seconds: float) -> list[dict[str, Any]]:
    length, phases = seconds / len(RAMP_PHASES), []
    for number, load in enumerate(RAMP_PHASES):
        rows = report.rows_of(runs, number * length, (number + 1) * length)
        click.echo(f"\nPhase {number + 1}, chat at {load:.0%} of its peak\n{report.table(rows)}")
        phases.append({"load": load, "arms": rows})
    return phases


def _say(message: str) -> None:
    click.echo(message, err=True)
