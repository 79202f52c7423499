"""Sums of history, over a span that ends now."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from sqlalchemy import ColumnElement, SQLColumnExpression, and_, func, select, true
from sqlalchemy.orm import Session

from app.history.models import Bucket, Sample, Table, UsageSample, figures_of
from app.history.store import EVER, KEPT
from app.http.durations import DAY, parse_duration

_MOST_DAYS = max(KEPT.values()) // DAY


class Sums(Counter[str | tuple[str, float]]):
    """Figures by their names, and numbers of chats by the `latency` and `edge` of a `Bucket`."""

    def ratio(self, part: str, whole: str) -> float | None:
        return self[part] / self[whole] if self[whole] else None


@dataclass(frozen=True, slots=True)
class Span:
    start: int
    end: float
    step: int
    """The finest resolution that reaches back so far."""

    @classmethod
    def before(cls, end: float, duration: str) -> Self:
        seconds = parse_duration(duration, param="since", most_days=_MOST_DAYS)
        step = min(step for step, kept in KEPT.items() if kept >= seconds)
        return cls(int(end - seconds) // step * step, end, step)

    def covers(self, table: Table) -> ColumnElement[bool]:
        return (table.step == self.step) & (table.start >= self.start)


ALL_TIME = Span(start=EVER, end=math.inf, step=EVER)


@dataclass(slots=True)
class Activity:
    """What one backend did in a span, or several together."""

    by_load: dict[bool, Sums] = field(default_factory=lambda: {True: Sums(), False: Sums()})
    """By whether the engine had batch work."""
    seconds_by_reason: Counter[str] = field(default_factory=Counter)

    @property
    def whole(self) -> Sums:
        return Sums(self.by_load[True] + self.by_load[False])


def activities(
    session: Session, span: Span, only: str | None = None
) -> defaultdict[str | None, Activity]:
    """By the name of each backend that has history in the span, and under None for all."""
    found: defaultdict[str | None, Activity] = defaultdict(Activity)

    def shown(table: type[Sample | Bucket]) -> ColumnElement[bool]:
        return span.covers(table) & (true() if only is None else table.backend == only)

    states = Sample.backend, Sample.loaded, Sample.reason
    for (backend, loaded, reason), sums in sums_by(session, shown(Sample), *states):
        for activity in (found[backend], found[None]):
            activity.by_load[loaded].update(sums)
            if reason:
                activity.seconds_by_reason[reason] += sums["seconds"]
    ranges = Bucket.backend, Bucket.loaded, Bucket.latency, Bucket.edge
    for (backend, loaded, *bucket), sums in sums_by(session, shown(Bucket), *ranges, table=Bucket):
        for activity in (found[backend], found[None]):
            activity.by_load[loaded][tuple(bucket)] += sums["chats"]
    return found


def usage_by(
    session: Session, span: Span, group: SQLColumnExpression[str], **wanted: str | bool | None
) -> dict[str, Sums]:
    """`wanted` are values that the rows must have, such as `flex=True`. None stands for any."""
    filters = (
        getattr(UsageSample, name) == value for name, value in wanted.items() if value is not None
    )
    found = sums_by(session, and_(span.covers(UsageSample), *filters), group, table=UsageSample)
    return {name: sums for (name,), sums in found}


def sums_by(
    session: Session,
    condition: ColumnElement[bool],
    *groups: SQLColumnExpression[Any],
    table: Table = Sample,
) -> Iterator[tuple[tuple[Any, ...], Sums]]:
    names = figures_of(table)
    totals = (func.sum(getattr(table, name)) for name in names)
    query = select(*groups, *totals).where(condition).group_by(*groups).order_by(*groups)
    for row in session.connection().execute(query):
        yield row[: len(groups)], Sums(dict(zip(names, row[len(groups) :], strict=True)))
