import hashlib
import logging
import os
import secrets
import shutil
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from slackwater._cli.jobs import run_file
from slackwater._cli.options import check_output, output_option, submit_options
from slackwater._shared.tables.places import is_single_file
from workers.cli import options as flags
from workers.cli.service import address_of, listen
from workers.cli.startup import prepared
from workers.runtime.processes import stack_programs
from workers.runtime.supervisor import Child, Program, stop, supervise

_STOP_SECONDS = 4.5


@click.command()
@click.argument("file")
@flags.backend_option
@output_option(required=True)
@submit_options
@flags.contract_option
@flags.data_dir_option
@flags.job_options
def run(
    file: str, addresses: tuple[str, ...], output: str, contract: Path | None, **options: Any
) -> None:
    """Run FILE from start to finish, on a service of its own.

    If it is interrupted, the same command carries on where it stopped.
    """
    if not addresses:
        raise click.UsageError("Name a vLLM server: --backend http://localhost:8000")
    if is_single_file(output):  # The parts of a folder depend on the table, which is read later.
        check_output(output)
    flags.start_logging(logging.WARNING)
    settings = flags.take_settings(options)
    name = _name_of_run(file, output, addresses, options)
    # With a key, it works even where the owner of a connection cannot be looked up.
    key = os.environ["SLACKWATER_API_KEY"] = secrets.token_urlsafe()
    settings = replace(settings, data_dir=settings.data_dir / "runs" / name, operator_key=key)
    options["name"] = options["name"] or name
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with prepared(settings, addresses, contract) as backends, listen(settings.host, 0) as listener:
        programs = stack_programs(settings, listener, backends, dispatchers=backends)
        service, finished = Child(Program("service", partial(supervise, programs))), False
        try:
            run_file(address_of(listener), file, output, **options)
            finished = True
        except (click.exceptions.Exit, click.ClickException) as error:
            # Results that could not be written are worth keeping.
            finished = not isinstance(error.__cause__, OSError)
            raise
        finally:
            stop([service], _STOP_SECONDS)
            if finished or _is_pipe(file):
                shutil.rmtree(settings.data_dir, ignore_errors=True)
            else:
                message = f"The same command carries on from what is saved in {settings.data_dir}"
                click.echo(message, err=True)


def _name_of_run(
    file: str, output: str, addresses: tuple[str, ...], options: dict[str, Any]
) -> str:
    """The same for the same command on an unchanged file. A pipe cannot be recognised."""
    if _is_pipe(file):
        return secrets.token_hex(8)
    found = Path(file).stat() if Path(file).is_file() else None
    version = found and (found.st_size, found.st_mtime_ns)
    paths = Path(file).resolve(), Path(output).absolute()
    identity = paths, *(version or ()), addresses, sorted(options.items())
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]


def _is_pipe(file: str) -> bool:
    return is_single_file(file) and not Path(file).is_file()
