"""Changing a batch's course. Each change may be repeated without harm."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from sqlalchemy.orm import Session

from app.access.audit import record
from app.access.caller import Caller
from app.batches.admission import move_to_class
from app.batches.repository import get_batch
from app.batches.schemas import ChangeBatch
from app.contract.live import live_contract, take_turn
from app.http.durations import window_seconds
from app.http.errors import Conflict, InvalidRequest
from app.http.moments import parse_future, rfc3339
from app.infra.db import now
from app.infra.services import Services
from app.ledger import suspects
from app.ledger.lifecycle import ACTIVE, BatchStatus
from app.ledger.models import Batch
from app.webhooks.outbox import announce

Actor = Literal["owner", "operator"]

# A client that asks for the very end of the window may have a clock that is a little ahead.
_CLOCK_SKEW_SECONDS = 60


@contextmanager
def changing(
    services: Services, caller: Caller, batch_id: str, action: str, by: Actor = "owner"
) -> Iterator[tuple[Session, Batch]]:
    """An audited transaction with the batch locked. For an operator, it may be anyone's."""
    with services.db.write() as session:
        batch = get_batch(session, None if by == "operator" else caller.tenant, batch_id, lock=True)
        yield session, batch
        record(session, caller, action, batch_id, tenant=batch.tenant)


def cancel(session: Session, batch: Batch, by: Actor = "owner") -> None:
    if batch.status not in (BatchStatus.CANCELLING, BatchStatus.CANCELLED):
        _require_active(batch, "cancelled")
        batch.move(BatchStatus.CANCELLING, now(session))
        batch.cancelled_by_operator = by == "operator"


def set_paused(batch: Batch, paused: bool, by: Actor = "owner") -> None:
    # The batch may well have finished between a `resume` and its repeat.
    if paused:
        _require_active(batch, "paused")
    elif by == "owner" and "operator" in batch.paused_by:
        raise Conflict("An operator has paused this batch, and only an operator can resume it.")
    batch.paused_by = [actor for actor in batch.paused_by if actor != by] + [by] * paused
    batch.paused = bool(batch.paused_by)


def extend(batch: Batch, window: str) -> None:
    """`window` is the whole of it, counted from the batch's creation."""
    seconds, present = window_seconds(window), window_seconds(batch.completion_window)
    if seconds < present:
        message = f"The window is already {batch.completion_window}, and can only grow."
        raise InvalidRequest(message, param="completion_window")
    _require_active(batch, "extended")
    batch.completion_window = window
    batch.expires_at = batch.created_at + seconds


def deadline_within(batch: Batch, text: str, now: float, *, param: str) -> float:
    deadline = parse_future(text, now, param=param)
    if deadline > batch.expires_at + _CLOCK_SKEW_SECONDS:
        raise InvalidRequest(
            f"The deadline is after {rfc3339(batch.expires_at)}, when the window of "
            f"{batch.completion_window} ends and the batch expires. "
            "Give a longer completion_window too, of up to 30 days.",
            param=param,
        )
    return min(deadline, batch.expires_at)


def change(services: Services, caller: Caller, batch_id: str, wanted: ChangeBatch) -> Batch:
    contract, given = live_contract(services).current(), wanted.model_dump(exclude_unset=True)
    with services.db.write() as session:
        # Whoever admits batches takes this lock before theirs.
        take_turn(session)
        batch = get_batch(session, caller.tenant, batch_id, lock=True)
        _require_active(batch, "changed")
        if wanted.completion_window:
            extend(batch, wanted.completion_window)
        if wanted.deadline:
            moment = now(session)
            batch.deadline_at = deadline_within(batch, wanted.deadline, moment, param="deadline")
        elif "deadline" in given:
            batch.deadline_at = None
        if wanted.queue_class and wanted.queue_class != batch.queue_class:
            move_to_class(session, contract, caller, batch, wanted.queue_class)
            # A retry asks for the class that the metadata names.
            batch.user_metadata = (batch.user_metadata or {}) | {"queue_class": batch.queue_class}
        record(session, caller, "batch.change", batch_id, ", ".join(given))
    return batch


def expire(session: Session, batch: Batch) -> None:
    """Stop an active batch whose window has ended."""
    if batch.status == BatchStatus.VALIDATING:
        end(session, batch, BatchStatus.EXPIRED)
    else:
        batch.timed_out = True
        batch.move(BatchStatus.FINALIZING, now(session))


def end(session: Session, batch: Batch, status: BatchStatus) -> None:
    """The one way into a final status, so that no ending goes without its webhook."""
    batch.move(status, now(session))
    # Removing a file marks the batches that exist by then, which a retry need not be among.
    batch.needs_pruning |= not batch.total or batch.retry_of is not None
    if batch.suspects:
        suspects.clear(session, batch)
    announce(session, tenant=batch.tenant, batch_id=batch.id, status=status)


def _require_active(batch: Batch, done: str) -> None:
    if batch.status not in ACTIVE:
        raise Conflict(f"The batch is {batch.status}, so it cannot be {done}.")
