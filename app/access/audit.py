"""Who did what, and when. An entry holds ids and names, never a prompt or a secret."""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.access.caller import Caller
from app.access.models import AuditEntry
from app.infra.db import NOW

_DELETED_AT_ONCE = 20_000


def record(
    session: Session,
    caller: Caller,
    action: str,
    target: str,
    detail: str | None = None,
    *,
    tenant: str | None = None,
) -> None:
    """Call it in the action's own transaction, so that both happen or neither.

    `tenant` is the target's, where that is not the caller's.
    """
    session.add(
        AuditEntry(
            at=NOW,
            actor=caller.name,
            key_id=caller.key_id,
            tenant=tenant or caller.tenant,
            action=action,
            target=target,
            detail=detail,
        )
    )


def delete_old(session: Session, seconds: float) -> None:
    """Only the oldest entries are looked at, so that a large log is never scanned."""
    oldest = select(AuditEntry.id).order_by(AuditEntry.id).limit(_DELETED_AT_ONCE)
    old = AuditEntry.id.in_(oldest), AuditEntry.at < NOW - seconds
    session.connection().execute(delete(AuditEntry).where(*old))
