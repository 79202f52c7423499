from typing import Any

from sqlalchemy import BigInteger, ForeignKey, Integer
from sqlalchemy.orm import Mapped, mapped_column

from app.backends.models import Backend
from app.infra.db import Base


class Forecaster(Base):
    """One row. The worker that moves `due_at` on makes the next forecast."""

    __tablename__ = "forecaster"

    id: Mapped[int] = mapped_column(Integer, primary_key=True, autoincrement=False)
    due_at: Mapped[float]
    demand: Mapped[dict[str, Any]]
    """By model, the engine-hours of backlog and those of them that would be late."""
    group_models: Mapped[dict[str, Any]]
    """The models of each `dns+` group, which are remembered while it has no replica."""


class Debt(Base):
    """What tenants have borrowed on one backend. It outlasts the dispatcher that wrote it."""

    __tablename__ = "debts"

    backend_id: Mapped[int] = mapped_column(
        BigInteger, ForeignKey(Backend.id, ondelete="CASCADE"), primary_key=True
    )
    accounts: Mapped[list[Any]]
    """Each is a class, a tenant and a number of tokens."""
