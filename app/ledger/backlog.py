"""How much work is waiting, as class ceilings and quotas count it."""

from sqlalchemy import ColumnElement, Double, case, cast, func, select
from sqlalchemy.orm import InstrumentedAttribute, Session

from app.ledger.lifecycle import ACTIVE
from app.ledger.models import Batch

IS_ACTIVE = Batch.status.in_(ACTIVE)
# A paused batch takes no room in its class, or one tenant could close that to all others.
TAKES_ROOM = Batch.admitted & ~Batch.paused & Batch.backend.is_(None)
_UNFINISHED_PART = case(
    (Batch.total > 0, 1 - cast(Batch.completed + Batch.failed, Double) / Batch.total), else_=1.0
)


def queued_tokens(session: Session, *conditions: ColumnElement[bool]) -> int:
    query = select(func.sum(Batch.estimated_tokens * _UNFINISHED_PART)).where(
        IS_ACTIVE, *conditions
    )
    return round(session.scalar(query) or 0)


def queued_tokens_by(
    session: Session, group: InstrumentedAttribute[str], *conditions: ColumnElement[bool]
) -> dict[str, int]:
    query = select(group, func.sum(Batch.estimated_tokens * _UNFINISHED_PART)).group_by(group)
    rows = session.connection().execute(query.where(IS_ACTIVE, *conditions))
    return {name: round(tokens) for name, tokens in rows}


def count_batches(session: Session, *conditions: ColumnElement[bool]) -> int:
    query = select(func.count()).select_from(Batch).where(IS_ACTIVE, *conditions)
    return session.execute(query).scalar_one()


def batches_by_class(session: Session) -> dict[str, int]:
    query = select(Batch.queue_class, func.count()).where(IS_ACTIVE).group_by(Batch.queue_class)
    return dict(session.execute(query).all())
