"""The queries that find batches."""

from collections.abc import Collection
from typing import Literal

from sqlalchemy import ColumnElement, Select, exists, false, or_, select, true
from sqlalchemy.orm import Session

from app.backends.models import Backend
from app.batches.search import matches
from app.http.errors import NotFound
from app.infra.db import NOW
from app.ledger.lifecycle import ACTIVE, CLOSING, ENDED, Status
from app.ledger.models import IS_KEPT, Batch, Lane, Suspect

Show = Literal["all", "open", "ended", "errors"]

_FILTERS: dict[str, ColumnElement[bool]] = {
    "all": true(),
    "open": Batch.status.in_((*ACTIVE, *CLOSING)),
    "ended": Batch.status.in_(ENDED),
    "errors": (Batch.status == Status.FAILED) | (Batch.failed > Batch.not_run),
}
_OVERDUE = select(Batch).where(Batch.status.in_(ACTIVE), Batch.expires_at <= NOW)
_UNDER_WAY = select(
    exists().where(Batch.status.in_((*ACTIVE, *CLOSING)))
    | exists().where(Backend.lease_expires_at.is_not(None))
)


def get_batch(session: Session, tenant: str | None, id: str, *, lock: bool = False) -> Batch:
    query = _visible(tenant).where(Batch.id == id)
    batch = session.scalar(query.with_for_update() if lock else query)
    if batch is None:
        raise NotFound("batch", id)
    return batch


def source_of(session: Session, id: str | None) -> Batch | None:
    """The batch that another is made from. It may have been deleted since."""
    return session.scalar(select(Batch).where(Batch.id == id))


def find_by_name(session: Session, tenant: str, name: str) -> Batch | None:
    return session.scalar(_visible(tenant).where(Batch.name == name))


def list_batches(
    session: Session,
    tenant: str | None,
    *,
    after: str,
    limit: int,
    show: Show = "all",
    search: str = "",
) -> list[Batch]:
    """Newest first."""
    query = _visible(tenant).where(_FILTERS[show])
    if search:
        by_tenant = Batch.tenant.icontains(search, autoescape=True) if tenant is None else false()
        query = query.where(matches(search) | by_tenant)
    if after:
        query = query.where(Batch.id < after)
    return list(session.scalars(query.order_by(Batch.id.desc()).limit(limit)))


def retries_of(session: Session, ids: Collection[str]) -> dict[str | None, str]:
    """The latest retry of each batch that has one."""
    if not ids:
        return {}
    query = select(Batch.retry_of, Batch.id).where(Batch.retry_of.in_(ids), IS_KEPT)
    return dict(session.execute(query.order_by(Batch.id)).all())


def _visible(tenant: str | None) -> Select[Batch]:
    """None stands for every tenant, and is for operators."""
    return select(Batch).where(IS_KEPT, true() if tenant is None else Batch.tenant == tenant)


def anything_under_way(session: Session) -> bool:
    return bool(session.scalar(_UNDER_WAY))


def any_overdue(session: Session) -> bool:
    return session.scalar(_OVERDUE.limit(1)) is not None


def lock_overdue(session: Session) -> list[Batch]:
    """Those that another transaction has locked are left for the next time."""
    return list(session.scalars(_OVERDUE.order_by(Batch.number).with_for_update(skip_locked=True)))


def any_unadmitted(session: Session) -> bool:
    waiting = select(Batch.number).where(Batch.status.in_(ACTIVE), ~Batch.admitted)
    return session.scalar(waiting.limit(1)) is not None


def due_to_finalize(session: Session) -> list[str]:
    unattended = or_(Batch.step_expires_at.is_(None), Batch.step_expires_at <= NOW)
    return list(session.scalars(select(Batch.id).where(Batch.status.in_(CLOSING), unattended)))


def models_in_use(session: Session) -> set[str]:
    running = Batch.status == Status.IN_PROGRESS, ~Batch.paused, Lane.unfinished > 0
    return set(session.scalars(select(Lane.model).distinct().join(Batch).where(*running)))


def with_suspects(session: Session) -> list[Batch]:
    """Of every tenant, oldest first."""
    query = select(Batch).where(Batch.number.in_(select(Suspect.batch_number)))
    return list(session.scalars(query.order_by(Batch.number)))


def backends_of_suspects(session: Session, batch: Batch) -> dict[int, str]:
    """Their names, by their ids."""
    owners = select(Suspect.backend_id).where(Suspect.batch_number == batch.number)
    return dict(
        session.execute(select(Backend.id, Backend.name).where(Backend.id.in_(owners))).all()
    )
