"""A forecast as a batch's owner reads it."""

from enum import StrEnum
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

Outlook = Literal["on_time", "at_risk", "late"]


class Cause(StrEnum):
    """What holds a batch up the most."""

    SIZE = "size"
    QUEUE = "queue"
    TIMETABLE = "timetable"
    PAUSED = "paused"
    HELD = "held"
    CRASH_HOLD = "crash_hold"
    NO_BACKEND = "no_backend"


_REASONS = {
    Cause.SIZE: "its own work takes most of the spare capacity until the deadline, or more",
    Cause.QUEUE: "other work shares the spare capacity, and has too little to lend",
    Cause.TIMETABLE: "the contract's timetable holds batch work before it can end",
    Cause.PAUSED: "it is paused, and nobody can say for how long",
    Cause.HELD: "an operator has stopped its backends, and nobody can say for how long",
    Cause.CRASH_HOLD: "it is held for an operator, since it may crash a backend",
    Cause.NO_BACKEND: "no backend that serves its model is up",
}


class Ends(NamedTuple):
    """When a batch may end, in Unix seconds. None where that cannot be told."""

    earliest_at: float | None
    expected_at: float | None
    latest_at: float | None
    cause: Cause

    def outlook(self, deadline: float, now: float) -> Outlook:
        if max(now, self.expected_at or self.earliest_at or now) > deadline:
            return "late"
        return "at_risk" if self.latest_at is None or self.latest_at > deadline else "on_time"


class Forecast(BaseModel):
    earliest_at: int | None = Field(description="About one batch in ten ends before this.")
    expected_at: int | None = Field(description="Null while it is stopped with no end in sight.")
    latest_at: int | None = Field(description="About one batch in ten ends after this.")
    outlook: Outlook = Field(description="`at_risk` if the latest end misses the deadline.")
    reason: str | None = Field(description="Why it may be late. Null if it is on time.")

    @classmethod
    def of(cls, ends: Ends, deadline: float, now: float) -> "Forecast":
        earliest, expected, latest = (None if at is None else int(max(at, now)) for at in ends[:3])
        outlook = ends.outlook(deadline, now)
        reason = "the deadline has passed" if now > deadline else _REASONS[ends.cause]
        return cls(
            earliest_at=earliest,
            expected_at=expected,
            latest_at=latest,
            outlook=outlook,
            reason=None if outlook == "on_time" else reason,
        )
