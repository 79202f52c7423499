"""What the client commands share: their flags, and how they fail."""

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from slackwater._http.connection import DEFAULT_URL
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


def _pairs(given: tuple[str, ...]) -> dict[str, str]:
    if any("=" not in pair for pair in given):
        raise click.BadParameter("expected KEY=VALUE")
    return dict(pair.split("=", 1) for pair in given)


def writable_folder(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    """Found out now, rather than when the batch has run for hours."""
    if path and not path.exists() and not os.access(path.parent, os.W_OK):
        raise click.BadParameter(f"cannot write to the folder {path.parent}")
    return path


def _deadline(text: str) -> str:
    """It stays text, by which `slackwater run` knows the same command again."""
    try:
        resolve(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error
    return text


def _json_file(path: str) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise click.BadParameter(f"{path}: {error}") from error


def _params(given: tuple[str, ...]) -> dict[str, Any]:
    def value(text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            return text

    return {key: value(text) for key, text in _pairs(given).items()}


def _if_given(*names: str, convert: Callable[[Any], Any] = lambda v: v, **kwargs: Any) -> Function:
    """An option that reaches the command only if it is used, so that the SDK's default holds."""

    def keep(ctx: click.Context, param: click.Parameter, value: Any) -> None:
        if value or (value == "" and param.name == "deadline"):
            ctx.params[param.name or ""] = convert(value)

    return click.option(*names, expose_value=False, callback=keep, **kwargs)


client_options = stacked(
    click.option(
        "--url",
        envvar="SLACKWATER_URL",
        show_envvar=True,
        metavar="URL",
        help=f"The service, by default {DEFAULT_URL}. Its key is read from SLACKWATER_API_KEY.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print JSON."),
    reports_errors,
)
source_argument = click.argument("file")
batch_argument = click.argument("batch")
endpoint_option = click.option(
    "--endpoint", metavar="ROUTE", help="Such as /v1/embeddings. By default that of the first line."
)
name_option = click.option(
    "--name", help="Every command takes it for the id. It passes to the next job."
)
deadline_option = _if_given(
    "--by",
    "deadline",
    metavar="TIME",
    convert=_deadline,
    help="When the results are needed, such as 09:00, '09:00 Europe/Berlin' or 8h.",
)
window_option = click.option(
    "--window",
    "completion_window",
    metavar="DURATION",
    help="What is unfinished so long after submission expires. By default 24h past any --by.",
)
class_option = click.option(
    "--queue-class", metavar="CLASS", help="Such as review, batch or background."
)
until_valid_option = _if_given(
    "--until-valid",
    type=click.IntRange(min=1),
    metavar="N",
    help="Wait, and retry invalid answers until none is left, up to N times.",
)
wait_option = click.option("--wait", is_flag=True, help="Follow the batch to its end.")
output_option = click.option(
    "-o",
    "--output",
    metavar="PLACE",
    help="Write the results to this .jsonl, .csv, .parquet or .xlsx file, folder or URL.",
)
table_options = stacked(
    _if_given("--encoding", metavar="NAME", help="Of a table that is not UTF-8, such as cp1252."),
    _if_given("--sheet", metavar="NAME", help="Of a workbook."),
)
request_options = stacked(
    endpoint_option,
    click.option("--model", help="For each line that names none."),
    _if_given("--prompt", metavar="TEMPLATE", help="For a table: a prompt with {column} in it."),
    table_options,
    _if_given("--system", metavar="TEXT", help="For a table: the system prompt."),
    _if_given(
        "--schema",
        "response_format",
        metavar="FILE",
        convert=_json_file,
        help="For a table: the JSON Schema of an answer. Its fields become columns.",
    ),
    _if_given("--max-tokens", type=click.IntRange(min=1), help="For each line that sets none."),
    _if_given(
        "--param",
        "params",
        multiple=True,
        metavar="KEY=VALUE",
        convert=_params,
        help="Any other field of a request, such as temperature=0. May be repeated.",
    ),
    _if_given("--first", type=click.IntRange(min=1), metavar="N", help="Only the first N rows."),
)
submit_options = stacked(
    request_options,
    _if_given("--group-prefixes", is_flag=True, help="Run requests that begin alike together."),
    class_option,
    name_option,
    deadline_option,
    until_valid_option,
    window_option,
    click.option(
        "--metadata",
        multiple=True,
        metavar="KEY=VALUE",
        callback=lambda ctx, param, given: _pairs(given),
        help="Kept with the batch. May be repeated.",
    ),
)


def sdk_arguments(file: str, choices: dict[str, Any]) -> tuple[Any, str | None, dict[str, Any]]:
    """The requests or table, the prompt and the keywords for FILE and `request_options`."""
    keywords = {key: value for key, value in choices.items() if value is not None}
    prompt, keywords = keywords.pop("prompt", None), keywords.pop("params", {}) | keywords
    if is_single_file(file) and not (file == "-" or Path(file).expanduser().exists()):
        raise click.BadParameter(f"{file!r} does not exist.", param_hint="FILE")
    if prompt is not None:
        reading = {name: keywords.pop(name, None) for name in ("encoding", "sheet")}
        return open_table(file, **reading), prompt, keywords
    path = Path(file).expanduser()
    if not is_single_file(file) or (path.suffix.lower() in TABLE_SUFFIXES and not _is_json(path)):
        raise click.UsageError("A table needs a prompt, such as --prompt 'Classify: {text}'")
    if choices.keys() & {"system", "response_format", "encoding", "sheet"}:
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
