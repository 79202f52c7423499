from sqlalchemy import ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from app.infra.db import Base


class File(Base):
    __tablename__ = "files"
    __table_args__ = (Index(None, "tenant", "id"), UniqueConstraint("tenant", "idempotency_key"))

    id: Mapped[str] = mapped_column(primary_key=True)
    tenant: Mapped[str]
    filename: Mapped[str]
    purpose: Mapped[str]
    bytes: Mapped[int]
    created_at: Mapped[float]
    expires_at: Mapped[float] = mapped_column(index=True)
    """Deleting a file expires it. The row goes once its content has gone."""
    ready: Mapped[bool]
    """False while it is being written. The row comes first, so that a crash leaves no orphan."""
    idempotency_key: Mapped[str | None]
    sha256: Mapped[str | None]
    """Tells a repeated upload from another that reuses its idempotency key."""

    @property
    def folder(self) -> str:
        return f"files/{self.id}"

    @property
    def key(self) -> str:
        return f"{self.folder}/content"


class Conversion(Base):
    """A file of requests that the service made from an uploaded table."""

    __tablename__ = "conversions"

    file_id: Mapped[str] = mapped_column(primary_key=True)
    """A batch goes on naming this file after it has gone, so this row stays with the table."""
    table_id: Mapped[str] = mapped_column(ForeignKey(File.id, ondelete="CASCADE"), index=True)
