"""A key's quotas for batches, against what its whole tenant uses.

Check them in the writing transaction.
"""

from sqlalchemy.orm import Session

from app.access.caller import Caller
from app.files.quotas import stored_bytes
from app.http.errors import ApiError, QuotaExceeded
from app.ledger.backlog import count_batches, queued_tokens
from app.ledger.models import BYTES_PER_TOKEN, Batch

_RETRY_SECONDS = 60


def check_batch_quotas(session: Session, caller: Caller, tokens: int) -> None:
    quotas, own = caller.quotas, Batch.tenant == caller.tenant
    if quotas.queued_tokens is not None:
        limit = f"This key's quota is {quotas.queued_tokens:,} queued tokens"
        if tokens > quotas.queued_tokens:
            raise QuotaExceeded(f"{limit}, and this batch has about {tokens:,}. Split the file.")
        if (held := queued_tokens(session, own)) + tokens > quotas.queued_tokens:
            raise _for_now(f"{limit}: {held:,} are queued, and this batch has about {tokens:,}.")
    if quotas.open_batches is not None and count_batches(session, own) >= quotas.open_batches:
        raise _for_now(f"This key's quota of unfinished batches, {quotas.open_batches}, is used.")


def unpacking_room(session: Session, caller: Caller, size: int) -> int | None:
    """The most that an uploaded file of `size` bytes may unpack to, or None for any amount."""
    quotas, rooms = caller.quotas, []
    if quotas.stored_bytes is not None:
        rooms.append(size + quotas.stored_bytes - stored_bytes(session, caller.tenant))
    if quotas.queued_tokens is not None:
        held = queued_tokens(session, Batch.tenant == caller.tenant)
        rooms.append((quotas.queued_tokens - held) * BYTES_PER_TOKEN)
    return max(size, min(rooms)) if rooms else None


def _for_now(message: str) -> ApiError:
    headers = {"Retry-After": str(_RETRY_SECONDS), "x-should-retry": "false"}
    return ApiError(429, message, code="quota_exceeded", headers=headers)
