"""History is written at every resolution at once, so thinning it is only a matter of deleting."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import ColumnElement, delete, func, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session
from sqlalchemy.sql.elements import KeyedColumnElement

from app.backends.models import Backend
from app.history.models import Bucket, Sample, Table, UsageSample, figures_of
from app.http.durations import DAY
from app.infra.db import Database, now

_HOUR = 3600
KEPT = {1: _HOUR + 300, 60: 2 * DAY, 900: 14 * DAY, 6 * _HOUR: 400 * DAY}
"""For how many seconds the periods of each length are kept."""
EVER = 0
"""The `step` and `start` of the totals since a backend was added, which counters need."""


@dataclass(frozen=True, slots=True)
class Stretch:
    """What happened between two moments."""

    begin: float
    end: float
    reason: str
    loaded: bool
    figures: Mapping[str, float]
    buckets: Mapping[tuple[str, float], float] = field(default_factory=dict)
    """Chats by the `latency` and `edge` of a `Bucket`."""


_Rows = dict[tuple[object, ...], dict[str, float]]


def add(session: Session, backend: str, stretches: Iterable[Stretch]) -> None:
    """The stretches' times are those of the database's clock."""
    sums: _Rows = defaultdict(lambda: defaultdict(float))
    buckets: _Rows = defaultdict(lambda: defaultdict(float))
    for stretch in stretches:
        for step, start, share in _periods(stretch.begin, stretch.end):
            row = sums[step, start, backend, stretch.reason, stretch.loaded]
            row.setdefault("began_at", max(stretch.begin, start))
            row["ended_at"] = min(stretch.end, start + (step or math.inf))
            for name, value in stretch.figures.items():
                row[name] += value * share
            for bucket, chats in stretch.buckets.items():
                buckets[step, start, backend, stretch.loaded, *bucket]["chats"] += chats * share
    add_rows(session, Sample, sums)
    add_rows(session, Bucket, buckets)


def add_rows(session: Session, table: Table, rows: Mapping[Any, Mapping[str, float]]) -> None:
    if not rows:
        return
    connection, columns = session.connection(), table.__table__.columns
    names = [column.name for column in columns if column.primary_key]
    insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)
    added = {c.name: _merged(c, insert.excluded[c.name]) for c in columns if not c.primary_key}
    zeros = dict.fromkeys(figures_of(table), 0.0)
    connection.execute(
        insert.on_conflict_do_update(index_elements=names, set_=added),
        [dict(zip(names, key, strict=True)) | {**zeros, **rows[key]} for key in rows],
    )


def _merged(column: KeyedColumnElement[float], new: ColumnElement[float]) -> ColumnElement[float]:
    if keeps := column.info.get("keeps"):
        return func.coalesce(column, new) if keeps == "first" else new
    return column + new


def _periods(begin: float, end: float) -> Iterator[tuple[int, int, float]]:
    """Each period that the time touches, with the share of the time that falls in it."""
    yield EVER, EVER, 1.0
    for step, kept in KEPT.items():
        first = int(max(begin, end - kept) // step) * step
        for start in range(first, math.ceil(end), step):
            yield step, start, (min(end, start + step) - max(begin, start)) / (end - begin)


def thin(db: Database) -> None:
    """Delete what has grown too old for its resolution, and the totals of removed backends."""
    with db.write() as session:
        moment = int(now(session))
        for table in (Sample, Bucket, UsageSample):
            for step, kept in KEPT.items():
                old = table.start < moment - kept - step
                session.connection().execute(delete(table).where(table.step == step, old))
        for table in (Sample, Bucket):
            removed = table.backend.not_in(select(Backend.name))
            session.connection().execute(delete(table).where(table.step == EVER, removed))
