from typing import Any

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from app.infra.db import Base
from app.ledger.models import Batch


class BatchModel(Base):
    """What a model's name stood for when a named batch started."""

    __tablename__ = "batch_models"

    batch_number: Mapped[int] = mapped_column(
        ForeignKey(Batch.number, ondelete="CASCADE"), primary_key=True
    )
    asked: Mapped[str] = mapped_column(primary_key=True)
    """As its requests wrote it. It is empty if they named none."""
    model: Mapped[str]
    weights: Mapped[list[Any]]
    """One id for each kind that the backends had: see `app.backends.weights`."""
