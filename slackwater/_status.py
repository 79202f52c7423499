"""A batch at one moment, read from OpenAI's Batch object and its `slackwater` key."""

from dataclasses import dataclass, field
from typing import Any, Literal

State = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "cancelling",
    "completed",
    "failed",
    "expired",
    "cancelled",
]
ENDED = {"completed", "failed", "expired", "cancelled"}


@dataclass(frozen=True, slots=True)
class Problem:
    """What is wrong with a line of the file, with one request, or with a group of requests."""

    code: str
    message: str
    line: int | None = None
    """In the input file, counted from 1 as an editor does."""
    count: int = 1
    """How many requests it stands for."""

    def __str__(self) -> str:
        place = f"line {self.line}: " if self.line else ""
        times = f"{self.count:,} x " if self.count > 1 else ""
        return f"{place}{times}{self.message}"


@dataclass(frozen=True, slots=True)
class Status:
    id: str
    name: str | None
    state: State
    queue_class: str
    paused: bool
    total: int
    completed: int
    failed: int
    truncated: int
    """How many of the completed answers ran into their token limit."""
    requests_per_second: float | None
    eta_seconds: float | None
    waiting: str | None
    """Why it is not going faster."""
    warnings: tuple[str, ...]
    errors: tuple[Problem, ...]
    """The file's bad lines if the batch failed, or else the commonest errors of its requests."""
    batch: dict[str, Any] = field(repr=False)
    """The service's whole Batch object."""
    reused: int = 0
    """How many of the completed answers were taken from an earlier batch."""

    @property
    def done(self) -> bool:
        return self.state in ENDED


def metadata_of(status: Status) -> dict[str, str]:
    return status.batch["metadata"] or {}


def parse_status(batch: dict[str, Any]) -> Status:
    ours, counts = batch["slackwater"], batch["request_counts"]
    admission = [ours["admission"]["message"]] if ours["admission"] else []
    return Status(
        id=batch["id"],
        name=ours["name"],
        state=batch["status"],
        queue_class=ours["queue_class"],
        paused=ours["paused"],
        total=counts["total"],
        completed=counts["completed"],
        failed=counts["failed"],
        truncated=ours["truncated"],
        requests_per_second=ours["requests_per_second"],
        eta_seconds=ours["eta_seconds"],
        waiting=ours["waiting"] and ours["waiting"]["message"],
        warnings=(*admission, *ours["warnings"]),
        errors=_errors(batch),
        batch=batch,
        reused=ours.get("reused", 0),
    )


def is_total_loss(status: Status) -> bool:
    """Whether it ended without a single answer, and not by the user's wish."""
    return status.done and status.state != "cancelled" and status.completed == 0


def _errors(batch: dict[str, Any]) -> tuple[Problem, ...]:
    if not batch.get("errors"):
        groups = batch["slackwater"]["common_errors"]
        return tuple(Problem(str(g["code"]), g["message"], count=g["count"]) for g in groups)
    return tuple(Problem(e["code"], e["message"], e.get("line")) for e in batch["errors"]["data"])
