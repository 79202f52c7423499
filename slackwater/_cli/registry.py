"""Where each command lives. A command's module is imported only when the command is used."""

import importlib
import sys
from pathlib import Path
from typing import NamedTuple

import click


class Entry(NamedTuple):
    module: str
    summary: str  # repeated here so that `slackwater --help` imports no command
    function: str | None = None  # where it is not named as the command is

    @property
    def needs_server(self) -> bool:
        return not self.module.startswith("slackwater.")


JOBS, SERVICE, CONTROLS = "slackwater._cli.jobs", "workers.cli.service", "workers.cli.controls"
SECTIONS = {
    "Get started": {
        "serve": Entry(SERVICE, "Run the whole service in front of a vLLM server."),
        "run": Entry("workers.cli.run", "Run one file from start to finish."),
        "demo": Entry("bench.commands.demo", "Watch a batch give way to chat."),
    },
    "Work with batches": {
        "check": Entry("slackwater._cli.check", "Report every bad line of a file."),
        "submit": Entry(JOBS, "Submit a file of requests, or a table."),
        "status": Entry(JOBS, "Show how a batch is doing, and why it waits."),
        "list": Entry(JOBS, "List batches.", function="list_batches"),
        "results": Entry(JOBS, "Print or save a batch's results."),
        "cancel": Entry(JOBS, "Stop a batch for good."),
        "pause": Entry(JOBS, "Stop a batch for now."),
        "resume": Entry(JOBS, "Go on with a paused batch."),
        "extend": Entry(JOBS, "Give a batch more time."),
        "update": Entry(JOBS, "Change a batch's deadline, window or class."),
        "retry": Entry(JOBS, "Run a batch's failed, invalid and unfinished requests again."),
        "delete": Entry(JOBS, "Delete a batch that has ended, with its results."),
    },
    "Operate": {
        "backends": Entry("workers.cli.backends", "Show the backends."),
        "hold": Entry(CONTROLS, "Stop batch work at once."),
        "release": Entry(CONTROLS, "Let held work go on."),
        "tenants": Entry(CONTROLS, "See and stop any tenant's batches."),
        "suspects": Entry(CONTROLS, "Deal with requests that may crash an engine."),
        "report": Entry("workers.cli.report", "Show what batch work gained and cost."),
        # The benchmark has the whole group, since it adds `contract validate`.
        "contract": Entry("bench.commands.validate", "Show or change the scheduling contract."),
        "keys": Entry("workers.cli.access", "Manage API keys."),
        "audit": Entry("workers.cli.access", "Show who did what."),
        "doctor": Entry("workers.cli.doctor", "Examine a backend."),
    },
    "Run one part": {
        "api": Entry(SERVICE, "Run the job API."),
        "worker": Entry(SERVICE, "Run the workers."),
        "gateway": Entry(SERVICE, "Run the proxy for interactive traffic."),
        "migrate": Entry(SERVICE, "Bring the database up to date."),
    },
    "Measure": {
        "prove": Entry("slackwater._cli.prove", "Measure how much batch work slows your chat."),
        "bench": Entry("bench.commands.bench", "Measure harvest against chat latency."),
        "sim-engine": Entry("bench.commands.sim_engine", "Serve a simulated vLLM."),
    },
}
COMMANDS = {name: entry for section in SECTIONS.values() for name, entry in section.items()}


_PACKAGE = Path(__file__).resolve().parent.parent
_IS_CHECKOUT = (_PACKAGE.parent / "pyproject.toml").exists() and not (_PACKAGE / "_server").exists()
_SERVER = _PACKAGE.parent if _IS_CHECKOUT else _PACKAGE / "_server"


def has_server() -> bool:
    """False in `slackwater-client`."""
    return _SERVER.is_dir()


def expose_server_packages() -> None:
    """Put the server's packages ahead of any `app` or `workers` of the user's, in this process."""
    sys.path.insert(0, str(_SERVER))


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        entry = COMMANDS.get(cmd_name)
        if entry is None:
            return None
        if entry.needs_server:
            if not has_server():
                raise click.UsageError(
                    f"`{cmd_name}` is not part of slackwater-client. Install slackwater instead."
                )
            expose_server_packages()
        module = importlib.import_module(entry.module)
        command: click.Command = getattr(module, entry.function or cmd_name.replace("-", "_"))
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, section in SECTIONS.items():
            usable = {n: e for n, e in section.items() if has_server() or not e.needs_server}
            if usable:
                with formatter.section(title):
                    formatter.write_dl([(n.ljust(width), e.summary) for n, e in usable.items()])
