"""A batch carries its own totals, so that nothing but a worker ever walks its requests."""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from sqlalchemy import (
    BigInteger,
    ForeignKey,
    Index,
    Integer,
    SmallInteger,
    TextClause,
    UniqueConstraint,
    case,
    false,
    func,
    text,
)
from sqlalchemy.orm import Mapped, mapped_column

from app.infra.db import NOW, Base, Serial
from app.ledger.lifecycle import MOVES, BatchStatus, IllegalMove

BYTES_PER_TOKEN = 4
"""Good enough for quotas, where no tokenizer is at hand."""

# A rate's memory is long enough to ride out a burst of chat, and short enough to follow the day.
_RATE_SECONDS = 60.0


class Batch(Base):
    __tablename__ = "batches"
    __table_args__ = (
        Index(None, "tenant", "id"),
        UniqueConstraint("tenant", "name"),
        UniqueConstraint("tenant", "idempotency_key"),
    )

    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    """The order of arrival, and a key that is small enough to repeat in every request."""
    id: Mapped[str] = mapped_column(unique=True)
    tenant: Mapped[str]
    name: Mapped[str | None]
    keywords: Mapped[str] = mapped_column(default="", server_default="")
    """The names by which a search finds it: see `app.batches.repository`."""
    idempotency_key: Mapped[str | None]
    fingerprint: Mapped[str | None]
    """Of the request that made it, to tell a repeat from a mistake."""

    endpoint: Mapped[str]
    input_file_id: Mapped[str] = mapped_column(index=True)
    estimated_tokens: Mapped[int] = mapped_column(default=0)
    """From the size of the upload until it has been read, then of the normalised copy."""
    max_output_tokens: Mapped[int | None]
    """The sum of its requests' limits, if each has one."""
    completion_window: Mapped[str]
    user_metadata: Mapped[dict[str, Any] | None]
    output_seconds: Mapped[int | None]
    """How long the result files are to be kept."""
    retry_of: Mapped[str | None] = mapped_column(index=True)
    """The batch that this one takes its requests from, in place of a file."""
    retry_truncated: Mapped[bool] = mapped_column(default=False)
    retry_max_tokens: Mapped[int | None]
    reuse_from: Mapped[str | None]
    """The batch whose answers it takes over, for the requests that are the same."""
    group_prefixes: Mapped[bool] = mapped_column(default=False, server_default=false())
    validate_answers: Mapped[bool] = mapped_column(default=False, server_default=false())

    queue_class: Mapped[str]
    backend: Mapped[str | None]
    """The only backend or group that may run it, if it was rerouted."""
    admission: Mapped[dict[str, Any] | None]
    """What backpressure did to it, if anything."""
    allowed_models: Mapped[list[Any] | None]
    """Those of the key that made it. None allows all."""
    admitted: Mapped[bool] = mapped_column(default=True)
    """False while it waits outside a class that is full."""

    status: Mapped[str] = mapped_column(index=True, default=BatchStatus.VALIDATING)
    paused: Mapped[bool] = mapped_column(default=False)
    paused_by: Mapped[list[Any]] = mapped_column(default=list, server_default="[]")
    """`owner`, `operator` or both. Each ends only its own pause."""
    cancelled_by_operator: Mapped[bool] = mapped_column(default=False, server_default=false())
    held_at: Mapped[float | None]
    """When an engine crashed again under one of its suspects. It then waits for an operator."""
    timed_out: Mapped[bool] = mapped_column(default=False)
    awaits_models: Mapped[bool] = mapped_column(default=False)
    """Its lines are sound, but no backend has yet said what it serves."""
    created_at: Mapped[float]
    expires_at: Mapped[float]
    deadline_at: Mapped[float | None]
    """When its results are needed, if its owner has said so."""
    in_progress_at: Mapped[float | None]
    finalizing_at: Mapped[float | None]
    cancelling_at: Mapped[float | None]
    completed_at: Mapped[float | None]
    failed_at: Mapped[float | None]
    expired_at: Mapped[float | None]
    cancelled_at: Mapped[float | None]

    lease_token: Mapped[int] = mapped_column(default=0)
    """Fences ingest and finalize, as a backend's lease token fences its dispatcher."""
    lease_expires_at: Mapped[float | None]
    lease_failures: Mapped[int] = mapped_column(default=0)
    """How many holders in a row have failed at its present status."""

    models: Mapped[list[Any]] = mapped_column(default=list)
    problems: Mapped[list[Any] | None]
    """The first of the reasons why it failed validation."""
    problem_count: Mapped[int] = mapped_column(default=0)
    input_warning: Mapped[str | None]
    max_unpacked_bytes: Mapped[int | None]
    """What its key's quotas left for its file when it was made."""
    extra_bytes: Mapped[int] = mapped_column(default=0, server_default="0")
    """By how much its file grew when it was unpacked. It counts towards the storage quota."""
    input_key: Mapped[str | None]
    """The normalised copy. None before ingest, and after the input file has gone."""
    output_file_id: Mapped[str | None] = mapped_column(index=True)
    error_file_id: Mapped[str | None] = mapped_column(index=True)
    results_deleted: Mapped[bool] = mapped_column(default=False)
    deleted_at: Mapped[float | None]
    """Nobody sees it from then on: see `app.batches.deletion`."""
    needs_pruning: Mapped[bool] = mapped_column(default=False, index=True)
    """It may hold content or rows that nothing needs any more."""

    total: Mapped[int] = mapped_column(default=0)
    completed: Mapped[int] = mapped_column(default=0)
    failed: Mapped[int] = mapped_column(default=0)
    not_run: Mapped[int] = mapped_column(default=0, server_default="0")
    """Those of `failed` that were unfinished when it was cancelled or expired."""
    invalid: Mapped[int] = mapped_column(default=0, server_default="0")
    """Those of `failed` that have an answer: see `app.ledger.validity`."""
    suspects: Mapped[int] = mapped_column(default=0, server_default="0")
    truncated: Mapped[int] = mapped_column(default=0)
    empty: Mapped[int] = mapped_column(default=0, server_default="0")
    reused: Mapped[int] = mapped_column(default=0, server_default="0")
    input_tokens: Mapped[int] = mapped_column(default=0)
    output_tokens: Mapped[int] = mapped_column(default=0)
    cached_tokens: Mapped[int] = mapped_column(default=0)
    reasoning_tokens: Mapped[int] = mapped_column(default=0)
    error_groups: Mapped[list[Any]] = mapped_column(default=list)
    recent_results: Mapped[float] = mapped_column(default=0.0)
    """A count that fades with time, from which its rate follows."""
    recent_results_at: Mapped[float | None]

    @property
    def unfinished(self) -> int:
        return self.total - self.completed - self.failed

    @property
    def deadline(self) -> float:
        return self.deadline_at or self.expires_at

    def add_to_totals(self, counts: Mapping[str, int]) -> None:
        for column, count in counts.items():
            setattr(self, column, getattr(self, column) + count)

    def count_recent(self, results: int, now: float) -> None:
        self.recent_results, self.recent_results_at = self._faded_results(now) + results, now

    def rate(self, now: float) -> float | None:
        """Results a second. A young batch is judged by the time that it has had."""
        if not (self.in_progress_at and self.recent_results_at):
            return None
        age = max(now - self.in_progress_at, 0.001)
        return self._faded_results(now) / (_RATE_SECONDS * -math.expm1(-age / _RATE_SECONDS))

    def _faded_results(self, now: float) -> float:
        idle_seconds = max(0.0, now - (self.recent_results_at or now))
        return self.recent_results * math.exp(-idle_seconds / _RATE_SECONDS)

    def move(self, target: BatchStatus, now: float) -> None:
        if target not in MOVES.get(BatchStatus(self.status), ()):
            raise IllegalMove(f"a batch cannot go from {self.status} to {target}")
        self.status = target
        setattr(self, f"{target}_at", now)
        self.paused = self.paused and target == BatchStatus.IN_PROGRESS
        self.paused_by = self.paused_by if self.paused else []
        self.held_at = None
        # Whoever was working on the old status has to stop.
        self.lease_token += 1
        self.lease_expires_at = None
        self.lease_failures = 0


