"""Settings as flags and variables."""

import functools
import ipaddress
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
from obstore.exceptions import BaseError as StorageError
from sqlalchemy.exc import ArgumentError, DBAPIError

from app.infra import logs
from app.infra.broker import kombu_address
from app.infra.schema import SchemaError, migrate, require_current
from app.infra.services import Services
from app.settings import Settings
from workers.cli.command_line import hide_passwords

log = logging.getLogger(__name__)

Command = Callable[..., None]
_DEFAULTS = Settings()
_SETTINGS = {field.name for field in fields(Settings)}


class Listed(click.ParamType[Any]):
    """A repeatable flag, whose variable holds a list with commas. `parse` raises ValueError."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def split_envvar_value(self, rv: str) -> list[str]:
        return [value.strip() for value in rv.split(",") if value.strip()]

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def setting(flag: str, *names: str, **details: Any) -> Callable[[Command], Command]:
    """A flag, and the variable of the same name."""
    variable = "SLACKWATER_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, **details)


def _limit(flag: str, help: str, largest: int | None = None) -> Callable[[Command], Command]:
    default = getattr(_DEFAULTS, flag.removeprefix("--").replace("-", "_"))
    kind = click.IntRange(1, largest)
    return setting(flag, type=kind, metavar="N", default=default, show_default=True, help=help)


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


def _all_of(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda so_far, add: add(so_far), options[::-1], command)


listen_options = _all_of(
    setting("--host", default=_DEFAULTS.host, show_default=True, help="Where to listen."),
    setting("--port", type=click.IntRange(1, 65535), default=_DEFAULTS.port, show_default=True),
)

job_options = _all_of(
    setting(
        "--alias",
        "model_aliases",
        type=Listed("NAME=MODEL", _alias),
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
        default=_DEFAULTS.suspect_wait_seconds,
        show_default=True,
        help="How long requests that were open at a crash wait for their backend, "
        "before one other takes them.",
    ),
    setting(
        "--webhook-allow",
        "webhook_allowed_networks",
        type=Listed("CIDR", ipaddress.ip_network),
        multiple=True,
        help="A private network that webhooks may reach. Repeatable.",
    ),
)

data_dir_option = setting(
    "--data-dir",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Where the embedded stack keeps everything.  [default: ~/.local/share/slackwater]",
)

_state_options = _all_of(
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
        show_default=True,
        expose_value=False,
        callback=lambda context, _parameter, value: context.meta.update(log_format=value),
        help="`json` is one object a line.",
    ),
)


def service_options(command: Command) -> Command:
    """Add the flags that say where the state is, and pass the command its `settings`.

    Those of `listen_options` and `job_options`, if the command has them, go into `settings` too.
    """

    @functools.wraps(command)
    def with_settings(**options: Any) -> None:
        hide_passwords()
        options["operator_key"] = _secret("SLACKWATER_OPERATOR_KEY")
        settings = take_settings(options)
        command(settings=settings, **options)

    return _state_options(with_settings)


def take_settings(options: dict[str, Any]) -> Settings:
    """Remove from a command's options those that are settings."""
    given = {name: options.pop(name) for name in _SETTINGS & options.keys()}
    return Settings(**{name: value for name, value in given.items() if value is not None})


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
        yield services


def check_storage(services: Services) -> None:
    """Only in a process that will not fork: the store's client does not survive that."""
    try:
        services.storage.check()
    except (StorageError, OSError) as error:
        raise _bad_storage(error) from error


def _bad_storage(error: Exception) -> click.ClickException:
    cause = str(error).partition("\n")[0]
    return click.ClickException(f"Cannot use --storage-url: {cause}")


def warn_if_unshared(settings: Settings) -> None:
    """For a part that runs by itself, and so perhaps on another machine than the rest."""
    if settings.database.startswith("postgres"):
        for flag, url in (("storage", settings.storage_url), ("redis", settings.redis_url)):
            if url is None:
                log.warning("Without --%s-url, every part must share %s", flag, settings.data_dir)


def start_logging(level: int = logging.INFO) -> None:
    """Slackwater's own events from `level` up, and only the warnings of libraries."""
    logs.start(level, as_json=click.get_current_context().meta.get("log_format") == "json")
