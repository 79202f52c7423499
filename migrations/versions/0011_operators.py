"""Who has stopped a backend or a batch, deleted batches, search, and the times of events."""

import unicodedata
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

_NO = sa.false()


def upgrade() -> None:
    for table in ("backends", "backend_groups"):
        op.add_column(table, sa.Column("stops", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column(
        "workers", sa.Column("has_store", sa.Boolean(), nullable=False, server_default=sa.true())
    )
    for name in ("began_at", "ended_at"):
        op.add_column("history", sa.Column(name, sa.Double()))
    for column in (
        sa.Column("paused_by", sa.JSON(), nullable=False, server_default="[]"),
        sa.Column("cancelled_by_operator", sa.Boolean(), nullable=False, server_default=_NO),
        sa.Column("not_run", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("keywords", sa.Text(), nullable=False, server_default=""),
        sa.Column("deleted_at", sa.Double()),
    ):
        op.add_column("batches", column)
    tables = sa.MetaData()
    tables.reflect(op.get_bind())
    _attribute_stops(tables)
    _fill_batches(tables)


def _attribute_stops(tables: sa.MetaData) -> None:
    """Nothing says who set a flag, so each goes to the widest scope that has it."""
    connection = op.get_bind()
    groups, backends, fleet = (tables.tables[n] for n in ("backend_groups", "backends", "fleet"))
    wider = {"hold:all"} if connection.scalar(sa.select(fleet.c.held)) else set()
    of_group: dict[str | None, set[str]] = {}

    def fill(table: sa.Table, row: Any, scope: str) -> set[str]:
        inherited = of_group.get(getattr(row, "group_name", None), wider)
        stops = [
            next((one for one in inherited if one.startswith(kind)), f"{kind}:{scope}")
            for kind, is_set in (("hold", row.held), ("drain", row.draining))
            if is_set
        ]
        connection.execute(table.update().where(table.c.name == row.name).values(stops=stops))
        return set(stops)

    for row in connection.execute(groups.select()).all():
        of_group[row.name] = fill(groups, row, "group")
    for row in connection.execute(backends.select()).all():
        fill(backends, row, "own")


def _fill_batches(tables: sa.MetaData) -> None:
    connection, batches, files = op.get_bind(), tables.tables["batches"], tables.tables["files"]
    connection.execute(batches.update().where(batches.c.paused).values(paused_by=["owner"]))
    source = batches.alias()
    names = batches.c.name, files.c.filename, source.c.name
    query = (
        sa.select(batches.c.number, batches.c.error_groups, *names)
        .outerjoin(files, files.c.id == batches.c.input_file_id)
        .outerjoin(source, source.c.id == batches.c.retry_of)
    )
    rows = [
        {"at": number, "not_run": _not_run(groups), "keywords": _folded(filter(None, words))}
        for number, groups, *words in connection.execute(query)
    ]
    if rows:
        connection.execute(batches.update().where(batches.c.number == sa.bindparam("at")), rows)


def _not_run(groups: list[dict[str, str]]) -> int:
    codes = "batch_cancelled", "batch_expired"
    return sum(int(group["count"]) for group in groups if group["code"] in codes)


def _folded(words: Iterable[str]) -> str:
    letters = unicodedata.normalize("NFKD", "\n".join(words).casefold())
    return "".join(one for one in letters if not unicodedata.combining(one))
