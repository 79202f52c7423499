"""An operator's switches. Each takes a backend's name or a group's, and is kept in SQL."""

from sqlalchemy.orm import Session

from app.access.audit import record
from app.access.caller import Caller
from app.backends.models import Backend, Group
from app.fleet.registry import Roster, forget
from app.http.errors import Conflict, NotFound

_ALL = "*"


def hold(session: Session, caller: Caller, name: str | None) -> None:
    """Without a name it holds every backend, and those that are added later."""
    roster = Roster.lock(session)
    roster.fleet.held |= name is None
    for target in _chosen(roster, name):
        target.held = True
    record(session, caller, "backend.hold", name or _ALL)


def release(session: Session, caller: Caller, name: str | None) -> None:
    """With a name it ends a drain too. Without one, what is drained stays so."""
    roster = Roster.lock(session)
    roster.fleet.held &= name is not None
    for target in _chosen(roster, name):
        target.held = False
        target.draining &= name is None
    record(session, caller, "backend.release", name or _ALL)


def drain(session: Session, caller: Caller, name: str) -> None:
    for target in _chosen(Roster.lock(session), name):
        target.draining = True
    record(session, caller, "backend.drain", name)


def remove(session: Session, caller: Caller, name: str) -> None:
    chosen = _chosen(Roster.lock(session), name)
    first = chosen[0]
    if isinstance(first, Backend) and first.group_name and first.missing_since is None:
        raise Conflict(
            f"DNS would bring {name} back. Drain it, or remove all of {first.group_name!r}."
        )
    for target in chosen:
        forget(session, target)
    record(session, caller, "backend.remove", name)


def _chosen(roster: Roster, name: str | None) -> list[Backend | Group]:
    if name is None:
        return roster.targets
    if not (found := roster.named(name)):
        raise NotFound("backend", name, param="backend")
    return found
