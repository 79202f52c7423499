"""The commands that submit, follow and steer batches."""

import functools
import sys
from itertools import islice
from typing import Any

import click

from slackwater._cli import options
from slackwater._cli.output import batch_rows, echo, print_result, show, show_status, wants_json
from slackwater._http.connection import given
from slackwater._http.errors import BatchFailedError, ignoring
from slackwater._jobs import submit as sdk
from slackwater._jobs.job import Job
from slackwater._shared.results.result import parse_result
from slackwater._shared.results.status import Status, is_total_loss, metadata_of
from slackwater._shared.tables.fingerprint import METADATA_KEY
from slackwater._shared.tables.opening import open_table
from slackwater._shared.tables.saving import format_line, is_table_file, save_lines
from slackwater._shared.text import when

EXIT_INCOMPLETE = 3
_TRIAL_ROWS_SHOWN = 20

wait_option = click.option("--wait", is_flag=True, help="Follow the batch to its end.")


def pass_job(command: options.Function) -> options.Function:
    """Give the command the `Job` that its BATCH argument names."""

    @click.argument("batch")
    @options.url_options
    @functools.wraps(command)
    def with_job(batch: str, url: str | None, **choices: Any) -> None:
        command(sdk.get_batch(batch, base_url=url), **choices)

    return with_job


@click.command()
@click.argument("file")
@options.submit_options
@click.option("--reuse", metavar="BATCH", help="Run only what this earlier batch has not answered.")
@wait_option
@options.output_option()
@options.url_options
def submit(file: str, wait: bool, output: str | None, url: str | None, **choices: Any) -> None:
    """Submit FILE and print the batch's id.

    FILE holds requests (- for standard input), or with --prompt a table: a file, folder, glob or
    URL of Parquet, CSV, TSV, JSONL or .xlsx.
    """
    job = _submit(url, file, output, **choices)
    # Someone who tries a few rows at a terminal wants to see them.
    is_watched_trial = job._is_trial and sys.stdout.isatty()
    _announce(job, wait or output is not None or is_watched_trial, output)


@options.reports_errors
def run_file(base_url: str, file: str, output: str, **choices: Any) -> None:
    """What `slackwater run` does once its service is up."""
    _conclude(*_follow(_submit(base_url, file, output, **choices), output))


@click.command()
@wait_option
@pass_job
def status(job: Job, wait: bool) -> None:
    """Show how BATCH (an id or a name) is doing, and why it waits."""
    now = job._settle() if wait else job._overall()
    show_status(job.status(), now)
    if wait or is_total_loss(now):
        _conclude(now)


@click.command("list")
@click.option("--limit", type=click.IntRange(min=1), default=20, show_default=True)
@options.url_options
def list_batches(limit: int, url: str | None) -> None:
    """List batches, newest first."""
    if batches := sdk.list_batches(limit, base_url=url):
        show([status.batch for status in batches], list(batch_rows(batches)))
    else:
        show([], "No batches yet. Start one with `slackwater submit FILE`.", err=True)


@click.command()
@options.output_option()
@click.option(
    "--order",
    type=click.Choice(["input", "finished"]),
    default="input",
    show_default=True,
    help="`finished` gives each result as soon as it ends.",
)
@click.option("--start", type=click.IntRange(min=0), default=0, help="Skip this many results.")
@click.option("--wait/--no-wait", default=True, help="Wait for the rest, or stop at what is there.")
@click.option("--merged", is_flag=True, help="Every request, as the latest retry left it.")
@click.option("--prompts", is_flag=True, help="Add each prompt, as is done on a terminal.")
@click.option(
    "--table",
    metavar="PLACE",
    help="With -o: the table that was submitted, to which the answers are added.",
)
@options.table_options
@pass_job
def results(job: Job, output: str | None, table: str | None, **which: Any) -> None:
    """Print the results of BATCH as they come, failures included.

    They are JSONL, except on a terminal without --json.
    """
    reading = {name: which.pop(name) for name in ("encoding", "sheet")}
    rows = open_table(table, **reading) if table else None
    if output:
        options.check_output(output, rows)
    is_watched = sys.stdout.isatty() and not (wants_json() or output)
    which["prompts"] |= is_watched
    lines = job._lines(**which)
    if table or (output and is_table_file(output)):
        if not output or (which["order"], which["start"], which["wait"]) != ("input", 0, True):
            raise click.UsageError("A table is written to -o, whole and in input order.")
        job.save(output, merged=which["merged"], table=rows, prompts=which["prompts"])
    elif output:
        save_lines(lines, output)
    elif is_watched:
        for line in lines:
            print_result(parse_result(line))
    else:
        for line in lines:
            click.echo(format_line(line), nl=False)
    if which["merged"] or table:
        return
    if (now := job.status()).batch["slackwater"]["retried_by"]:
        echo(f"{job.id} has been retried. --merged gives the latest outcomes.", err=True)
    if is_total_loss(now):
        raise BatchFailedError(now)


