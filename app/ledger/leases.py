"""One dispatcher for each backend.

A dispatcher names its token in every write. Ending a lease raises the token and returns the
backend's claims in one transaction, so one that was frozen and wakes up can change nothing.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, Select, delete, select, update
from sqlalchemy.orm import Session

from app.backends.models import LEASE_SECONDS, Backend, Worker
from app.backends.status import BackendStatus
from app.infra.db import NOW, Database, now
from app.ledger.models import IS_CLAIMED, Batch, Request, State


class LeaseLost(Exception):
    """Somebody else has the work now. Nothing was written."""


@dataclass(frozen=True, slots=True)
class Lease:
    backend: Backend
    """As it was when the lease began."""
    token: int


def acquire(db: Database, name: str, seconds: float = LEASE_SECONDS) -> Lease | None:
    """None if the backend has a live dispatcher, takes no work, or has been removed."""
    with db.write() as session:
        backend = session.scalar(select(Backend).where(Backend.name == name).with_for_update())
        moment = now(session)
        if backend is None or not backend.takes_work or backend.is_dispatching(moment):
            return None
        revoke(session, backend)
        backend.lease_expires_at = moment + seconds
        return Lease(backend, backend.lease_token)


def renew(
    db: Database,
    lease: Lease,
    *,
    status: BackendStatus | None = None,
    models: dict[str, Any] | None = None,
    learned: dict[str, Any] | None = None,
    seconds: float = LEASE_SECONDS,
) -> None:
    """Lengthen the lease, and save whatever is given."""
    with db.write() as session:
        backend = hold(session, lease)
        backend.lease_expires_at = now(session) + seconds
        if models is not None:
            backend.models = models
        _save(backend, status, learned)


def release(
    db: Database,
    lease: Lease,
    *,
    status: BackendStatus | None = None,
    learned: dict[str, Any] | None = None,
) -> None:
    """End the lease and return its claims. Commit results first."""
    with db.write() as session:
        backend = hold(session, lease)
        _save(backend, status, learned)
        revoke(session, backend)


def revoke_expired(db: Database) -> None:
    """Give the claims of dead dispatchers to whoever can run them."""
    sweep(db, select(Backend).where(Backend.lease_expires_at <= NOW).order_by(Backend.id), revoke)


def sweep(db: Database, due: Select[Any], change: Callable[[Session, Any], None]) -> None:
    """Change each row that is due. One that is locked is left for the next time."""
    # Looking first keeps an idle service from the writers' lock.
    with db.read() as session:
        if session.scalar(due.limit(1)) is None:
            return
    with db.write() as session:
        for row in session.scalars(due.with_for_update(skip_locked=True)).all():
            change(session, row)


def end(db: Database, seen: Backend) -> None:
    """Take a lease from a live dispatcher, unless it has changed hands since it was seen."""
    with db.write() as session, suppress(LeaseLost):
        revoke(session, hold(session, Lease(seen, seen.lease_token)))


def end_all(db: Database) -> None:
    """For when every holder is known to be dead, and there is no need to wait for a lapse."""
    with db.write() as session:
        for backend in session.scalars(select(Backend)).all():
            revoke(session, backend)
        held = Batch.lease_expires_at.is_not(None)
        session.execute(update(Batch).where(held).values(lease_expires_at=None))
        session.execute(delete(Worker))


def hold(session: Session, lease: Lease) -> Backend:
    """The fence: lock the backend for this transaction, or raise `LeaseLost`."""
    backend = session.scalar(
        select(Backend)
        .where(Backend.id == lease.backend.id, Backend.lease_token == lease.token)
        .with_for_update()
    )
    if backend is None:
        raise LeaseLost(f"the lease on backend {lease.backend.name} has ended")
    return backend


def revoke(session: Session, backend: Backend) -> None:
    backend.lease_token += 1
    backend.lease_expires_at = None
    return_claims(session, backend)


def return_claims(session: Session, backend: Backend, *where: ColumnElement[bool]) -> None:
    claims = update(Request).where(IS_CLAIMED, Request.claimed_by == backend.id, *where)
    session.connection().execute(claims.values(state=State.PENDING, claimed_by=None))


def _save(backend: Backend, status: BackendStatus | None, learned: dict[str, Any] | None) -> None:
    if status is not None:
        backend.status, backend.status_at = asdict(status), NOW
    if learned is not None:
        backend.learned = learned
