"""Connections, transactions and the database's clock. All SQL runs on SQLite and PostgreSQL."""

import re
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    URL,
    BigInteger,
    Connection,
    Double,
    Engine,
    Integer,
    MetaData,
    Text,
    create_engine,
    event,
    make_url,
    select,
    text,
)
from sqlalchemy.exc import ArgumentError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import DeclarativeBase, Session
from sqlalchemy.sql.functions import FunctionElement

from app.infra.private import private_file, restrict

_BUSY_SECONDS = 30
_CHECKPOINT_SECONDS = 0.25
# A server that vanishes without a word is noticed within a lease, and not after TCP's hours.
_POSTGRESQL_DEFAULTS = {
    "application_name": "slackwater",
    "connect_timeout": 10,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 12_000,
}
_END_STALLED = text("""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user
      AND application_name = current_setting('application_name')
      AND backend_xid IS NOT NULL AND wait_event_type = 'Client'
      AND state_change < clock_timestamp() - make_interval(secs => :seconds)
""")

# SQLite numbers rows by itself only for a key that is spelled INTEGER.
Serial = BigInteger().with_variant(Integer, "sqlite")


class Base(DeclarativeBase):
    """Times are Unix seconds in a float, since SQLite forgets time zones."""

    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        int: BigInteger,
        float: Double,
        str: Text,
        dict[str, Any]: JSON(none_as_null=True),
        list[Any]: JSON(none_as_null=True),
    }


class _Now(FunctionElement[float]):
    type = Double()
    inherit_cache = True


@compiles(_Now, "sqlite")
def _now_on_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(_Now, "postgresql")
def _now_on_postgresql(*_: Any, **__: Any) -> str:
    return "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS DOUBLE PRECISION)"


NOW = _Now()
"""The database's clock as an SQL expression. It is the one clock that all machines share."""

_SELECT_NOW = select(NOW)


def now(session: Session) -> float:
    if session.get_bind().dialect.name == "sqlite":
        # It runs in this process, and counts whole milliseconds.
        return time.time_ns() // 10**6 / 1000
    return session.connection().execute(_SELECT_NOW).scalar_one()


class Database:
    """Synchronous, and safe to share between threads, but not across a fork."""

    def __init__(self, url: str) -> None:
        try:
            parsed = make_url(re.sub("^postgres:", "postgresql:", url))
        except ValueError:
            raise ArgumentError("its port is not a number") from None
        self._turns: threading.Lock | None = None
        if parsed.get_backend_name() == "sqlite":
            self._turns = threading.Lock()
            self._reader = self.engine = _open_sqlite(parsed)
        elif parsed.get_backend_name() == "postgresql":
            self.engine = _open_postgresql(parsed)
            # All that a reader sees is of one moment, as on SQLite.
            self._reader = self.engine.execution_options(isolation_level="REPEATABLE READ")
        else:
            raise ArgumentError("it must begin with postgresql:// or sqlite:///")
        self._writer = self.engine.execution_options(writes=True)

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Never waits for a writer. Loaded rows stay readable after the block."""
        with Session(self._reader) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Commits unless the block raises. Keep it short and unnested: SQLite has one writer."""
        with (
            self._turn(),
            Session(self._writer, expire_on_commit=False) as session,
            session.begin(),
        ):
            yield session

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """SQLite's writers poll for its lock, so among many some would wait for very long."""
        if self._turns is None:
            yield
            return
        if not self._turns.acquire(timeout=_BUSY_SECONDS):
            raise PoolTimeout(f"No turn to write in {_BUSY_SECONDS} s")
        try:
            yield
        finally:
            self._turns.release()

    def end_stalled_writers(self, seconds: float) -> int:
        """Roll back the transactions of ours that have not been heard from for so long.

        A frozen process would keep its row locks for ever. PostgreSQL's own timeout for idle
        transactions misses one that stopped in the middle of a pipeline or a COPY.
        """
        if self.engine.dialect.name != "postgresql":
            return 0
        with self.engine.connect() as connection:
            return sum(connection.scalars(_END_STALLED, {"seconds": seconds}))

    def empty_log(self) -> None:
        """SQLite's write-ahead log keeps old copies of rows, with whatever was erased from them.

        Writers wait meanwhile, so it gives up soon if a reader is in the way, or the disk is full.
        """
        if self.engine.dialect.name == "sqlite":
            brief = sqlite3.connect(self.engine.url.database or "", _CHECKPOINT_SECONDS)
            with closing(brief), suppress(sqlite3.OperationalError):
                brief.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self.engine.dispose()


def _open_postgresql(url: URL) -> Engine:
    engine = create_engine(
        url,
        connect_args={k: v for k, v in _POSTGRESQL_DEFAULTS.items() if k not in url.query},
        pool_pre_ping=True,
        pool_size=10,
        # The threads of a process are the limit. With a lower one, those that hold a connection
        # could all be waiting for one that needs a second.
        max_overflow=-1,
        hide_parameters=True,
    )
    event.listen(engine, "connect", _configure_postgresql)
    return engine


def _configure_postgresql(connection: Any, _: Any) -> None:
    connection.execute(f"SET lock_timeout = '{_BUSY_SECONDS}s'")
    # One batch can make a table a thousand times larger, and a kept plan would go on scanning it.
    connection.execute("SET plan_cache_mode = force_custom_plan")
    connection.commit()


def _open_sqlite(url: URL) -> Engine:
    if url.database in (None, "", ":memory:"):
        raise ArgumentError("SQLite needs a file, since several processes share it")
    file = Path(url.database or "").absolute()
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # SQLite gives these the mode of the database when it creates them.
    for suffix in ("-wal", "-shm", "-journal"):
        restrict(Path(f"{file}{suffix}"))
    private_file(file)
    engine = create_engine(
        url,
        connect_args={"timeout": _BUSY_SECONDS, "isolation_level": None},
        max_overflow=-1,
        hide_parameters=True,
    )
    event.listen(engine, "connect", _configure_sqlite)
    event.listen(engine, "begin", _begin_on_sqlite)
    return engine


def _configure_sqlite(connection: Any, _: Any) -> None:
    # The first switch to WAL fails at once, whatever the timeout, if another connection is busy.
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    for pragma in (
        "synchronous=FULL",
        "foreign_keys=ON",
        # Without it, most builds leave deleted text in the file's free space.
        "secure_delete=ON",
        f"journal_size_limit={64 * 1024**2}",
    ):
        connection.execute(f"PRAGMA {pragma}")


def _begin_on_sqlite(connection: Connection) -> None:
    # A transaction that reads first and writes later fails at once if another wrote in between.
    writes = connection.get_execution_options().get("writes")
    connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
