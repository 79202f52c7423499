"""A key's quota of stored bytes, against what its whole tenant uses."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from app.access.caller import Caller
from app.files.models import File
from app.http.errors import QuotaExceeded
from app.infra.db import NOW
from app.ledger.models import Batch


def storage_room(session: Session, caller: Caller) -> int | None:
    """The bytes that the caller may still upload, or None for any number. Raises at none."""
    if caller.quotas.stored_bytes is None:
        return None
    room = caller.quotas.stored_bytes - stored_bytes(session, caller.tenant)
    if room <= 0:
        raise QuotaExceeded(does_not_fit(caller))
    return room


def check_storage(session: Session, caller: Caller, size: int) -> None:
    """Call it before the new file is marked ready."""
    room = storage_room(session, caller)
    if room is not None and size > room:
        raise QuotaExceeded(does_not_fit(caller))


def stored_bytes(session: Session, tenant: str) -> int:
    files = select(func.sum(File.bytes)).where(
        File.tenant == tenant, File.ready, File.expires_at > NOW
    )
    unpacked = select(func.sum(Batch.extra_bytes)).where(
        Batch.tenant == tenant, Batch.input_key.is_not(None)
    )
    return int(session.scalar(files) or 0) + int(session.scalar(unpacked) or 0)


def does_not_fit(caller: Caller) -> str:
    return (
        f"This file does not fit in the key's quota of {caller.quotas.stored_bytes:,} stored "
        "bytes. Delete some files first."
    )
