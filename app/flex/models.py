from sqlalchemy.orm import Mapped, mapped_column

from app.infra.db import Base


class FlexQueue(Base):
    """How many flex requests one process holds. It writes its rows anew every second."""

    __tablename__ = "flex_queues"

    owner: Mapped[str] = mapped_column(primary_key=True)
    """The URL at which dispatchers link up with it. It holds a secret, so it is never shown."""
    tenant: Mapped[str] = mapped_column(primary_key=True)
    queue_class: Mapped[str] = mapped_column(primary_key=True)
    model: Mapped[str] = mapped_column(primary_key=True)

    requests: Mapped[int]
    running: Mapped[int]
    tokens: Mapped[int]
    longest_wait_seconds: Mapped[float]
    expires_at: Mapped[float]
