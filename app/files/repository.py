"""The queries that find files."""

from typing import Literal

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from app.files.models import File
from app.http.errors import NotFound
from app.infra.db import NOW


def get_file(session: Session, tenant: str, id: str, *, lock: bool = False) -> File:
    query = _visible(tenant).where(File.id == id)
    file = session.scalar(query.with_for_update() if lock else query)
    if file is None:
        raise NotFound("file", id)
    return file


def find_by_key(session: Session, tenant: str, idempotency_key: str) -> File | None:
    """It may have expired."""
    query = select(File).where(File.tenant == tenant, File.idempotency_key == idempotency_key)
    return session.scalar(query)


def list_files(
    session: Session,
    tenant: str,
    *,
    after: str | None,
    limit: int,
    order: Literal["asc", "desc"],
    purpose: str | None,
) -> list[File]:
    query = _visible(tenant).order_by(File.id if order == "asc" else File.id.desc())
    if after:
        query = query.where(File.id > after if order == "asc" else File.id < after)
    if purpose:
        query = query.where(File.purpose == purpose)
    return list(session.scalars(query.limit(limit)))


def _visible(tenant: str) -> Select[File]:
    return select(File).where(File.tenant == tenant, File.ready, File.expires_at > NOW)
