from enum import StrEnum

from sqlalchemy import ForeignKey, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from app.infra.db import Base


class UploadStatus(StrEnum):
    PENDING = "pending"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


class Upload(Base):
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

    def complete(self, file_id: str, fingerprint: str) -> None:
        self.status, self.file_id, self.fingerprint = UploadStatus.COMPLETED, file_id, fingerprint


class Part(Base):
    __tablename__ = "upload_parts"

    id: Mapped[str] = mapped_column(primary_key=True)
    upload_id: Mapped[str] = mapped_column(ForeignKey(Upload.id, ondelete="CASCADE"), index=True)
    bytes: Mapped[int]
    created_at: Mapped[float]
