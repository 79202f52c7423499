"""Whose files are validated next. No tenant gets all of the slots, however large its files."""

from collections import Counter

from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session

from app.backends.models import Worker
from app.backends.repository import served_models
from app.infra.db import NOW
from app.ledger.lifecycle import Status
from app.ledger.models import Batch

TENANT_SLOTS = 3
"""For each worker, so that two large files do not hold up their owner's small one."""

_VALIDATING = Batch.status == Status.VALIDATING
_WORKERS = select(func.count()).where(Worker.expires_at > NOW)
_RUNNING = (
    select(Batch.tenant, func.count())
    .where(_VALIDATING, Batch.step_expires_at > NOW, Batch.step_failures == 0)
    .group_by(Batch.tenant)
)
_WAITING = (
    select(Batch.id, Batch.tenant, Batch.awaits_models, Batch.backend)
    .where(_VALIDATING, or_(Batch.step_expires_at.is_(None), Batch.step_expires_at <= NOW))
    .order_by(Batch.number)
)


def has_room(session: Session, tenant: str) -> bool:
    running = _running(session)[tenant]
    return running < TENANT_SLOTS or running < _share(session)


def due(session: Session, only: str | None = None) -> list[str]:
    """The ids of each tenant's oldest batches, as far as it has room. `only` is a tenant."""
    waiting = session.execute(
        _WAITING if only is None else _WAITING.where(Batch.tenant == only)
    ).all()
    if not waiting:
        return []
    running, share, found = _running(session), _share(session), []
    for batch_id, tenant, awaits_models, backend in waiting:
        if running[tenant] < share and (not awaits_models or served_models(session, only=backend)):
            running[tenant] += 1
            found.append(batch_id)
    return found


def _running(session: Session) -> Counter[str]:
    return Counter(dict(session.execute(_RUNNING).all()))


def _share(session: Session) -> int:
    return TENANT_SLOTS * max(1, session.scalars(_WORKERS).one())
