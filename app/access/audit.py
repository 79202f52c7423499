"""Who did what, and when. An entry holds ids and names, never a prompt or a secret."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.access.caller import Caller
from app.access.models import AuditEntry
from app.infra.db import NOW


def record(
    session: Session, caller: Caller, action: str, target: str, detail: str | None = None
) -> None:
    """Call it in the action's own transaction, so that both happen or neither."""
    session.add(
        AuditEntry(
            at=NOW,
            actor=caller.name,
            key_id=caller.key_id,
            tenant=caller.tenant,
            action=action,
            target=target,
            detail=detail,
        )
    )


def entries(
    session: Session, *, tenant: str | None, after: int | None, limit: int
) -> Sequence[AuditEntry]:
    """The newest first."""
    query = select(AuditEntry).order_by(AuditEntry.id.desc()).limit(limit)
    if tenant is not None:
        query = query.where(AuditEntry.tenant == tenant)
    if after is not None:
        query = query.where(AuditEntry.id < after)
    return session.scalars(query).all()
