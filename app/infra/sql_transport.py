"""Celery's SQL transport, made cheap enough to poll often. It is the broker without Redis."""

import math
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import sqlalchemy as sql

# Two writes can share a timestamp, so the file is read this often whatever it looks like.
_TRUSTED_SECONDS = 5.0


class Channel(sql.Channel):
    """Opens the database only if its files have changed since a queue was found empty."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._found_empty: dict[str, tuple[object, float]] = {}

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        stamp, moment = self._stamp(), time.monotonic()
        last_stamp, last_moment = self._found_empty.pop(queue, (None, -math.inf))
        if stamp == last_stamp and moment - last_moment < _TRUSTED_SECONDS:
            self._found_empty[queue] = last_stamp, last_moment
            raise Empty
        try:
            return super()._get(queue)
        except Empty:
            self._found_empty[queue] = stamp, moment
            raise

    def _stamp(self) -> object:
        stamps, file = [], self.session.get_bind().engine.url.database
        for suffix in ("", "-wal"):
            with suppress(FileNotFoundError):
                found = Path(f"{file}{suffix}").stat()
                # Merely reading makes an empty log.
                if found.st_size:
                    stamps.append((found.st_size, found.st_mtime_ns))
        return stamps


class Transport(sql.Transport):
    Channel = Channel
    polling_interval = 0.1
