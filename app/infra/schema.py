"""Bringing a database to the schema that this code needs."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, text

from app.infra.db import Database

_SCRIPTS = Path(__file__).parents[2] / "migrations"
_POSTGRESQL_LOCK = int.from_bytes(b"slackwtr")


class SchemaError(Exception):
    pass


def migrate(db: Database) -> None:
    """Any number of processes may call this at once."""
    with db.engine.execution_options(writes=True).connect() as connection:
        if connection.dialect.name == "sqlite":
            # Rebuilding a table with foreign keys on would delete the rows that refer to it.
            connection.connection.cursor().execute("PRAGMA foreign_keys=OFF")
        # Never back to the pool, then.
        connection.detach()
        with connection.begin():
            if connection.dialect.name == "postgresql":
                # Another's migration takes as long as it takes.
                connection.execute(text("SET LOCAL lock_timeout = 0"))
                connection.execute(text(f"SELECT pg_advisory_xact_lock({_POSTGRESQL_LOCK})"))
            if not _is_current(connection):
                config = Config(attributes={"connection": connection})
                config.set_main_option("script_location", str(_SCRIPTS).replace("%", "%%"))
                command.upgrade(config, "head")


def require_current(db: Database) -> None:
    with db.engine.connect() as connection:
        if not _is_current(connection):
            raise SchemaError("The database is not up to date. Run `slackwater migrate`.")


def _is_current(connection: Connection) -> bool:
    scripts = ScriptDirectory(str(_SCRIPTS))
    revision = MigrationContext.configure(connection).get_current_revision()
    if revision and revision not in {script.revision for script in scripts.walk_revisions()}:
        raise SchemaError(
            f"The database is at revision {revision}, which is newer than this Slackwater. "
            "Upgrade Slackwater, or restore a backup."
        )
    return revision == scripts.get_current_head()
