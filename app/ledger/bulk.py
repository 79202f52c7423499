"""Many rows of integers to or from the database, as one JSON value.

A driver spends more on each row than the database does. SQLite's also gives up the interpreter
for every row and column, and then waits its turn behind the dispatcher's busy loop.
"""

from collections.abc import Sequence
from typing import Any

import orjson
from sqlalchemy import BigInteger, Select, Subquery, Text, cast, func, literal, select, text
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import Session


def on_postgresql(session: Session) -> bool:
    return session.get_bind().dialect.name == "postgresql"


def fetch(session: Session, query: Select[*tuple[Any, ...]]) -> list[list[Any]]:
    """The query's rows, sorted by their first column, which must be unique."""
    columns = query.subquery().c
    if on_postgresql(session):
        gathered = func.json_agg(func.json_build_array(*columns))
    else:
        gathered = func.json_group_array(func.json_array(*columns))
    return sorted(orjson.loads(session.connection().scalar(select(cast(gathered, Text))) or "[]"))


def table(session: Session, names: Sequence[str], rows: Sequence[Sequence[int | None]]) -> Subquery:
    """These rows, to join or insert.

    Join on a whole primary key. PostgreSQL takes a batch that is newer than its statistics for a
    single row, and given its number as a constant might walk all of its requests.
    """
    packed = literal(orjson.dumps(rows).decode(), Text)
    values: list[Any]
    if on_postgresql(session):
        row = func.jsonb_array_elements(cast(packed, JSONB)).table_valued("value").c.value
        values = [row.op("->>")(text(str(n))) for n in range(len(names))]
    else:
        row = func.json_each(packed).table_valued("value").c.value
        values = [func.json_extract(row, text(f"'$[{n}]'")) for n in range(len(names))]
    labelled = (
        cast(value, BigInteger).label(name) for value, name in zip(values, names, strict=True)
    )
    return select(*labelled).subquery()
