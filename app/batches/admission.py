"""Whether a new batch fits its key's quotas, which class it joins, and what if that is full."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.access.caller import Caller
from app.backends.addresses import is_chosen
from app.backends.labels import label
from app.backends.repository import backend_names, list_backends
from app.contract.document import Contract, QueueClass
from app.contract.live import take_turn
from app.contract.permissions import class_is_full, permitted_class
from app.files.quotas import stored_bytes
from app.http.errors import ApiError, InvalidRequest, QuotaExceeded
from app.ledger.backlog import IS_ACTIVE, TAKES_ROOM, count_batches, queued_tokens
from app.ledger.models import BYTES_PER_TOKEN, Batch

UNADMITTED = select(Batch).where(IS_ACTIVE, ~Batch.admitted).order_by(Batch.number)


def admit(session: Session, contract: Contract, caller: Caller, batch: Batch) -> None:
    """Give a new batch its class. Call it in the transaction that adds the batch, beforehand."""
    take_turn(session)
    requested, tokens = (batch.user_metadata or {}).get("queue_class"), batch.estimated_tokens
    asked = name = permitted_class(contract, caller, requested, "metadata.queue_class")
    _check_quotas(session, caller, tokens)

    def tell(outcome: str, consequence: str) -> None:
        message = f"The queue class {asked} is full, so this batch {consequence}."
        batch.admission = {"outcome": outcome, "requested_class": asked, "message": message}

    # The contract has no loops. The operator wrote the downgrade, so any key may follow it.
    while _is_full(session, name, own := contract.classes[name], tokens):
        action, to = own.when_full.action, own.when_full.to or ""
        if action == "downgrade":
            name = to
            tell("downgraded", f"runs in the class {name}")
            continue
        if action == "reroute" and to in backend_names(session):
            chosen = [label(found) for found in list_backends(session) if is_chosen(found.name, to)]
            where = f"the backend {chosen[0]}" if len(chosen) == 1 else "a group of backends"
            batch.backend = to
            tell("rerouted", f"runs on {where}, in the class {name}")
        elif action == "queue" and _waiting(session, name) < own.when_full.queue_limit:
            batch.admitted = False
            tell("queued", f"waits for room in the class {name}")
        else:
            raise _rejection(name, own, tokens)
        break
    batch.queue_class = name


def move_to_class(
    session: Session, contract: Contract, caller: Caller, batch: Batch, name: str
) -> None:
    """A full class refuses, since to wait for room or be downgraded is not what was asked for."""
    own = contract.classes[permitted_class(contract, caller, name, "queue_class")]
    tokens = queued_tokens(session, Batch.number == batch.number)
    if _is_full(session, name, own, tokens):
        raise _rejection(name, own, tokens)
    batch.queue_class, batch.admitted, batch.admission = name, True, None


def admit_waiting(session: Session, contract: Contract) -> None:
    """Let waiting batches into their classes, oldest first, as far as there is room."""
    take_turn(session)
    full = set()
    for batch in session.scalars(UNADMITTED).all():
        name = batch.queue_class
        ceiling = contract.job_class(name).limits.queued_tokens
        if name not in full and _has_room(session, name, ceiling, batch.estimated_tokens):
            batch.admitted = True
        else:
            full.add(name)


def _is_full(session: Session, name: str, own: QueueClass, tokens: int) -> bool:
    ceiling = own.limits.queued_tokens
    if ceiling is not None and own.when_full.action == "queue":
        return _waiting(session, name) > 0 or not _has_room(session, name, ceiling, tokens)
    return ceiling is not None and _held(session, name) + tokens > ceiling


def _has_room(session: Session, name: str, ceiling: int | None, tokens: int) -> bool:
    """In a class that queues, a batch above the ceiling runs alone rather than never."""
    return ceiling is None or (held := _held(session, name)) == 0 or held + tokens <= ceiling


def _held(session: Session, name: str) -> int:
    return queued_tokens(session, Batch.queue_class == name, TAKES_ROOM)


def _waiting(session: Session, name: str) -> int:
    return count_batches(session, Batch.queue_class == name, ~Batch.admitted)


def _rejection(name: str, own: QueueClass, tokens: int) -> ApiError:
    ceiling = own.limits.queued_tokens or 0
    if tokens > ceiling and own.when_full.action != "queue":
        return InvalidRequest(
            f"This batch has about {tokens:,} tokens, and the queue class {name} holds "
            f"{ceiling:,} at most. Split the file, or use another class.",
            code="batch_too_large",
        )
    return class_is_full(name, own)


def _check_quotas(session: Session, caller: Caller, tokens: int) -> None:
    """They are the key's, and are held against what its whole tenant uses."""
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
    headers = {"Retry-After": "60", "x-should-retry": "false"}
    return ApiError(429, message, code="quota_exceeded", headers=headers)