class Lane(Base):
    """The requests of one batch for one model. A backend claims from the lanes that it serves."""

    __tablename__ = "lanes"

    batch_number: Mapped[int] = mapped_column(ForeignKey(Batch.number), primary_key=True)
    number: Mapped[int] = mapped_column(Integer, primary_key=True)
    model: Mapped[str]
    unfinished: Mapped[int]


class BatchForecast(Base):
    """It is apart from the batch's row, so that writing it never waits for a dispatcher."""

    __tablename__ = "forecasts"

    batch_number: Mapped[int] = mapped_column(
        BigInteger, ForeignKey(Batch.number, ondelete="CASCADE"), primary_key=True
    )
    earliest_at: Mapped[float | None]
    expected_at: Mapped[float | None]
    latest_at: Mapped[float | None]
    cause: Mapped[str]
    urgent: Mapped[bool]
    """It goes ahead of the shares, because it might be late otherwise."""
    warned_of: Mapped[float | None]
    """The deadline about which its owner has been warned."""
    warned_late: Mapped[bool]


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


class State(IntEnum):
    PENDING = 0
    CLAIMED = 1
    SUCCEEDED = 2
    TRUNCATED = 3
    """A success that ran into its token limit."""
    FAILED = 4


# Spelled out, since a planner uses a partial index only if it sees the very same condition.
IS_PENDING = text(f"state = {State.PENDING}")
IS_CLAIMED = text(f"state = {State.CLAIMED}")


