from sqlalchemy.orm import Mapped, mapped_column

from app.infra.db import Base


class Sample(Base):
    """The part of one period that a backend spent in one state.

    Every figure but the two times is a sum, so that periods add up to longer ones without error.
    """

    __tablename__ = "history"

    step: Mapped[int] = mapped_column(primary_key=True)
    """The length of the period: see `app.history.store`."""
    start: Mapped[int] = mapped_column(primary_key=True)
    backend: Mapped[str] = mapped_column(primary_key=True)
    reason: Mapped[str] = mapped_column(primary_key=True)
    """Why no more was being sent."""
    loaded: Mapped[bool] = mapped_column(primary_key=True)
    """Whether the engine had any batch work."""

    began_at: Mapped[float | None] = mapped_column(info={"keeps": "first"})
    """With `ended_at`, the first and last moments in that state. None in rows from before them."""
    ended_at: Mapped[float | None] = mapped_column(info={"keeps": "last"})

    seconds: Mapped[float]
    open_seconds: Mapped[float]
    """Seconds times open batch sequences."""
    answers: Mapped[float]
    input_tokens: Mapped[float]
    """Of the answers, as `output_tokens` is."""
    output_tokens: Mapped[float]
    pauses: Mapped[float]

    chat_seconds: Mapped[float]
    spare_seconds: Mapped[float] = mapped_column(server_default="0")
    """Those in which the engine was seen to have no chat."""
    chat_open_seconds: Mapped[float]
    """Seconds times open chats."""

    # Each sum is divided by its count.
    ttft_count: Mapped[float]
    ttft_sum: Mapped[float]
    tpot_count: Mapped[float]
    tpot_sum: Mapped[float]


class Bucket(Base):
    """How many of the chats that were timed in one period fell in one range of latency."""

    __tablename__ = "history_buckets"

    step: Mapped[int] = mapped_column(primary_key=True)
    start: Mapped[int] = mapped_column(primary_key=True)
    backend: Mapped[str] = mapped_column(primary_key=True)
    loaded: Mapped[bool] = mapped_column(primary_key=True)
    latency: Mapped[str] = mapped_column(primary_key=True)
    """`ttft` or `tpot`."""
    edge: Mapped[float] = mapped_column(primary_key=True)
    """The range's upper end in seconds, which keeps its meaning if the plugin's ranges change."""

    chats: Mapped[float]


class UsageSample(Base):
    """What became of one tenant's requests in one class and period."""

    __tablename__ = "history_usage"

    step: Mapped[int] = mapped_column(primary_key=True)
    start: Mapped[int] = mapped_column(primary_key=True)
    tenant: Mapped[str] = mapped_column(primary_key=True)
    queue_class: Mapped[str] = mapped_column(primary_key=True)
    flex: Mapped[bool] = mapped_column(primary_key=True)

    answers: Mapped[float]
    failed: Mapped[float]
    refused: Mapped[float]
    """Flex requests that found no room, or waited for too long."""
    withdrawn: Mapped[float]
    """Flex requests whose callers left."""
    input_tokens: Mapped[float]
    output_tokens: Mapped[float]

    # These are of the flex requests that were answered.
    wait_seconds: Mapped[float]
    waits_over_1s: Mapped[float]
    waits_over_10s: Mapped[float]
    waits_over_60s: Mapped[float]


Table = type[Sample | Bucket | UsageSample]


def figures_of(table: Table) -> list[str]:
    """The columns that are sums."""
    return [c.name for c in table.__table__.columns if not (c.primary_key or c.info)]
