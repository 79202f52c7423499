"""How many backends the live workers can feed at once."""

from collections.abc import Iterable

from sqlalchemy import delete, func, insert, select, update
from sqlalchemy.orm import Session

from app.backends.models import LEASE_SECONDS, Backend, Worker
from app.infra.db import NOW, Database


def announce(db: Database, worker: str, slots: int) -> None:
    """Say that this worker is alive. That stands for as long as a lease does."""
    with db.write() as session:
        connection, until = session.connection(), NOW + LEASE_SECONDS
        renewal = update(Worker).where(Worker.id == worker).values(expires_at=until)
        if connection.execute(renewal).rowcount:
            return
        # Each newcomer clears the dead away, so their rows never pile up.
        dead = select(Worker.id).where(Worker.expires_at <= NOW).with_for_update(skip_locked=True)
        connection.execute(delete(Worker).where(Worker.id.in_(dead)))
        connection.execute(insert(Worker).values(id=worker, slots=slots, expires_at=until))


def retire(db: Database, worker: str) -> None:
    with db.write() as session:
        session.execute(delete(Worker).where(Worker.id == worker))


def live_slots(session: Session) -> int:
    """0 if no worker is alive."""
    return int(session.scalar(select(func.sum(Worker.slots)).where(Worker.expires_at > NOW)) or 0)


def shortage(slots: int, backends: Iterable[Backend]) -> str | None:
    """In plain words, if there are workers but too few slots."""
    needed = sum(backend.takes_work and not backend.known_down for backend in backends)
    if not 0 < slots < needed:
        return None
    return (
        f"the workers have {slots} dispatcher slot{'s' * (slots > 1)} for {needed} backends: "
        "start another worker, or raise --dispatchers"
    )
