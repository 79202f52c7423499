"""What an operator can set. `workers.cli.options` turns these into flags and variables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

from slackwater._shared.reading.limits import ReadLimits

_LIMITS = ReadLimits()


def default_data_dir() -> Path:
    return Path.home() / ".local" / "share" / "slackwater"


@dataclass(frozen=True, slots=True)
class Settings:
    data_dir: Path = field(default_factory=default_data_dir)
    database_url: str | None = field(default=None, repr=False)
    """None is SQLite in the data folder."""
    storage_url: str | None = None
    """None is a folder in the data folder."""
    redis_url: str | None = field(default=None, repr=False)
    """As redis-py reads it, `unix://` included. With None, Celery's messages go through SQL."""

    host: str = "127.0.0.1"
    port: int = 8080
    advertised_host: str | None = None
    """Where workers reach this process, for its flex requests. None goes by `host`."""
    operator_key: str | None = field(default=None, repr=False)

    model_aliases: Mapping[str, str] = field(default_factory=dict)
    max_file_bytes: int = _LIMITS.max_file_bytes
    """Holds before and after unpacking."""
    max_requests: int = _LIMITS.max_requests
    max_line_bytes: int = _LIMITS.max_line_bytes
    max_depth: int = _LIMITS.max_depth
    max_calls_per_minute: int = 12_000
    """For one key, at one API process."""
    retention_days: int = 30
    """How long a file is kept, unless its owner asks for something else."""
    purge_days: int | None = None
    """How long an ended batch, with its files, and an audit entry are kept. None is for ever."""
    suspect_wait_seconds: int = 600
    """How long requests that were open at a crash wait for their backend to come back."""
    webhook_allowed_networks: tuple[IPv4Network | IPv6Network, ...] = ()
    """The private networks that webhooks may reach."""

    @property
    def limits(self) -> ReadLimits:
        return ReadLimits(
            self.max_file_bytes, self.max_requests, self.max_line_bytes, self.max_depth
        )

    @property
    def sqlite_file(self) -> Path:
        return self.data_dir.absolute() / "slackwater.db"

    @property
    def database(self) -> str:
        return self.database_url or f"sqlite:///{self.sqlite_file}"

    @property
    def storage(self) -> str:
        return self.storage_url or (self.data_dir.absolute() / "store").as_uri()
