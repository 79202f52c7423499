"""How much work is waiting, as class ceilings and quotas count it."""

from sqlalchemy import ColumnElement, Double, case, cast, func, select
from sqlalchemy.orm import Session

from app.ledger.lifecycle import ACTIVE
from app.ledger.models import Batch

IS_ACTIVE = Batch.status.in_(ACTIVE)
_UNFINISHED_PART = case(
    (Batch.total > 0, 1 - cast(Batch.completed + Batch.failed, Double) / Batch.total), else_=1.0
)


def queued_tokens(session: Session, *conditions: ColumnElement[bool]) -> int:
    query = select(func.sum(Batch.estimated_tokens * _UNFINISHED_PART)).where(
        IS_ACTIVE, *conditions
    )
    return round(session.scalar(query) or 0)


def count_batches(session: Session, *conditions: ColumnElement[bool]) -> int:
    query = select(func.count()).select_from(Batch).where(IS_ACTIVE, *conditions)
    return session.execute(query).scalar_one()


def batches_by_class(session: Session) -> dict[str, int]:
    query = select(Batch.queue_class, func.count()).where(IS_ACTIVE).group_by(Batch.queue_class)
    return dict(session.execute(query).all())
