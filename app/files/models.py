from enum import StrEnum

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


class UploadStatus(StrEnum):
    PENDING = "pending"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


class Upload(Base):
    """A large file that comes in parts."""

    __tablename__ = "uploads"
    __table_args__ = (UniqueConstraint("tenant", "idempotency_key"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    tenant: Mapped[str]
    idempotency_key: Mapped[str | None]
    filename: Mapped[str]
    purpose: Mapped[str]
    bytes: Mapped[int]
    """As announced."""
    file_seconds: Mapped[int | None]
    """How long the finished file is to be kept."""

    status: Mapped[str] = mapped_column(default=UploadStatus.PENDING)
    created_at: Mapped[float]
    expires_at: Mapped[float]
    part_bytes: Mapped[int] = mapped_column(default=0)
    """What its parts take up in the store."""
    file_id: Mapped[str | None]
    fingerprint: Mapped[str | None]
    """Of the request that completed it, to tell a repeat from a mistake."""

    @property
    def folder(self) -> str:
        return f"uploads/{self.id}"

    def key_of(self, part_id: str) -> str:
        return f"{self.folder}/{part_id}"


class UploadPart(Base):
    __tablename__ = "upload_parts"

    id: Mapped[str] = mapped_column(primary_key=True)
    upload_id: Mapped[str] = mapped_column(ForeignKey(Upload.id, ondelete="CASCADE"), index=True)
    bytes: Mapped[int]
    created_at: Mapped[float]
