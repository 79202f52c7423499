"""The commands that submit, follow and steer batches."""

import sys
from itertools import islice
from typing import Any

import click

from slackwater._cli import options
from slackwater._cli.output import print_batches, print_json, print_result, print_status
from slackwater._http.errors import BatchFailedError, SlackwaterError
from slackwater._jobs import job as _job
from slackwater._jobs.job import Job, get_batch
from slackwater._jobs.submit import submit_batch, submit_table
from slackwater._shared import text as _text
from slackwater._shared.results.result import parse_result
from slackwater._shared.results.status import Status, is_total_loss, metadata_of
from slackwater._shared.tables.fingerprint import METADATA_KEY
from slackwater._shared.tables.opening import open_table
from slackwater._shared.tables.saving import format_line, is_table_file, save_lines

EXIT_INCOMPLETE = 3
_TRIAL_ROWS_SHOWN = 20


@click.command()
@options.source_argument
@options.submit_options
@click.option("--reuse", metavar="BATCH", help="Run only what this earlier batch has not answered.")
@options.wait_option
@options.output_option
@options.client_options
def submit(
    file: str, wait: bool, output: str | None, url: str | None, as_json: bool, **choices: Any
) -> None:
    """Submit FILE and print the batch's id.

    FILE holds requests (- for standard input), or with --prompt a table: a file, folder, glob or
    URL of Parquet, CSV, TSV, JSONL or .xlsx.
    """
    job = _submit(url, file, output, choices)
    # Someone who tries a few rows at a terminal wants to see them.
    is_watched_trial = job._is_trial and sys.stdout.isatty()
    _announce(job, wait or output is not None or is_watched_trial, output, as_json)


@options.reports_errors
def run_file(base_url: str, file: str, out: str, **choices: Any) -> None:
    """What `slackwater run` does once its service is up."""
    _conclude(*_follow(_submit(base_url, str(file), str(out), choices), str(out)))


@click.command()
@options.batch_argument
@options.wait_option
@options.client_options
def status(batch: str, wait: bool, url: str | None, as_json: bool) -> None:
    """Show how BATCH (an id or a name) is doing, and why it waits."""
    job = get_batch(batch, base_url=url)
    now = job._settle() if wait else job._overall()
    print_status(job.status(), as_json, now)
    if wait or is_total_loss(now):
        _conclude(now)


@click.command("list")
@click.option("--limit", type=click.IntRange(min=1), default=20, show_default=True)
@options.client_options
def list_batches(limit: int, url: str | None, as_json: bool) -> None:
    """List batches, newest first."""
    batches = _job.list_batches(limit, base_url=url)
    if as_json:
        print_json([status.batch for status in batches])
    elif batches:
        print_batches(batches)
    else:
        click.echo("No batches yet. Start one with `slackwater submit FILE`.", err=True)


@click.command()
@options.batch_argument
@options.output_option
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
@options.client_options
def results(
    batch: str,
    output: str | None,
    table: str | None,
    url: str | None,
    as_json: bool,
    **which: Any,
) -> None:
    """Print the results of BATCH as they come, failures included.

    They are JSONL, except on a terminal without --json.
    """
    reading = {name: which.pop(name, None) for name in ("encoding", "sheet")}
    rows = open_table(table, **reading) if table else None
    if output:
        options.check_output(output, rows)
    job = get_batch(batch, base_url=url)
    is_watched = sys.stdout.isatty() and not (as_json or output)
    which["prompts"] |= is_watched
    lines = job._lines(**which)
    if table or (output and is_table_file(output)):
        if not output or (which["order"], which["start"], which["wait"]) != ("input", 0, True):
            raise click.UsageError("A table is written to -o, whole and in input order.")
        job.save(output, merged=which["merged"], table=rows, prompts=which["prompts"])
    elif output:
        save_lines(lines, output)
    elif not is_watched:
        for line in lines:
            click.echo(format_line(line), nl=False)
    else:
        for line in lines:
            print_result(parse_result(line))
    if which["merged"] or table:
        return
    if (now := job.status()).batch["slackwater"]["retried_by"]:
        click.echo(f"{job.id} has been retried. --merged gives the latest outcomes.", err=True)
    if is_total_loss(now):
        raise BatchFailedError(now)


@click.command()
@options.batch_argument
@options.client_options
def cancel(batch: str, url: str | None, as_json: bool) -> None:
    """Stop BATCH for good. What has finished is kept."""
    print_status(get_batch(batch, base_url=url).cancel(), as_json)


