"""Finding a batch, and changing its course. Each change may be repeated without harm."""

from sqlalchemy.orm import Session

from app.batches.window import window_seconds
from app.http.errors import Conflict, InvalidRequest
from app.infra.db import now
from app.ledger import suspects
from app.ledger.lifecycle import ACTIVE, Status
from app.ledger.models import Batch
from app.webhooks.outbox import announce


def cancel(session: Session, batch: Batch) -> None:
    if batch.status not in (Status.CANCELLING, Status.CANCELLED):
        _require_active(batch, "cancelled")
        batch.move(Status.CANCELLING, now(session))


def set_paused(batch: Batch, paused: bool) -> None:
    # The batch may well have finished between a `resume` and its repeat.
    if paused:
        _require_active(batch, "paused")
    batch.paused = paused


def extend(batch: Batch, window: str) -> None:
    """`window` is the whole of it, counted from the batch's creation."""
    seconds, present = window_seconds(window), window_seconds(batch.completion_window)
    if seconds < present:
        message = f"The window is already {batch.completion_window}, and can only grow."
        raise InvalidRequest(message, param="completion_window")
    _require_active(batch, "extended")
    batch.completion_window = window
    batch.expires_at = batch.created_at + seconds


def expire(session: Session, batch: Batch) -> None:
    """Stop an active batch whose window has ended."""
    if batch.status == Status.VALIDATING:
        end(session, batch, Status.EXPIRED)
    else:
        batch.timed_out = True
        batch.move(Status.FINALIZING, now(session))


def end(session: Session, batch: Batch, status: Status) -> None:
    """The one way into a final status, so that no ending goes without its webhook."""
    batch.move(status, now(session))
    # Removing a file marks the batches that exist by then, which a retry need not be among.
    batch.untidy = batch.untidy or not batch.total or batch.retry_of is not None
    if batch.suspects:
        suspects.clear(session, batch)
    announce(session, tenant=batch.tenant, batch_id=batch.id, status=status)


def _require_active(batch: Batch, done: str) -> None:
    if batch.status not in ACTIVE:
        raise Conflict(f"The batch is {batch.status}, so it cannot be {done}.")
