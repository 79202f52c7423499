"""The queries that find files, and the one that finds what an `Idempotency-Key` made."""

from typing import TypeVar

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from app.files.models import File, Upload
from app.files.schemas import FileQuery
from app.http.errors import Conflict, NotFound
from app.infra.db import NOW
from app.ledger.models import Batch

Made = TypeVar("Made", File, Upload, Batch)


def get_file(session: Session, tenant: str, id: str, *, lock: bool = False) -> File:
    query = visible_files(tenant).where(File.id == id)
    file = session.scalar(query.with_for_update() if lock else query)
    if file is None:
        raise NotFound("file", id)
    return file


def find_repeat(
    session: Session, table: type[Made], tenant: str, key: str | None, **same: object
) -> Made | None:
    """What the first call with this key made. It must have the `same` values as this call."""
    first = select(table).filter_by(tenant=tenant, idempotency_key=key)
    earlier = session.scalar(first) if key else None
    if earlier and any(getattr(earlier, name) != value for name, value in same.items()):
        message = f"This Idempotency-Key was used for {earlier.id}, which is different."
        raise Conflict(message, code="idempotency_conflict")
    return earlier


def visible_files(tenant: str) -> Select[File]:
    return select(File).where(File.tenant == tenant, File.ready, File.expires_at > NOW)


def list_files(session: Session, tenant: str, wanted: FileQuery) -> list[File]:
    """One more than the limit, which shows whether there is another page."""
    ascending = wanted.order == "asc"
    query = visible_files(tenant).order_by(File.id if ascending else File.id.desc())
    if wanted.after:
        query = query.where(File.id > wanted.after if ascending else File.id < wanted.after)
    if wanted.purpose:
        query = query.where(File.purpose == wanted.purpose)
    return list(session.scalars(query.limit(wanted.limit + 1)))