@click.command()
@options.batch_argument
@options.client_options
def pause(batch: str, url: str | None, as_json: bool) -> None:
    """Send no more of the requests of BATCH until it is resumed."""
    print_status(get_batch(batch, base_url=url).pause(), as_json)


@click.command()
@options.batch_argument
@options.client_options
def resume(batch: str, url: str | None, as_json: bool) -> None:
    """Go on with a paused BATCH."""
    print_status(get_batch(batch, base_url=url).resume(), as_json)


@click.command()
@options.batch_argument
@click.argument("window")
@options.client_options
def extend(batch: str, window: str, url: str | None, as_json: bool) -> None:
    """Give BATCH a longer WINDOW, such as 48h, counted from its creation."""
    print_status(get_batch(batch, base_url=url).extend(window), as_json)


@click.command()
@options.batch_argument
@options.deadline_option
@options.window_option
@options.class_option
@options.client_options
def update(batch: str, url: str | None, as_json: bool, **changes: Any) -> None:
    """Change the deadline, the window or the class of BATCH while it runs."""
    if not any(changes.values()):
        raise click.UsageError("Give --by, --window or --queue-class.")
    print_status(get_batch(batch, base_url=url).update(**changes), as_json)


@click.command()
@options.batch_argument
@click.option("--truncated", is_flag=True, help="Also those whose answer was cut short.")
@click.option(
    "--max-tokens", type=click.IntRange(min=1), help="Raise their limit. It implies --truncated."
)
@options.name_option
@options.deadline_option
@options.until_valid_option
@options.wait_option
@options.client_options
def retry(batch: str, wait: bool, url: str | None, as_json: bool, **choices: Any) -> None:
    """Start a batch of the failed, invalid and unfinished requests of BATCH, and print its id.

    It goes on from the latest retry. `results BATCH` with --merged or --table has the new answers.
    """
    job = get_batch(batch, base_url=url).retry(**choices)
    _announce(job, wait, None, as_json)


@click.command()
@options.batch_argument
@click.option(
    "--with-input", is_flag=True, help="Also its input file, unless another batch has it."
)
@options.client_options
def delete(batch: str, with_input: bool, url: str | None, as_json: bool) -> None:
    """Delete BATCH, which has ended, with its results."""
    job = get_batch(batch, base_url=url)
    job.delete(with_input=with_input)
    if as_json:
        print_json({"id": job.id, "deleted": True})
    else:
        click.echo(f"Deleted {job.id}.")


def _submit(url: str | None, file: str, output: str | None, choices: dict[str, Any]) -> Job:
    requests, prompt, keywords = options.sdk_arguments(file, choices)
    if output:
        options.check_output(output, requests)
    if job := _to_reuse(url, earlier := keywords.pop("reuse", None), keywords.get("name")):
        if prompt is None and METADATA_KEY in metadata_of(job.status()):
            raise click.UsageError(f"{earlier} was made from a table. Give its --prompt again.")
        return job.rerun(requests, prompt, **keywords)
    if prompt is None:
        return submit_batch(requests, base_url=url, **keywords)
    return submit_table(requests, prompt, base_url=url, **keywords)


def _to_reuse(url: str | None, earlier: str | None, name: str | None) -> Job | None:
    try:
        return get_batch(earlier, base_url=url) if earlier else None
    except SlackwaterError as error:
        # A recurring job that reuses its own name has nothing to reuse on its first night.
        if error.status_code == 404 and earlier == name:
            return None
        raise


def _announce(job: Job, wait: bool, output: str | None, as_json: bool) -> None:
    if not as_json:
        click.echo(job.id)
    now, bad_rows, wait = job._overall(), 0, wait or bool(job._until_valid)
    if now.deadline and not now.done and now.deadline.timestamp() < now.batch["expires_at"]:
        click.echo(f"Due by {_text.when(now.deadline)}", err=True)
    if wait:
        now, bad_rows = _follow(job, output)
    if as_json:
        print_json(now.batch)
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
    click.echo(f"Batch {ended.id} {ended.state}; {count:,} without an answer:", err=True)
    if unusable := count - ended.failed:
        click.echo(f"  {unusable:,} x The answer is unusable; see the `error` column.", err=True)
    for problem in ended.errors:
        click.echo(f"  {_text.printable(problem)}", err=True)
    if ended.invalid:
        click.echo(f"`slackwater retry {ended.id} --until-valid 3` asks again.", err=True)
    raise click.exceptions.Exit(EXIT_INCOMPLETE)
