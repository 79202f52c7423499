"""The backends that the service knows."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import case, select, update
from sqlalchemy.orm import Session

from app.backends.addresses import DNS, parse_address
from app.backends.leases import revoke
from app.backends.models import Backend, Fleet, Group
from app.backends.status import BackendStatus
from app.batches.lifecycle import ACTIVE
from app.batches.models import Batch
from app.db import NOW, Database

DEFAULT_CREDENTIAL = "env:SLACKWATER_BACKEND_API_KEY"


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
        target = kind(name=name, url=url, held=roster.fleet.held)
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
    if isinstance(target, Backend):
        _reroute(session, target, name)
        revoke(session, target)
    else:
        _forget_replicas(session, roster, target)
    target.name = name


def _reroute(session: Session, backend: Backend, to: str | None) -> None:
    """Or batches that only this backend may run would wait for its name until they expire."""
    bound = select(Batch).where(Batch.backend == backend.name, Batch.status.in_(ACTIVE))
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
    if isinstance(target, Backend):
        _reroute(session, target, None)
        revoke(session, target)
    session.delete(target)


def remove(db: Database, name: str) -> bool:
    with db.write() as session:
        found = Roster.lock(session).named(name)
        for target in found:
            forget(session, target)
        return bool(found)


def list_backends(session: Session) -> list[Backend]:
    return list(session.scalars(select(Backend).order_by(Backend.id)))


def list_groups(session: Session) -> list[Group]:
    return list(session.scalars(select(Group).order_by(Group.name)))


def served_models(session: Session, only: str | None = None) -> dict[str, str]:
    """Each name, with the first name that a backend gives to the same weights.

    Empty until each backend has been asked once, and one has listed a model.
    """
    query = select(Backend.models, Backend.status_at)
    known = session.execute(query.where(Backend.name == only) if only else query).all()
    if any(models is None and asked_at is None for models, asked_at in known):
        return {}
    served = {}
    for models, _ in known:
        # A root is often a path, which on another backend may hold other weights.
        firsts: dict[str, str] = {}
        for name, card in sorted((models or {}).items()):
            served[name] = firsts.setdefault(str(card.get("root") or name), name)
    return served


def api_key(backend: Backend) -> str | None:
    """Read afresh each time, so that a key in a file can be rotated."""
    kind, _, place = (backend.credential or DEFAULT_CREDENTIAL).partition(":")
    if kind == "env":
        return os.environ.get(place, "").strip() or None
    try:
        return Path(place).read_text().strip() or None
    except OSError:
        # The backend will answer 401, which is waited out and shown in its status.
        return None


def save_models(db: Database, backend: Backend, models: dict[str, Any]) -> None:
    with db.write() as session:
        session.execute(update(Backend).where(Backend.id == backend.id).values(models=models))


def save_idle(
    db: Database,
    backend: Backend,
    status: BackendStatus,
    *,
    models: dict[str, Any] | None = None,
    learned: dict[str, Any] | None = None,
) -> bool:
    """Save what was seen without a lease, unless a dispatcher has run since `backend` was read."""
    values: dict[str, Any] = {"status": asdict(status), "status_at": NOW}
    values |= {"models": models, "learned": learned}
    # A new replica may take minutes to load its model, and its ramp begins after that.
    loading = Backend.ramp_from.is_not(None) & Backend.models.is_(None)
    values["ramp_from"] = case((loading, NOW), else_=Backend.ramp_from)
    with db.write() as session:
        saved = session.execute(
            update(Backend)
            .where(Backend.id == backend.id, Backend.lease_token == backend.lease_token)
            .where(Backend.lease_expires_at.is_(None))
            .values({name: value for name, value in values.items() if value is not None})
            .returning(Backend.id)
        )
        return saved.first() is not None
