"""A key's quotas, against what its whole tenant uses. Check them in the writing transaction."""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from app.batches.models import BYTES_PER_TOKEN, Batch
from app.contract.backlog import count_batches, queued_tokens
from app.db import NOW
from app.errors import ApiError
from app.files.models import File
from app.keys.caller import Caller

_RETRY_SECONDS = 60


def check_batch_quotas(session: Session, caller: Caller, tokens: int) -> None:
    quotas, own = caller.quotas, Batch.tenant == caller.tenant
    if quotas.queued_tokens is not None:
        limit = f"This key's quota is {quotas.queued_tokens:,} queued tokens"
        if tokens > quotas.queued_tokens:
            raise _for_good(f"{limit}, and this batch has about {tokens:,}. Split the file.")
        if (held := queued_tokens(session, own)) + tokens > quotas.queued_tokens:
            raise _for_now(f"{limit}: {held:,} are queued, and this batch has about {tokens:,}.")
    if quotas.open_batches is not None and count_batches(session, own) >= quotas.open_batches:
        raise _for_now(f"This key's quota of unfinished batches, {quotas.open_batches}, is used.")


def storage_room(session: Session, caller: Caller) -> int | None:
    """The bytes that the caller may still upload, or None for any number. Raises at none."""
    if caller.quotas.stored_bytes is None:
        return None
    room = caller.quotas.stored_bytes - _stored_bytes(session, caller.tenant)
    if room <= 0:
        raise _storage_full(caller)
    return room


def check_storage(session: Session, caller: Caller, size: int) -> None:
    """Call it before the new file is marked ready."""
    room = storage_room(session, caller)
    if room is not None and size > room:
        raise _storage_full(caller)


def unpacking_room(session: Session, caller: Caller, size: int) -> int | None:
    """The most that an uploaded file of `size` bytes may unpack to, or None for any amount."""
    quotas, rooms = caller.quotas, []
    if quotas.stored_bytes is not None:
        rooms.append(size + quotas.stored_bytes - _stored_bytes(session, caller.tenant))
    if quotas.queued_tokens is not None:
        held = queued_tokens(session, Batch.tenant == caller.tenant)
        rooms.append((quotas.queued_tokens - held) * BYTES_PER_TOKEN)
    return max(size, min(rooms)) if rooms else None


def _stored_bytes(session: Session, tenant: str) -> int:
    files = select(func.sum(File.bytes)).where(
        File.tenant == tenant, File.ready, File.expires_at > NOW
    )
    unpacked = select(func.sum(Batch.extra_bytes)).where(
        Batch.tenant == tenant, Batch.input_key.is_not(None)
    )
    return int(session.scalar(files) or 0) + int(session.scalar(unpacked) or 0)


def _storage_full(caller: Caller) -> ApiError:
    return _for_good(
        f"This file does not fit in the key's quota of {caller.quotas.stored_bytes:,} stored "
        "bytes. Delete some files first."
    )


def _for_now(message: str) -> ApiError:
    headers = {"Retry-After": str(_RETRY_SECONDS), "x-should-retry": "false"}
    return ApiError(429, message, code="quota_exceeded", headers=headers)


def _for_good(message: str) -> ApiError:
    """Waiting would not help, so it is no 429."""
    return ApiError(403, message, code="quota_exceeded")
