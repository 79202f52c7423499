"""What the backends that could run a batch have to say to its owner."""

from collections.abc import Sequence

from sqlalchemy.orm import Session

from app.backends.labels import without_address
from app.backends.models import TIMETABLE_HOLD, Backend
from app.backends.repository import list_backends
from app.backends.slots import live_slots, shortage

Reason = tuple[str, str]
"""A code, and the same in plain words."""

_SHORTAGE = "slackwater.shortage"


def stand_down(backend: Backend) -> Reason | None:
    """Why it takes no work, whatever its governor would allow."""
    if backend.held_by_operator:
        return "held", "an operator has put batch work on hold"
    if backend.missing_since is not None:
        return "draining", "the backend's address has left its DNS name"
    if backend.draining:
        return "draining", "an operator has taken the backend out of service"
    for stop in backend.stops:
        if stop.startswith(TIMETABLE_HOLD):
            return "held", f"the timetable holds batch work{stop.removeprefix(TIMETABLE_HOLD)}"
    return None


def why_waiting(
    session: Session, backends: Sequence[Backend], batch_id: str, moment: float
) -> Reason:
    """Going by the best off among the backends, of which there is at least one."""
    working = [backend for backend in backends if backend.takes_work]
    reports = [
        (status, backend.is_dispatching(moment), backend)
        for backend in working
        if (status := backend.fresh_status(moment))
    ]
    if reports:
        status, dispatching, best = max(reports, key=lambda found: (found[0].reachable, found[1]))
        if dispatching or not status.reachable:
            code, message = status.batch_reasons.get(batch_id, (status.reason, status.message))
            return code, without_address(best, message)
    if not working:
        return max(filter(None, map(stand_down, backends)))
    if lack := _shortage(session):
        return "no_worker_slot", lack
    return "no_worker", "waiting for a worker"


def slot_warnings(session: Session, backends: Sequence[Backend], moment: float) -> list[str]:
    """For a batch that runs on some of its backends, and would on more if there were slots."""
    fed = {backend.is_dispatching(moment) for backend in backends if backend.needs_slot}
    return [lack] if fed == {True, False} and (lack := _shortage(session)) else []


def _shortage(session: Session) -> str | None:
    # Once for a whole page of batches.
    if _SHORTAGE not in session.info:
        session.info[_SHORTAGE] = shortage(live_slots(session), list_backends(session))
    lack: str | None = session.info[_SHORTAGE]
    return lack
