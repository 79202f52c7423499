"""Keeping a line that crashes the engine from taking down one replica after another.

Any request that was open at a crash may have been its cause. It becomes a suspect, which only that
backend may claim, until it has an answer. A second crash under a suspect holds its batch.

Whoever changes a batch's suspects has locked the batch.
"""

import logging
from collections.abc import Collection, Mapping
from enum import Enum, auto

from sqlalchemy import ColumnElement, and_, delete, func, select, update
from sqlalchemy.orm import Session

from app.backends.addresses import is_chosen
from app.backends.models import Backend
from app.backends.repository import list_backends
from app.http.errors import Conflict
from app.infra.db import Database, now
from app.infra.services import Services
from app.ledger import bulk, segments
from app.ledger.lifecycle import BatchStatus
from app.ledger.models import Batch, Lane, Request, State, Suspect
from app.ledger.outcomes import Unanswered
from app.ledger.results import ROWS, RequestRow, load_requests

log = logging.getLogger(__name__)

AT_ONCE = 4
"""At one backend. Few enough for a second crash to all but name the line."""
BACKEND_HUNG = "backend_hung"

ITS_REQUEST = and_(
    Suspect.batch_number == Request.batch_number, Suspect.position == Request.position
)
BATCHES = select(Batch).where(Batch.number.in_(select(Suspect.batch_number))).order_by(Batch.number)
"""Those that have suspects, of every tenant, oldest first."""

_CRASHES_TO_HOLD = 2
_FAILED = Unanswered(
    "engine_crash",
    "The backend crashed more than once while this request was open, and an operator failed it.",
)


class Incident(Enum):
    CRASH = auto()
    UNCLEAR = auto()
    """Such as a hang, which an operator's pause resembles. It makes a suspect and holds nothing."""


def places(crashes: int) -> int:
    """How much of `AT_ONCE` a suspect takes. One that has been released runs without others."""
    return AT_ONCE if crashes >= _CRASHES_TO_HOLD else 1


def note(
    session: Session, batch: Batch, backend: Backend, incidents: Mapping[tuple[int, int], Incident]
) -> None:
    """These requests, by position and lane, were open when something befell the backend."""
    known = of_batch(session, batch)
    accused = []
    for (position, lane), incident in incidents.items():
        suspect = known.get(position) or Suspect(
            batch_number=batch.number, position=position, lane=lane, crashes=0
        )
        suspect.backend_id, suspect.stranded_at = backend.id, None
        suspect.crashes += incident is Incident.CRASH
        suspect.accused = incident is Incident.CRASH and suspect.crashes >= _CRASHES_TO_HOLD
        session.add(suspect)
        if suspect.accused:
            accused.append(position)
    _recount(session, batch)
    if accused and batch.status == BatchStatus.IN_PROGRESS:
        batch.held_at = now(session)
        log.error(
            "%s is held: %s has crashed again while its requests %s were open. "
            "See `slackwater suspects`",
            *(batch.id, backend.name, sorted(accused)),
        )


def clear(session: Session, batch: Batch, positions: Collection[int] | None = None) -> None:
    """These requests have ended, or all of the batch's."""
    chosen = [] if positions is None else [Suspect.position.in_(positions)]
    session.execute(delete(Suspect).where(_of(batch), *chosen))
    _recount(session, batch)


def release(session: Session, batch: Batch) -> None:
    """Let a held batch go on. Its suspects stay suspects."""
    batch.held_at = None
    session.execute(update(Suspect).where(_of(batch)).values(accused=False))


def fail(services: Services, session: Session, batch: Batch) -> None:
    """Put the accused in the error file, and let the batch go on without them."""
    if batch.held_at is None:
        raise Conflict("The batch is not held, so it has no suspects to fail.", code="not_held")
    results = [segments.NewResult.of(row, _FAILED) for row in accused(services, session, batch)]
    segments.store(services, batch.id, results)
    segments.record(session, batch, results)
    clear(session, batch, [result.position for result in results])
    release(session, batch)


def of_batch(session: Session, batch: Batch) -> dict[int, Suspect]:
    """By their positions."""
    return {found.position: found for found in session.scalars(select(Suspect).where(_of(batch)))}


def accused(services: Services, session: Session, batch: Batch) -> list[RequestRow]:
    """Those that were open at the crash that held the batch."""
    query = ROWS.add_columns(Suspect.crashes).join(Suspect, ITS_REQUEST)
    query = query.where(_of(batch), Suspect.accused, Request.state == State.PENDING)
    rows = [RequestRow(*row) for row in bulk.fetch(session, query)]
    load_requests(services, batch, rows)
    return rows


def review(db: Database, patience: float) -> None:
    """Hand the suspects of a backend that is gone, or `patience` seconds away, to one other."""
    with db.read() as session:
        due = sorted({number for number, _, _ in _changes(session, patience)})
    if not due:
        return
    with db.write() as session:
        locked = select(Batch.number).where(Batch.number.in_(due)).order_by(Batch.number)
        session.execute(locked.with_for_update(key_share=True))
        for number, group, values in _changes(session, patience):
            if number in due:
                session.execute(update(Suspect).where(group).values(values))


def _changes(
    session: Session, patience: float
) -> list[tuple[int, ColumnElement[bool], dict[str, float | None]]]:
    """For each group of suspects that needs one: its batch, its condition and its new values."""
    groups = session.execute(
        select(Suspect.batch_number, Suspect.lane, Suspect.backend_id, Lane.model, Batch.backend)
        .add_columns(func.min(Suspect.stranded_at))
        .join(Lane, (Lane.batch_number == Suspect.batch_number) & (Lane.number == Suspect.lane))
        .join(Batch, Batch.number == Suspect.batch_number)
        .group_by(Suspect.batch_number, Suspect.lane, Suspect.backend_id, Lane.model, Batch.backend)
    ).all()
    if not groups:
        return []
    backends = {backend.id: backend for backend in list_backends(session)}
    moment, changes = now(session), []
    for number, lane, owner, model, only, stranded_at in groups:
        able = [b.id for b in backends.values() if _can_run(b, model) and is_chosen(b.name, only)]
        overdue = stranded_at is not None and moment - stranded_at >= patience
        values: dict[str, float | None] = {}
        if owner in able:
            values = {} if stranded_at is None else {"stranded_at": None}
        elif able and (overdue or owner not in backends):
            values = {"backend_id": able[0], "stranded_at": None}
        elif stranded_at is None:
            values = {"stranded_at": moment}
        if values:
            group = (Suspect.batch_number == number) & (Suspect.lane == lane)
            changes.append((number, group & (Suspect.backend_id == owner), values))
    return changes


def _can_run(backend: Backend, model: str) -> bool:
    status = backend.status or {}
    well = bool(status.get("reachable")) and status.get("reason") != BACKEND_HUNG
    return well and model in (backend.models or ()) and backend.takes_work


def _of(batch: Batch) -> ColumnElement[bool]:
    return Suspect.batch_number == batch.number


def _recount(session: Session, batch: Batch) -> None:
    batch.suspects = session.scalars(select(func.count()).where(_of(batch))).one()
