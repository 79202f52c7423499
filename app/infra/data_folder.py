"""The folder in which a process keeps whatever it has no server for."""

from pathlib import Path

from app.infra.private import named_folder

_ENTRIES = (
    *("slackwater.db", "slackwater.db-*", "wake-ups.db", "wake-ups.db-*", "store"),
    *("lock", "worker-alive", "redis.log", "redis.sock"),
)


def prepare_data_folder(folder: Path) -> None:
    """Create it, or make private what an earlier start or a restore has left in it."""
    named_folder(folder, _ENTRIES)
