"""Which class a new batch joins, and what happens when that class is full."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.access.caller import Caller
from app.backends.addresses import is_chosen
from app.backends.labels import label
from app.backends.repository import backend_names, list_backends
from app.batches.quotas import check_batch_quotas
from app.contract.document import Contract, QueueClass
from app.contract.live import take_turn
from app.contract.permissions import class_is_full, permitted_class
from app.http.errors import ApiError, InvalidRequest
from app.ledger.backlog import IS_ACTIVE, TAKES_ROOM, count_batches, queued_tokens
from app.ledger.models import Batch

_PARAM = "metadata.queue_class"


@dataclass(frozen=True, slots=True)
class Admission:
    queue_class: str
    admitted: bool = True
    """False while it waits for room in its class."""
    backend: str | None = None
    notice: dict[str, str] | None = None
    """For the caller, where backpressure did something."""


def admit(
    session: Session, contract: Contract, caller: Caller, requested: str | None, tokens: int
) -> Admission:
    """Call it in the transaction that adds the batch, before adding it."""
    take_turn(session)
    asked = name = permitted_class(contract, caller, requested, _PARAM)
    check_batch_quotas(session, caller, tokens)

    def notice(outcome: str, consequence: str) -> dict[str, str]:
        message = f"The queue class {asked} is full, so this batch {consequence}."
        return {"outcome": outcome, "requested_class": asked, "message": message}

    # The contract has no loops. The operator wrote the downgrade, so any key may follow it.
    while _is_full(session, name, own := contract.classes[name], tokens):
        action, to = own.when_full.action, own.when_full.to or ""
        if action == "downgrade":
            name = to
        elif action == "reroute" and to in backend_names(session):
            chosen = [label(found) for found in list_backends(session) if is_chosen(found.name, to)]
            where = f"the backend {chosen[0]}" if len(chosen) == 1 else "a group of backends"
            told = notice("rerouted", f"runs on {where}, in the class {name}")
            return Admission(name, backend=to, notice=told)
        elif action == "queue" and _waiting(session, name) < own.when_full.queue_limit:
            told = notice("queued", f"waits for room in the class {name}")
            return Admission(name, admitted=False, notice=told)
        else:
            raise _rejection(name, own, tokens)
    told = notice("downgraded", f"runs in the class {name}")
    return Admission(name, notice=None if name == asked else told)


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
    waiting = select(Batch).where(IS_ACTIVE, ~Batch.admitted).order_by(Batch.number)
    for batch in session.scalars(waiting).all():
        name = batch.queue_class
        if name in full:
            continue
        ceiling = contract.job_class(name).limits.queued_tokens
        if _has_room(ceiling, _held(session, name), batch.estimated_tokens):
            batch.admitted = True
        else:
            full.add(name)


def _is_full(session: Session, name: str, own: QueueClass, tokens: int) -> bool:
    ceiling = own.limits.queued_tokens
    if ceiling is None:
        return False
    held = _held(session, name)
    if own.when_full.action == "queue":
        return _waiting(session, name) > 0 or not _has_room(ceiling, held, tokens)
    return held + tokens > ceiling


def _has_room(ceiling: int | None, held: int, tokens: int) -> bool:
    """In a class that queues, a batch above the ceiling runs alone rather than never."""
    return ceiling is None or held == 0 or held + tokens <= ceiling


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
