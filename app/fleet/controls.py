"""An operator's switches. Each takes a backend's name or a group's, and is kept in SQL.

A backend may be held with all others, with its group and by itself, and drained as well. A release
ends one of these and leaves the rest.
"""

from typing import Literal

from sqlalchemy.orm import Session

from app.access.audit import record
from app.access.caller import Caller
from app.backends.models import Backend, Group
from app.fleet.registry import HELD_WITH_ALL, Roster, forget
from app.http.errors import Conflict

Stop = Literal["hold", "drain"]

_ALL = "*"
_HOLDS = {HELD_WITH_ALL, "hold:group", "hold:own"}
_DRAINS = {"drain:group", "drain:own"}


def hold(session: Session, caller: Caller, name: str | None) -> None:
    """Without a name it holds every backend, and those that are added later."""
    _stop(session, caller, name, "hold")


def drain(session: Session, caller: Caller, name: str) -> None:
    _stop(session, caller, name, "drain")


def _stop(session: Session, caller: Caller, name: str | None, stop: Stop) -> None:
    roster = Roster.lock(session)
    roster.fleet.held |= name is None
    for target in (targets := roster.chosen(name)):
        target.set_stops([*target.stops, _label(stop, name, targets)])
    record(session, caller, f"backend.{stop}", name or _ALL)


def release(session: Session, caller: Caller, name: str | None, only: Stop | None = None) -> None:
    """With `only`, it ends just what that command began for this name, and so can be repeated."""
    roster = Roster.lock(session)
    targets = roster.chosen(name)
    ending = {_label(only, name, targets)} if only else _next_to_end(roster, name, targets)
    roster.fleet.held &= name is not None or HELD_WITH_ALL not in ending
    for target in targets:
        target.set_stops(set(target.stops) - ending)
    record(session, caller, "backend.release", name or _ALL, only)


def _label(stop: Stop, name: str | None, targets: list[Backend | Group]) -> str:
    scope = "all" if name is None else "group" if isinstance(targets[0], Group) else "own"
    return f"{stop}:{scope}"


def _next_to_end(roster: Roster, name: str | None, targets: list[Backend | Group]) -> set[str]:
    if name is None:
        return {HELD_WITH_ALL} if roster.fleet.held else _HOLDS
    by_turn = {_label("hold", name, targets)}, _HOLDS, {_label("drain", name, targets)}
    return next((stops for stops in by_turn if stops & set(targets[0].stops)), _HOLDS | _DRAINS)


def remove(session: Session, caller: Caller, name: str) -> None:
    chosen = Roster.lock(session).chosen(name)
    first = chosen[0]
    if isinstance(first, Backend) and first.group_name and first.missing_since is None:
        raise Conflict(
            f"DNS would bring {name} back. Drain it, or remove all of {first.group_name!r}."
        )
    for target in chosen:
        forget(session, target)
    record(session, caller, "backend.remove", name)
