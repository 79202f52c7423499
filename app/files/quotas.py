"""A key's quota of stored bytes, against what its whole tenant uses."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from app.access.caller import Caller
from app.files.models import File
from app.files.repository import visible_files
from app.http.errors import QuotaExceeded
from app.ledger.models import Batch


def check_storage(session: Session, caller: Caller, size: int) -> int | None:
    """Call it before the new file is marked ready. Returns the room, or None if it has no limit."""
    if caller.quotas.stored_bytes is None:
        return None
    room = caller.quotas.stored_bytes - stored_bytes(session, caller.tenant)
    if room < max(size, 1):
        raise QuotaExceeded(does_not_fit(caller))
    return room


def stored_bytes(session: Session, tenant: str) -> int:
    files = visible_files(tenant).with_only_columns(func.sum(File.bytes))
    unpacked = select(func.sum(Batch.extra_bytes)).where(
        Batch.tenant == tenant, Batch.input_key.is_not(None)
    )
    return int(session.scalar(files) or 0) + int(session.scalar(unpacked) or 0)


def does_not_fit(caller: Caller) -> str:
    return (
        f"This file does not fit in the key's quota of {caller.quotas.stored_bytes:,} stored "
        "bytes. Delete some files first."
    )
