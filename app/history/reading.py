"""Sums of history, over a span that ends now."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import InstrumentedAttribute, Session

from app.history.models import FIGURES, Bucket, Sample, Usage
from app.history.store import KEPT
from app.http.durations import DAY, parse_duration

_MOST_DAYS = max(KEPT.values()) // DAY


class Sums(Counter[str]):
    """The figures of some samples, added up."""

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

    def covers(self, table: type[Sample | Bucket | Usage]) -> ColumnElement[bool]:
        return (table.step == self.step) & (table.start >= self.start)


def sums_by(
    session: Session,
    condition: ColumnElement[bool],
    *groups: ColumnElement[Any] | InstrumentedAttribute[Any],
) -> Iterator[tuple[tuple[Any, ...], Sums]]:
    totals = (func.sum(Sample.__table__.columns[name]) for name in FIGURES)
    query = select(*groups, *totals).where(condition).group_by(*groups).order_by(*groups)
    for row in session.connection().execute(query):
        yield row[: len(groups)], Sums(dict(zip(FIGURES, row[len(groups) :], strict=True)))
