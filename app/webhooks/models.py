from typing import Any

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from app.infra.db import Base


class WebhookEndpoint(Base):
    __tablename__ = "webhook_endpoints"
    __table_args__ = (Index(None, "tenant", "id"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    tenant: Mapped[str]
    name: Mapped[str]
    url: Mapped[str]
    event_types: Mapped[list[Any]]
    created_at: Mapped[float]
    updated_at: Mapped[float]
    secret: Mapped[str]
    """Not hashed, since signing needs it."""
    old_secret: Mapped[str | None]
    old_secret_expires_at: Mapped[float | None]

    def secrets_at(self, moment: float) -> list[str]:
        if self.old_secret and moment < (self.old_secret_expires_at or 0):
            return [self.secret, self.old_secret]
        return [self.secret]


class Delivery(Base):
    """An event that one endpoint has yet to accept."""

    __tablename__ = "webhook_deliveries"

    id: Mapped[str] = mapped_column(primary_key=True)
    """The `webhook-id` header, the same in every attempt."""
    endpoint_id: Mapped[str] = mapped_column(
        ForeignKey(WebhookEndpoint.id, ondelete="CASCADE"), index=True
    )
    body: Mapped[str]
    created_at: Mapped[float]
    attempts: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[float] = mapped_column(index=True)
