"""Save and read the blocks and the proofs."""

from collections.abc import Iterable
from math import inf

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.experiment.blocks import Block
from app.experiment.models import Proof, StoredBlock
from app.experiment.slowdown import MOST_BLOCKS
from app.http.durations import DAY
from app.infra.db import Database, now

_KEPT_SECONDS = 31 * DAY


def add(session: Session, backend: str, blocks: Iterable[Block]) -> None:
    for block in blocks:
        content = block.model_dump(mode="json")
        session.merge(StoredBlock(backend=backend, start=block.start, content=content))


def blocks_of(
    session: Session, backend: str, since: float, until: float = inf, most: int = MOST_BLOCKS
) -> list[Block]:
    """The latest ones, in order of time."""
    own = (StoredBlock.backend == backend) & StoredBlock.start.between(since, min(until, 1e12))
    query = select(StoredBlock.content).where(own).order_by(StoredBlock.start.desc()).limit(most)
    return [Block.model_validate(content) for content in session.scalars(query)][::-1]


def running_proofs(session: Session) -> list[Proof]:
    return list(session.scalars(select(Proof).where(Proof.renewed_until > now(session))))


def proof_on(session: Session, backend: str) -> Proof | None:
    return next((proof for proof in running_proofs(session) if backend in proof.backends), None)


def delete_old(db: Database) -> None:
    with db.write() as session:
        oldest = now(session) - _KEPT_SECONDS
        session.connection().execute(delete(StoredBlock).where(StoredBlock.start < oldest))
        session.connection().execute(delete(Proof).where(Proof.began_at < oldest))
