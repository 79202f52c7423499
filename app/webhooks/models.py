import base64
import hmac
import secrets
from typing import Any

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from app.infra.db import Base

_SECRET_PREFIX = "whsec_"


def new_secret() -> str:
    return _SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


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

    @property
    def signing_secret_hint(self) -> str:
        return f"{_SECRET_PREFIX}...{self.secret[-4:]}"

    def signature(self, content: str, moment: float) -> str:
        """As the `openai` client verifies it. The old secret signs too, until it expires."""
        active = [self.secret]
        if self.old_secret and moment < (self.old_secret_expires_at or 0):
            active.append(self.old_secret)
        keys = (base64.b64decode(secret.removeprefix(_SECRET_PREFIX)) for secret in active)
        digests = (hmac.digest(key, content.encode(), "sha256") for key in keys)
        return " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests)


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
