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


def queued_tokens_by(
    session: Session, group: InstrumentedAttribute[str], *conditions: ColumnElement[bool]
) -> dict[str, int]:
    query = select(group, func.sum(Batch.estimated_tokens * _UNFINISHED_PART)).group_by(group)
    rows = session.execute(query.where(IS_ACTIVE, *conditions))
    return {name: round(tokens) for name, tokens in rows}


def queued_tokens(session: Session, *conditions: ColumnElement[bool]) -> int:
    return sum(queued_tokens_by(session, Batch.queue_class, *conditions).values())


def batches_by_class(session: Session, *conditions: ColumnElement[bool]) -> dict[str, int]:
    query = select(Batch.queue_class, func.count()).where(IS_ACTIVE, *conditions)
    return dict(session.execute(query.group_by(Batch.queue_class)).all())


def count_batches(session: Session, *conditions: ColumnElement[bool]) -> int:
    return sum(batches_by_class(session, *conditions).values())