@click.command()
@pass_job
def cancel(job: Job) -> None:
    """Stop BATCH for good. What has finished is kept."""
    show_status(job.cancel())


@click.command()
@pass_job
def pause(job: Job) -> None:
    """Send no more of the requests of BATCH until it is resumed."""
    show_status(job.pause())


@click.command()
@pass_job
def resume(job: Job) -> None:
    """Go on with a paused BATCH."""
    show_status(job.resume())


@click.command()
@pass_job
@click.argument("window")
def extend(job: Job, window: str) -> None:
    """Give BATCH a longer WINDOW, such as 48h, counted from its creation."""
    show_status(job.extend(window))


@click.command()
@options.scheduling_options
@pass_job
def update(job: Job, **changes: Any) -> None:
    """Change the deadline, the window or the class of BATCH while it runs."""
    if not any(changes.values()):
        raise click.UsageError("Give --by, --window or --queue-class.")
    show_status(job.update(**changes))


@click.command()
@click.option("--truncated", is_flag=True, help="Also those whose answer was cut short.")
@click.option(
    "--max-tokens", type=click.IntRange(min=1), help="Raise their limit. It implies --truncated."
)
@options.name_option
@options.deadline_option
@options.until_valid_option
@wait_option
@pass_job
def retry(job: Job, wait: bool, **choices: Any) -> None:
    """Start a batch of the failed, invalid and unfinished requests of BATCH, and print its id.

    It goes on from the latest retry. `results BATCH` with --merged or --table has the new answers.
    """
    _announce(job.retry(**given(choices)), wait, None)


@click.command()
@click.option(
    "--with-input", is_flag=True, help="Also its input file, unless another batch has it."
)
@pass_job
def delete(job: Job, with_input: bool) -> None:
    """Delete BATCH, which has ended, with its results."""
    job.delete(with_input=with_input)
    show({"id": job.id, "deleted": True}, f"Deleted {job.id}.")


def _submit(
    url: str | None, file: str, output: str | None, reuse: str | None = None, **choices: Any
) -> Job:
    requests, prompt, keywords = options.sdk_arguments(file, choices)
    if output:
        options.check_output(output, requests)
    earlier = None
    # A recurring job that reuses its own name has nothing to reuse on its first night.
    with ignoring(404) if reuse == keywords.get("name") else ignoring():
        earlier = sdk.get_batch(reuse, base_url=url) if reuse else None
    if earlier:
        if prompt is None and METADATA_KEY in metadata_of(earlier.status()):
            raise click.UsageError(f"{reuse} was made from a table. Give its --prompt again.")
        return earlier.rerun(requests, prompt, **keywords)
    if prompt is None:
        return sdk.submit_batch(requests, base_url=url, **keywords)
    return sdk.submit_table(requests, prompt, base_url=url, **keywords)


def _announce(job: Job, wait: bool, output: str | None) -> None:
    if not wants_json():
        echo(job.id)
    now, bad_rows, wait = job._overall(), 0, wait or bool(job._follower.until_valid)
    if now.deadline and not now.done and now.deadline.timestamp() < now.batch["expires_at"]:
        echo(f"Due by {when(now.deadline)}", err=True)
    if wait:
        now, bad_rows = _follow(job, output)
    show(now.batch)
    if wait or is_total_loss(now):
        _conclude(now, bad_rows)


def _follow(job: Job, output: str | None) -> tuple[Status, int]:
    """How it ended with its retries, and how many rows of the saved table have no answer."""
    ended = job._settle()
    if ended.state == "failed":
        return ended, 0
    if job._is_trial:
        for result in islice(job.results(merged=True), _TRIAL_ROWS_SHOWN):
            print_result(result, err=True)
    return ended, job._save(output, True, job._table, None) if output else 0


def _conclude(ended: Status, bad_rows: int = 0) -> None:
    """Exit with 0 only if every request has its answer."""
    if is_total_loss(ended):
        raise BatchFailedError(ended)
    if ended.state == "completed" and not (ended.failed or bad_rows):
        return
    count = max(ended.failed, bad_rows)
    echo(f"Batch {ended.id} {ended.state}; {count:,} without an answer:", err=True)
    if unusable := count - ended.failed:
        echo(f"  {unusable:,} x The answer is unusable; see the `error` column.", err=True)
    echo(*(f"  {problem}" for problem in ended.errors), err=True)
    if ended.invalid:
        echo(f"`slackwater retry {ended.id} --until-valid 3` asks again.", err=True)
    raise click.exceptions.Exit(EXIT_INCOMPLETE)
