"""The backends that the service knows."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.backends.addresses import DNS, parse_address
from app.backends.models import Backend, Fleet, Group
from app.backends.repository import list_groups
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

    def named(self, name: str) -> list[Backend | Group]:
        """A backend, or a group and then its replicas. Empty if there is neither."""
        return [
            one
            for one in self.targets
            if one.name == name or (isinstance(one, Backend) and one.group_name == name)
        ]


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
    by_name = next((one for one in roster.targets if one.name == name), None)
    by_url = next((one for one in roster.targets if one.url == url), None)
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
        _move(session, roster, target, url)
    elif target.name != name and address.startswith(f"{name}="):
        _rename(session, roster, target, name)

    for one in (target, *roster.named(target.name)):
        wanted = credential or target.credential, ca or target.ca
        if wanted != (one.credential, one.ca):
            one.credential, one.ca = wanted
            if isinstance(one, Backend) and one in roster.backends:
                # Whoever watches or feeds it starts again, with the new ones.
                revoke(session, one)
    return target


def _move(session: Session, roster: Roster, target: Backend | Group, url: str) -> None:
    target.url = url
    if isinstance(target, Backend):
        revoke(session, target)
        target.models = target.status = target.status_at = target.learned = None
    else:
        _forget_replicas(session, roster, target)


def _rename(session: Session, roster: Roster, target: Backend | Group, name: str) -> None:
    _reroute(session, target, name)
    if isinstance(target, Backend):
        revoke(session, target)
    else:
        _forget_replicas(session, roster, target)
    target.name = name


def _reroute(session: Session, target: Backend | Group, to: str | None) -> None:
    """Or batches that only this target may run would wait for its name until they expire."""
    bound = select(Batch).where(Batch.backend == target.name, Batch.status.in_(ACTIVE))
    for batch in session.scalars(bound.order_by(Batch.number).with_for_update()):
        batch.backend = to


def _forget_replicas(session: Session, roster: Roster, group: Group) -> None:
    """The next look-up finds them afresh."""
    group.looked_up = False
    for replica in [one for one in roster.backends if one.group_name == group.name]:
        forget(session, replica)
        roster.backends.remove(replica)


def forget(session: Session, target: Backend | Group) -> None:
    """Delete a row that is locked. What a backend had claimed goes back to the others."""
    _reroute(session, target, None)
    if isinstance(target, Backend):
        revoke(session, target)
    session.delete(target)


def remove(db: Database, name: str) -> bool:
    with db.write() as session:
        found = Roster.lock(session).named(name)
        for target in found:
            forget(session, target)
        return bool(found)
