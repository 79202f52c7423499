"""What the client commands share: their flags, and how they fail."""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from slackwater._http.connection import DEFAULT_URL, Connection
from slackwater._http.errors import SlackwaterError
from slackwater._jobs.deadline import resolve
from slackwater._shared.requests.keywords import BadKeyword
from slackwater._shared.tables.opening import TABLE_SUFFIXES, open_table
from slackwater._shared.tables.places import is_single_file
from slackwater._shared.tables.saving import check_target
from slackwater._shared.tables.table import Table
from slackwater._shared.text import printable_lines

Function = Callable[..., Any]


def stacked(*decorators: Callable[[Function], Function]) -> Callable[[Function], Function]:
    return lambda function: functools.reduce(lambda f, add: add(f), decorators[::-1], function)


def reports_errors(function: Function) -> Function:
    """Turn a failure that the user can mend into a message and exit code 1."""

    @functools.wraps(function)
    def command(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BrokenPipeError:
            raise  # as in `slackwater results | head`: click ends quietly
        except (SlackwaterError, OSError, ValueError, ModuleNotFoundError, BadKeyword) as error:
            raise click.ClickException(printable_lines(error)) from error

    return command


json_option = click.option(
    "--json",
    is_flag=True,
    expose_value=False,
    callback=lambda context, _flag, value: context.meta.update(json=value),
    help="Print JSON.",
)
url_options = stacked(
    click.option(
        "--url",
        envvar="SLACKWATER_URL",
        show_envvar=True,
        metavar="URL",
        help=f"The service, by default {DEFAULT_URL}. Its key is read from SLACKWATER_API_KEY.",
    ),
    json_option,
    reports_errors,
)


def pass_api(command: Function) -> Function:
    """Give the command a `Connection` to the service."""

    @functools.wraps(command)
    def with_api(url: str | None, **choices: Any) -> None:
        command(Connection(url), **choices)

    return url_options(with_api)


def runs_subcommand() -> bool:
    """For a group that is also a command. Its own flags would not reach a subcommand."""
    context = click.get_current_context()
    if subcommand := context.invoked_subcommand:
        for flag in context.command.params:
            if context.get_parameter_source(flag.name or "") == click.ParameterSource.COMMANDLINE:
                raise click.UsageError(f"Put {flag.opts[0]} after `{subcommand}`.")
    return bool(subcommand)


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError("expected KEY=VALUE")
    return key, value


def _json_pair(text: str) -> tuple[str, Any]:
    key, value = _pair(text)
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def _deadline(text: str) -> str:
    """It stays text, by which `slackwater run` knows the same command again."""
    resolve(text)
    return text


def _json_file(path: str) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise click.BadParameter(f"{path}: {error}") from error


name_option = click.option(
    "--name", help="Every command takes it for the id. It passes to the next job."
)
deadline_option = click.option(
    "--by",
    "deadline",
    metavar="TIME",
    type=_deadline,
    help="When the results are needed, such as 09:00, '09:00 Europe/Berlin' or 8h.",
)
scheduling_options = stacked(
    deadline_option,
    click.option(
        "--window",
        "completion_window",
        metavar="DURATION",
        help="What is unfinished so long after submission expires. By default 24h past any --by.",
    ),
    click.option("--queue-class", metavar="CLASS", help="Such as review, batch or background."),
)
until_valid_option = click.option(
    "--until-valid",
    type=click.IntRange(min=1),
    metavar="N",
    help="Wait, and retry invalid answers until none is left, up to N times.",
)
output_option = functools.partial(
    click.option,
    "-o",
    "--output",
    metavar="PLACE",
    help="Write the results to this .jsonl, .csv, .parquet or .xlsx file, folder or URL.",
)
table_options = stacked(
    click.option(
        "--encoding", metavar="NAME", help="Of a table that is not UTF-8, such as cp1252."
    ),
    click.option("--sheet", metavar="NAME", help="Of a workbook."),
)
request_options = stacked(
    click.option(
        "--endpoint",
        metavar="ROUTE",
        help="Such as /v1/embeddings. By default that of the first line.",
    ),
    click.option("--model", help="For each line that names none."),
    click.option("--prompt", metavar="TEMPLATE", help="For a table: a prompt with {column} in it."),
    table_options,
    click.option("--system", metavar="TEXT", help="For a table: the system prompt."),
    click.option(
        "--schema",
        "response_format",
        metavar="FILE",
        type=_json_file,
        help="For a table: the JSON Schema of an answer. Its fields become columns.",
    ),
    click.option("--max-tokens", type=click.IntRange(min=1), help="For each line that sets none."),
    click.option(
        "--param",
        multiple=True,
        metavar="KEY=VALUE",
        type=_json_pair,
        help="Any other field of a request, such as temperature=0. May be repeated.",
    ),
    click.option("--first", type=click.IntRange(min=1), metavar="N", help="Only the first N rows."),
    scheduling_options,
)
submit_options = stacked(
    request_options,
    click.option("--group-prefixes", is_flag=True, help="Run requests that begin alike together."),
    name_option,
    until_valid_option,
    click.option(
        "--metadata",
        multiple=True,
        metavar="KEY=VALUE",
        type=_pair,
        callback=lambda _context, _flag, pairs: dict(pairs),
        help="Kept with the batch. May be repeated.",
    ),
)


def sdk_arguments(file: str, choices: dict[str, Any]) -> tuple[Any, str | None, dict[str, Any]]:
    """The requests or table, the prompt and the keywords for FILE and `request_options`."""
    # A flag that is not used is left out, so that the default of the SDK or of a rerun holds.
    used = {key: value for key, value in choices.items() if value or value == {}}
    prompt, keywords = used.pop("prompt", None), dict(used.pop("param", ())) | used
    if is_single_file(file) and not (file == "-" or Path(file).expanduser().exists()):
        raise click.BadParameter(f"{file!r} does not exist.", param_hint="FILE")
    if prompt is not None:
        reading = {name: keywords.pop(name, None) for name in ("encoding", "sheet")}
        return open_table(file, **reading), prompt, keywords
    path = Path(file).expanduser()
    if not is_single_file(file) or (path.suffix.lower() in TABLE_SUFFIXES and not _is_json(path)):
        raise click.UsageError("A table needs a prompt, such as --prompt 'Classify: {text}'")
    if used.keys() & {"system", "response_format", "encoding", "sheet"}:
        raise click.UsageError(
            "--system, --schema, --encoding and --sheet need a table's --prompt."
        )
    return sys.stdin.buffer if file == "-" else path, None, keywords


def check_output(output: str, source: object = None) -> None:
    """Found out now, rather than when the batch has run for hours."""
    try:
        check_target(output, source if isinstance(source, Table | Path) else None)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        raise click.BadParameter(printable_lines(error), param_hint="-o") from error


def _is_json(file: Path) -> bool:
    """Requests are read whatever their file is named."""
    with file.open("rb") as content:
        return content.read(64).lstrip().startswith((b"{", b"["))
