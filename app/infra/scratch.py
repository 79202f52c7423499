"""A database for one task, to sort or look up more rows than should be kept in memory."""

import sqlite3


def scratch_database(schema: str) -> sqlite3.Connection:
    """SQLite keeps it in a temporary file without a name, which goes when it is closed."""
    connection = sqlite3.connect("")
    connection.executescript(f"PRAGMA journal_mode = OFF; {schema}")
    return connection
