"""Reading the backends, and saving what has been seen of them."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sqlalchemy import case, select, union, update
from sqlalchemy.orm import Session

from app.backends.models import Backend, Group
from app.backends.status import BackendStatus
from app.infra.db import NOW, Database

DEFAULT_CREDENTIAL = "env:SLACKWATER_BACKEND_API_KEY"


def list_backends(session: Session) -> list[Backend]:
    return list(session.scalars(select(Backend).order_by(Backend.id)))


def find_backend(session: Session, name: str) -> Backend | None:
    return session.scalar(select(Backend).where(Backend.name == name))


def name_if_unchanged(session: Session, seen: Backend) -> str | None:
    """None if it has been removed, or its lease has changed hands, since it was seen."""
    same = Backend.id == seen.id, Backend.lease_token == seen.lease_token
    return session.scalar(select(Backend.name).where(*same))


def list_groups(session: Session) -> list[Group]:
    return list(session.scalars(select(Group).order_by(Group.name)))


def backend_names(session: Session) -> list[str]:
    """Those of the backends and of the groups."""
    return list(session.scalars(union(select(Backend.name), select(Group.name))))


def served_models(session: Session, only: str | None = None) -> dict[str, str]:
    """Each name, with the first name that a backend gives to the same weights.

    Empty until each backend has been asked once, and one has listed a model.
    """
    query = select(Backend.models, Backend.status_at)
    if only:
        query = query.where((Backend.name == only) | (Backend.group_name == only))
    known = session.execute(query).all()
    if any(models is None and asked_at is None for models, asked_at in known):
        return {}
    served = {}
    for models, _ in known:
        # A root is often a path, which on another backend may hold other weights.
        firsts: dict[str, str] = {}
        for name, card in sorted((models or {}).items()):
            served[name] = firsts.setdefault(str(card.get("root") or name), name)
    return served


def api_key(backend: Backend) -> str | None:
    """Read afresh each time, so that a key in a file can be rotated."""
    kind, _, place = (backend.credential or DEFAULT_CREDENTIAL).partition(":")
    if kind == "env":
        return os.environ.get(place, "").strip() or None
    try:
        return Path(place).read_text().strip() or None
    except OSError:
        # The backend will answer 401, which is waited out and shown in its status.
        return None


def save_models(db: Database, backend: Backend, models: dict[str, Any]) -> None:
    with db.write() as session:
        session.execute(update(Backend).where(Backend.id == backend.id).values(models=models))


def save_idle(
    db: Database,
    backend: Backend,
    status: BackendStatus,
    *,
    models: dict[str, Any] | None = None,
    learned: dict[str, Any] | None = None,
) -> bool:
    """Save what was seen without a lease, unless a dispatcher has run since `backend` was read."""
    values: dict[str, Any] = {"status": asdict(status), "status_at": NOW}
    values |= {"models": models, "learned": learned}
    # A new replica may take minutes to load its model, and its ramp begins after that.
    loading = Backend.ramp_from.is_not(None) & Backend.models.is_(None)
    values["ramp_from"] = case((loading, NOW), else_=Backend.ramp_from)
    with db.write() as session:
        saved = session.execute(
            update(Backend)
            .where(Backend.id == backend.id, Backend.lease_token == backend.lease_token)
            .where(Backend.lease_expires_at.is_(None))
            .values({name: value for name, value in values.items() if value is not None})
            .returning(Backend.id)
        )
        return saved.first() is not None
