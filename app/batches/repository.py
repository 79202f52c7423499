"""The queries that find batches."""

import unicodedata
from collections.abc import Collection, Iterator
from typing import Literal

from sqlalchemy import ColumnElement, Select, exists, or_, select, true
from sqlalchemy.orm import Session

from app.backends.models import Backend
from app.http.errors import NotFound
from app.infra.db import NOW
from app.ledger.lifecycle import ACTIVE, CLOSING, ENDED, BatchStatus
from app.ledger.models import IS_KEPT, Batch, Lane

Show = Literal["all", "open", "ended", "errors"]

_FILTERS: dict[str, ColumnElement[bool]] = {
    "all": true(),
    "open": Batch.status.in_((*ACTIVE, *CLOSING)),
    "ended": Batch.status.in_(ENDED),
    "errors": (Batch.status == BatchStatus.FAILED) | (Batch.failed > Batch.not_run),
}
# A retry keeps its source's keywords, and a chain of retries must not grow without end.
_MAX_KEYWORD_CHARACTERS = 2000

OVERDUE = (
    select(Batch).where(Batch.status.in_(ACTIVE), Batch.expires_at <= NOW).order_by(Batch.number)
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


def lineage(session: Session, id: str | None) -> Iterator[Batch]:
    """This batch, the one that it is a retry of, and so on, as far as their rows are left."""
    while id and (batch := source_of(session, id)):
        yield batch
        id = batch.retry_of


def keywords(*names: str | None) -> str:
    """Without case and accents. SQLite would know the case of ASCII letters only."""
    letters = unicodedata.normalize("NFKD", "\n".join(filter(None, names)).casefold())
    return "".join(c for c in letters if not unicodedata.combining(c))[:_MAX_KEYWORD_CHARACTERS]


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
        found = [c.contains(keywords(search), autoescape=True) for c in (Batch.keywords, Batch.id)]
        found += [Batch.tenant.icontains(search, autoescape=True)] if tenant is None else []
        query = query.where(or_(*found))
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
    leased = exists().where(Backend.lease_expires_at.is_not(None))
    return bool(session.scalar(select(exists().where(_FILTERS["open"]) | leased)))


def models_in_use(session: Session) -> set[str]:
    running = Batch.status == BatchStatus.IN_PROGRESS, ~Batch.paused, Lane.unfinished > 0
    return set(session.scalars(select(Lane.model).distinct().join(Batch).where(*running)))
