"""Settings as flags and variables."""

import functools
import ipaddress
import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from obstore.exceptions import BaseError as StorageError
from sqlalchemy.exc import ArgumentError, DBAPIError

from app.backends.addresses import parse_address
from app.http.errors import ApiError
from app.infra import logs
from app.infra.broker import kombu_address
from app.infra.schema import SchemaError, migrate, require_current
from app.infra.services import Services
from app.settings import Settings
from slackwater._cli.options import Function, stacked
from slackwater._http.connection import given
from workers.cli.command_line import hide_passwords

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_DEFAULTS = asdict(Settings())


class _Listed(click.types.FuncParamType[str, Any]):
    """The type of a repeatable flag, whose variable holds a list with commas."""

    def split_envvar_value(self, rv: str) -> list[str]:
        return [value.strip() for value in rv.split(",") if value.strip()]


def setting(flag: str, field: str | None = None, **details: Any) -> Function:
    """A flag, and the variable of the same name. The default is that of the field of `Settings`."""
    name = flag.removeprefix("--").replace("-", "_")
    if details.get("multiple"):
        details["type"] = _Listed(details["type"])
    else:
        details = {"default": _DEFAULTS.get(field or name), "show_default": True, **details}
    variable = f"SLACKWATER_{name.upper()}"
    return click.option(flag, field or name, envvar=variable, show_envvar=True, **details)


def _limit(flag: str, help: str, largest: int | None = None) -> Function:
    return setting(flag, type=click.IntRange(1, largest), metavar="N", help=help)


def address(text: str) -> str:
    parse_address(text)
    return text


def _alias(text: str) -> tuple[str, str]:
    alias, _, model = text.partition("=")
    if not alias or not model:
        raise ValueError(f"{text!r} is not of the form gpt-4o-mini=served-model")
    return alias, model


def _redis_url(text: str) -> str:
    """The library's own error could quote the password."""
    if not text.startswith(("redis://", "rediss://", "unix://")):
        raise click.BadParameter("it must begin with redis://, rediss:// or unix://")
    try:
        kombu_address(text)
    except ValueError:
        raise click.BadParameter("its port, or an option after its `?`, is not valid") from None
    return text


backend_option = setting(
    "--backend",
    "addresses",
    type=address,
    metavar="[NAME=]URL",
    multiple=True,
    help="vLLM or another engine, or dns+http://NAME:PORT for all behind a name. It is remembered. "
    "Its key is read from SLACKWATER_BACKEND_API_KEY. Repeatable.",
)
contract_option = setting("--contract", type=FILE, help="A scheduling contract to apply at start.")

job_options = stacked(
    setting(
        "--alias",
        "model_aliases",
        type=_alias,
        metavar="NAME=MODEL",
        multiple=True,
        callback=lambda _context, _parameter, pairs: dict(pairs),
        help="Run requests for NAME on MODEL. Repeatable.",
    ),
    _limit("--max-file-bytes", "The largest file, before and after unpacking."),
    _limit("--max-requests", "The most requests in a file."),
    _limit("--max-line-bytes", "The largest request."),
    _limit("--max-depth", "The deepest nesting in a request.", largest=250),
    _limit("--max-calls-per-minute", "The most calls by one key to one API process."),
    _limit("--retention-days", "How long files are kept by default.", largest=36500),
    _limit(
        "--purge-days",
        "Delete ended batches with their files, and audit entries, at this age.  [default: never]",
        largest=36500,
    ),
    setting(
        "--suspect-wait",
        "suspect_wait_seconds",
        type=click.IntRange(min=0),
        metavar="SECONDS",
        help="How long requests that were open at a crash wait for their backend, "
        "before one other takes them.",
    ),
    setting(
        "--webhook-allow",
        "webhook_allowed_networks",
        type=ipaddress.ip_network,
        metavar="CIDR",
        multiple=True,
        help="A private network that webhooks may reach. Repeatable.",
    ),
)

data_dir_option = setting(
    "--data-dir",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Where the embedded stack keeps everything.  [default: ~/.local/share/slackwater]",
    default=None,
)

_state_options = stacked(
    data_dir_option,
    setting("--database-url", metavar="URL", help="PostgreSQL in place of SQLite."),
    setting("--storage-url", metavar="URL", help="A folder or bucket for files."),
    setting(
        "--redis-url",
        type=_redis_url,
        metavar="URL",
        help="A Redis in place of the embedded broker.",
    ),
    setting(
        "--log-format",
        type=click.Choice(["text", "json"]),
        default="text",
        expose_value=False,
        callback=lambda context, _parameter, value: context.meta.update(log_format=value),
        help="`json` is one object a line.",
    ),
)


def service_options(command: Function) -> Function:
    """Add the flags that say where the state is, and pass the command its `settings`.

    Any other flag that is a field of `Settings` goes into `settings` too.
    """

    @functools.wraps(command)
    def with_settings(**options: Any) -> None:
        hide_passwords()
        options["operator_key"] = _secret("SLACKWATER_OPERATOR_KEY")
        command(take_settings(options), **options)

    return _state_options(with_settings)


def take_settings(options: dict[str, Any]) -> Settings:
    """Remove from a command's options those that are settings."""
    return Settings(**given({name: options.pop(name) for name in _DEFAULTS.keys() & options}))


def _secret(variable: str) -> str | None:
    if path := os.environ.get(f"{variable}_FILE"):
        try:
            return Path(path).read_text().strip() or None
        except OSError as error:
            raise click.ClickException(f"Cannot read {variable}_FILE: {error}") from error
    return os.environ.get(variable) or None


@contextmanager
def opened(settings: Settings, *, upgrade: bool = False) -> Iterator[Services]:
    """The service's state, for a command. The embedded database never needs `migrate` first."""
    try:
        services = Services.open(settings)
        if upgrade or settings.database_url is None:
            migrate(services.db)
        else:
            require_current(services.db)
    except DBAPIError as error:
        raise click.ClickException(f"Cannot open the database: {error.orig}") from error
    except ImportError as error:
        raise click.ClickException(
            f"Cannot use --database-url: {error}. Install Slackwater with its `postgres` extra."
        ) from error
    except ArgumentError as error:
        raise click.ClickException(f"Cannot use --database-url: {error}") from error
    except (StorageError, ValueError) as error:
        raise _bad_storage(error) from error
    except OSError as error:
        raise click.ClickException(f"Cannot use the folder: {error}") from error
    except SchemaError as error:
        raise click.ClickException(str(error)) from error
    with closing(services):
        try:
            yield services
        except (ApiError, ValueError) as error:
            raise click.ClickException(str(error)) from error


def check_storage(services: Services) -> None:
    """Only in a process that will not fork: the store's client does not survive that."""
    try:
        services.storage.check()
    except (StorageError, OSError) as error:
        raise _bad_storage(error) from error


def _bad_storage(error: Exception) -> click.ClickException:
    cause = str(error).partition("\n")[0]
    return click.ClickException(f"Cannot use --storage-url: {cause}")


def start_logging(level: int = logging.INFO) -> None:
    """Slackwater's own events from `level` up, and only the warnings of libraries."""
    logs.start(level, as_json=click.get_current_context().meta.get("log_format") == "json")
