"""A batch at one moment, read from OpenAI's Batch object and its `slackwater` key."""

from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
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
class Forecast:
    """When a batch will end, given the whole queue. A time is None if nobody can tell it."""

    earliest: datetime | None
    expected: datetime | None
    latest: datetime | None
    """About eight batches in ten end between `earliest` and this."""
    outlook: Literal["on_time", "at_risk", "late"]
    """`at_risk` if `latest` misses the deadline, and `late` if `expected` does."""
    reason: str | None
    """Why it may be late."""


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
    """The time until `forecast.expected`."""
    waiting: str | None
    """Why it is not going faster."""
    warnings: tuple[str, ...]
    errors: tuple[Problem, ...]
    """The file's bad lines if the batch failed, or else the commonest errors of its requests."""
    batch: dict[str, Any] = field(repr=False)
    """The service's whole Batch object."""
    reused: int = 0
    """How many of the completed answers were taken from an earlier batch."""
    invalid: int = 0
    """How many of the failed requests have an answer that the schema or its class refused."""
    deadline: datetime | None = None
    """The end of its window, unless it was given another."""
    forecast: Forecast | None = None

    @property
    def done(self) -> bool:
        return self.state in ENDED


def metadata_of(status: Status) -> dict[str, str]:
    return status.batch["metadata"] or {}


def parse_status(batch: dict[str, Any]) -> Status:
    ours = batch["slackwater"]
    admission = [ours["admission"]["message"]] if ours["admission"] else []
    known: dict[str, Any] = {**ours, **batch["request_counts"]} | {
        "id": batch["id"],
        "state": batch["status"],
        "waiting": ours["waiting"] and ours["waiting"]["message"],
        "warnings": (*admission, *ours["warnings"]),
        "errors": parse_problems((batch["errors"] or {}).get("data") or ours["common_errors"]),
        "batch": batch,
        "deadline": moment(ours["deadline"]),
        "forecast": parse_forecast(ours["forecast"]),
    }
    return Status(**{wanted.name: known[wanted.name] for wanted in fields(Status)})


def parse_forecast(given: dict[str, Any] | None) -> Forecast | None:
    if not given:
        return None
    earliest, expected, latest = (given[f"{end}_at"] for end in ("earliest", "expected", "latest"))
    return Forecast(
        moment(earliest), moment(expected), moment(latest), given["outlook"], given["reason"]
    )


def moment(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC).astimezone()


def is_total_loss(status: Status) -> bool:
    """Whether it ended without a single answer, and not by the user's wish."""
    has_answers = status.state != "failed" and (status.completed or status.invalid)
    return status.done and status.state != "cancelled" and not has_answers


def parse_problems(listed: list[dict[str, Any]]) -> tuple[Problem, ...]:
    return tuple(Problem(p["code"], p["message"], p.get("line"), p.get("count", 1)) for p in listed)
