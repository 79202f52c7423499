"""The backends that the service knows."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.backends.addresses import DNS, parse_address
from app.backends.models import Backend, Fleet, Group
from app.backends.repository import list_groups
from app.http.errors import NotFound
from app.infra.db import Database
from app.ledger.leases import revoke
from app.ledger.lifecycle import ACTIVE
from app.ledger.models import Batch

HELD_WITH_ALL = "hold:all"


@dataclass(frozen=True, slots=True)
class Roster:
    """Every row that says what the fleet is, locked for a change."""

    fleet: Fleet
    groups: list[Group]
    backends: list[Backend]

    @classmethod
    def lock(cls, session: Session) -> "Roster":
        fleet = session.scalars(select(Fleet).with_for_update()).one()
        backends = session.scalars(select(Backend).order_by(Backend.id).with_for_update()).all()
        return cls(fleet, list_groups(session), list(backends))

    @property
    def targets(self) -> list[Backend | Group]:
        return [*self.groups, *self.backends]

    def replicas(self, group: str) -> list[Backend]:
        return [backend for backend in self.backends if backend.group_name == group]

    def chosen(self, name: str | None) -> list[Backend | Group]:
        """A backend, or a group and then its replicas. Without a name, all."""
        if name is None:
            return self.targets
        if not (found := [target for target in self.targets if target.name == name]):
            raise NotFound("backend", name, param="backend")
        return [*found, *self.replicas(name)]


def register(
    db: Database, address: str, credential: str | None = None, ca: str | None = None
) -> Backend | Group:
    with db.write() as session:
        return add(session, address, credential, ca)


def add(
    session: Session, address: str, credential: str | None = None, ca: str | None = None
) -> Backend | Group:
    """Add a backend or a group, or update the one that has this name or this URL."""
    name, url = parse_address(address)
    roster, kind = Roster.lock(session), Group if url.startswith(DNS) else Backend
    by_name = next((row for row in roster.targets if row.name == name), None)
    by_url = next((row for row in roster.targets if row.url == url), None)
    is_replica = isinstance(by_url, Backend) and by_url.group_name
    if by_url and (is_replica or by_name not in (None, by_url)):
        # Two dispatchers on one engine would each take the other for chat.
        raise ValueError(f"{url} is already the backend {by_url.name!r}")
    if by_name and not isinstance(by_name, kind):
        raise ValueError(f"{name!r} is {by_name.url}. Remove it first, or choose another name")

    target = by_name or by_url
    if target is None:
        target = kind(name=name, url=url)
        target.set_stops([HELD_WITH_ALL] if roster.fleet.held else [])
        session.add(target)
    elif target.url != url:
        _start_afresh(session, roster, target)
        target.url = url
        if isinstance(target, Backend):
            target.models = target.status = target.status_at = target.learned = None
    elif target.name != name and address.startswith(f"{name}="):
        _reroute(session, target, name)
        _start_afresh(session, roster, target)
        target.name = name

    wanted = credential or target.credential, ca or target.ca
    for row in (target, *roster.replicas(target.name)):
        if wanted != (row.credential, row.ca):
            row.credential, row.ca = wanted
            if isinstance(row, Backend) and row in roster.backends:
                # Whoever watches or feeds it starts again, with the new ones.
                revoke(session, row)
    return target


def _start_afresh(session: Session, roster: Roster, target: Backend | Group) -> None:
    """A backend's dispatcher starts again, and a group's replicas are found by the next look-up."""
    if isinstance(target, Backend):
        revoke(session, target)
        return
    target.looked_up = False
    for replica in roster.replicas(target.name):
        forget(session, replica)
        roster.backends.remove(replica)


def _reroute(session: Session, target: Backend | Group, to: str | None) -> None:
    """Or batches that only this target may run would wait for its name until they expire."""
    bound = select(Batch).where(Batch.backend == target.name, Batch.status.in_(ACTIVE))
    for batch in session.scalars(bound.order_by(Batch.number).with_for_update()):
        batch.backend = to


def forget(session: Session, target: Backend | Group) -> None:
    """Delete a row that is locked. What a backend had claimed goes back to the others."""
    _reroute(session, target, None)
    if isinstance(target, Backend):
        revoke(session, target)
    session.delete(target)
