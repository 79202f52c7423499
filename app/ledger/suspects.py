"""Keeping a line that crashes the engine from taking down one replica after another.

Any request that was open at a crash may have been its cause. It becomes a suspect, which only that
backend may claim, until it has an answer. A second crash under a suspect holds its batch.

Whoever changes a batch's suspects has locked the batch.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from sqlalchemy import ColumnElement, delete, func, select, update
from sqlalchemy.orm import Session

from app.backends.addresses import is_chosen
from app.backends.models import Backend
from app.http.errors import Conflict
from app.infra.db import Database, now
from app.infra.storage import Storage
from app.ledger import segments
from app.ledger.lifecycle import Status
from app.ledger.models import FILE_INDEX, Batch, Lane, Request, State, Suspect
from app.ledger.outcomes import Unanswered

log = logging.getLogger(__name__)

AT_ONCE = 4
"""At one backend. Few enough for a second crash to all but name the line."""
BACKEND_HUNG = "backend_hung"

ITS_REQUEST = (Suspect.batch_number == Request.batch_number) & (
    Suspect.position == Request.position
)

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
    session: Session,
    batch: Batch,
    backend: Backend,
    incidents: Mapping[tuple[int, int], Incident],
    moment: float,
) -> None:
    """These requests, by position and lane, were open when something befell the backend."""
    known = {one.position: one for one in session.scalars(select(Suspect).where(_of(batch)))}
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
    if accused and batch.status == Status.IN_PROGRESS:
        batch.held_at = moment
        log.error(
            "%s is held: %s has crashed again while its requests %s were open. "
            "See `slackwater suspects`",
            *(batch.id, backend.name, sorted(accused)),
        )


def clear(session: Session, batch: Batch, positions: Sequence[int] | None = None) -> None:
    """These requests have ended, or all of the batch's."""
    chosen = [] if positions is None else [Suspect.position.in_(positions)]
    session.execute(delete(Suspect).where(_of(batch), *chosen))
    _recount(session, batch)


def release(session: Session, batch: Batch) -> None:
    """Let a held batch go on. Its suspects stay suspects."""
    batch.held_at = None
    session.execute(update(Suspect).where(_of(batch)).values(accused=False))


def fail(session: Session, storage: Storage, batch: Batch) -> None:
    """Put the accused in the error file, and let the batch go on without them."""
    if batch.held_at is None:
        raise Conflict("The batch is not held, so it has no suspects to fail.", code="not_held")
    entries = [
        segments.Entry(suspect.position, suspect.lane, custom_id, _FAILED, index)
        for suspect, custom_id, index in accused(session, storage, batch)
    ]
    moment = now(session)
    segments.record(session, batch, segments.store(storage, batch.id, entries, None), moment)
    clear(session, batch, [entry.position for entry in entries])
    release(session, batch)
    if not batch.unfinished:
        batch.move(Status.FINALIZING, moment)


def accused(session: Session, storage: Storage, batch: Batch) -> list[tuple[Suspect, str, int]]:
    """Those that were open at the crash that held the batch, with `custom_id` and file index."""
    rows = session.execute(
        select(Suspect, Request.input_offset, Request.input_length, FILE_INDEX)
        .join(Request, ITS_REQUEST)
        .where(_of(batch), Suspect.accused, Request.state == State.PENDING)
        .order_by(Suspect.position)
    ).all()
    lines = storage.read_spans(batch.input_key or "", [(row[1], row[2]) for row in rows])
    return [
        (row[0], json.loads(line)["custom_id"], row[3])
        for row, line in zip(rows, lines, strict=True)
    ]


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
    backends = {one.id: one for one in session.scalars(select(Backend).order_by(Backend.id))}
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