def _partial_index(name: str, where: TextClause, *columns: str) -> Index:
    return Index(f"ix_requests_{name}", *columns, sqlite_where=where, postgresql_where=where)


class Request(Base):
    """Only numbers: the request's text and its result are in the file store."""

    __tablename__ = "requests"
    __table_args__ = (
        _partial_index("pending", IS_PENDING, "batch_number", "lane", "position"),
        _partial_index("claimed", IS_CLAIMED, "claimed_by", "batch_number"),
        _partial_index(
            "results", text("result_number IS NOT NULL"), "batch_number", "result_number"
        ),
        _partial_index("file_order", text("file_index IS NOT NULL"), "batch_number", "file_index"),
    )

    batch_number: Mapped[int] = mapped_column(primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    """From 0, in the order of sending. It never changes, so what comes back is in its old place."""
    file_index: Mapped[int | None]
    """Its place in the file, if the batch groups prefixes. Otherwise that is `position`."""
    lane: Mapped[int] = mapped_column(Integer)
    input_offset: Mapped[int]
    input_length: Mapped[int]

    state: Mapped[int] = mapped_column(SmallInteger, server_default="0")
    claimed_by: Mapped[int | None]
    attempts: Mapped[int] = mapped_column(Integer, server_default="0")
    not_before: Mapped[float | None]

    result_number: Mapped[int | None]
    """From 0, in the order of finishing, without gaps."""
    segment: Mapped[int | None]
    result_offset: Mapped[int | None]
    result_length: Mapped[int | None]


class Suspect(Base):
    """An unfinished request that may have brought an engine down: see `app.ledger.suspects`."""

    __tablename__ = "suspects"

    batch_number: Mapped[int] = mapped_column(primary_key=True)
    position: Mapped[int] = mapped_column(primary_key=True)
    lane: Mapped[int] = mapped_column(Integer)
    backend_id: Mapped[int]
    """The only backend that may claim it."""
    crashes: Mapped[int] = mapped_column(Integer)
    accused: Mapped[bool]
    """It was open at the crash for which its batch is held."""
    stranded_at: Mapped[float | None]
    """Since when its backend has been unable to run it."""


DEADLINE = func.coalesce(Batch.deadline_at, Batch.expires_at)
DUE_AT = case((Batch.deadline_at > NOW, Batch.deadline_at), else_=Batch.expires_at)
IS_KEPT = Batch.deleted_at.is_(None)


def input_folder(batch_id: str) -> str:
    return f"inputs/{batch_id}"


def results_folder(batch_id: str) -> str:
    return f"results/{batch_id}"


def segment_key(batch_id: str, segment: int) -> str:
    return f"{results_folder(batch_id)}/{segment:016x}"
