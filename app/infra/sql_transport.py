"""The broker without Redis: Celery's messages in one SQLite table.

Celery's own SQL transport keeps every message for ever, and its engine must not cross a fork. With
a connection for each message, it cost as much as all the rest of a small batch.
"""

import sqlite3
from functools import cached_property
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import virtual
from kombu.utils.json import dumps, loads

from app.infra.private import private_file

_BUSY_SECONDS = 30


class Channel(virtual.Channel):
    @cached_property
    def _db(self) -> sqlite3.Connection:
        transport: Any = self.connection
        path = transport.client.transport_options["path"]
        private_file(Path(path))
        db = sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        # Unlike WAL, this holds no lock between statements, so a worker may fork with it open.
        db.execute("PRAGMA journal_mode=TRUNCATE")
        db.execute("PRAGMA synchronous=NORMAL")
        db.execute("CREATE TABLE IF NOT EXISTS messages (queue TEXT, payload TEXT)")
        return db

    def _put(self, queue: str, message: Any, **_: Any) -> None:
        self._db.execute("INSERT INTO messages VALUES (?, ?)", (queue, dumps(message)))

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        oldest = "SELECT min(rowid) FROM messages WHERE queue = ?"
        # Looking first spares an idle worker the write lock.
        if self._db.execute(oldest, (queue,)).fetchall() != [(None,)]:
            take = f"DELETE FROM messages WHERE rowid = ({oldest}) RETURNING payload"
            for (payload,) in self._db.execute(take, (queue,)).fetchall():
                return loads(payload)
        raise Empty

    def close(self) -> None:
        super().close()
        if db := vars(self).pop("_db", None):
            db.close()


class Transport(virtual.Transport):
    Channel = Channel
    polling_interval = 0.05
    driver_type = driver_name = "sqlite"
    connection_errors = (*virtual.Transport.connection_errors, sqlite3.OperationalError)
