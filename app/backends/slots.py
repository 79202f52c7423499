"""How many backends the live workers can feed at once."""

from collections.abc import Iterable

from sqlalchemy import delete, exists, func, insert, select, update
from sqlalchemy.orm import Session

from app.backends.models import LEASE_SECONDS, Backend, Worker
from app.infra.db import NOW, Database


def announce(db: Database, worker: str, slots: int, *, has_store: bool = True) -> None:
    """Say that this worker is alive. That stands for as long as a lease does."""
    with db.write() as session:
        connection = session.connection()
        state = {"expires_at": NOW + LEASE_SECONDS, "has_store": has_store}
        if connection.execute(update(Worker).where(Worker.id == worker).values(state)).rowcount:
            return
        # Each newcomer clears the dead away, so their rows never pile up.
        dead = select(Worker.id).where(Worker.expires_at <= NOW).with_for_update(skip_locked=True)
        connection.execute(delete(Worker).where(Worker.id.in_(dead)))
        connection.execute(insert(Worker).values(id=worker, slots=slots, **state))


def retire(db: Database, worker: str) -> None:
    with db.write() as session:
        session.execute(delete(Worker).where(Worker.id == worker))


def live_slots(session: Session) -> int:
    """0 if no worker is alive. One without the file store counts only if none has it."""
    sums = select(Worker.has_store, func.sum(Worker.slots)).group_by(Worker.has_store)
    slots = dict(session.execute(sums.where(Worker.expires_at > NOW)).all())
    return int(slots.get(True) or slots.get(False) or 0)


def another_has_store(session: Session, worker: str) -> bool:
    others = exists().where(Worker.id != worker, Worker.has_store, Worker.expires_at > NOW)
    return bool(session.scalar(select(others)))


def shortage(slots: int, backends: Iterable[Backend]) -> str | None:
    """In plain words, if there are workers but too few slots."""
    needed = sum(backend.needs_slot for backend in backends)
    if not 0 < slots < needed:
        return None
    return (
        f"the workers have {slots} dispatcher slot{'s' * (slots > 1)} for {needed} backends: "
        "start another worker, or raise --dispatchers"
    )
