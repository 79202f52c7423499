from typing import Any

from sqlalchemy.orm import Mapped, mapped_column

from app.access.caller import Caller, KeyQuotas
from app.infra.db import Base, Serial


class ApiKey(Base):
    """A revoked key keeps its row: the audit log names it, and the service stays closed."""

    __tablename__ = "api_keys"

    id: Mapped[str] = mapped_column(primary_key=True)
    secret_hash: Mapped[str] = mapped_column(unique=True)
    hint: Mapped[str]
    name: Mapped[str]
    tenant: Mapped[str]
    operator: Mapped[bool]
    classes: Mapped[list[Any] | None]
    gateway_class: Mapped[str | None]
    models: Mapped[list[Any] | None]
    quotas: Mapped[dict[str, Any]]
    created_at: Mapped[float]
    revoked_at: Mapped[float | None]

    def caller(self) -> Caller:
        return Caller(
            name=self.name,
            tenant=self.tenant,
            key_id=self.id,
            operator=self.operator,
            classes=None if self.classes is None else tuple(self.classes),
            gateway_class=self.gateway_class,
            models=None if self.models is None else tuple(self.models),
            quotas=KeyQuotas(**self.quotas),
        )


class AuditEntry(Base):
    __tablename__ = "audit_log"

    id: Mapped[int] = mapped_column(Serial, primary_key=True)
    at: Mapped[float]
    actor: Mapped[str]
    key_id: Mapped[str | None]
    tenant: Mapped[str] = mapped_column(index=True)
    action: Mapped[str]
    target: Mapped[str]
    detail: Mapped[str | None]
