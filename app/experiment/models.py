from typing import Any

from sqlalchemy import BigInteger
from sqlalchemy.orm import Mapped, mapped_column

from app.infra.db import Base


class StoredBlock(Base):
    __tablename__ = "control_blocks"

    backend: Mapped[str] = mapped_column(primary_key=True)
    start: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    content: Mapped[dict[str, Any]]
    """A `Block`."""


class Proof(Base):
    """One run of `slackwater prove`."""

    __tablename__ = "proofs"

    id: Mapped[str] = mapped_column(primary_key=True)
    backends: Mapped[list[Any]]
    chats_per_second: Mapped[float | None]
    began_at: Mapped[float]
    ends_at: Mapped[float]
    renewed_until: Mapped[float]
    """It stops here, which is never after `ends_at`, unless its client is heard from again."""
