"""The statuses of a batch, which are OpenAI's, and the moves between them."""

from enum import StrEnum


class Status(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


MOVES = {
    Status.VALIDATING: {Status.IN_PROGRESS, Status.FAILED, Status.CANCELLING, Status.EXPIRED},
    # A batch whose window has ended is finalized too: it keeps its results.
    Status.IN_PROGRESS: {Status.FINALIZING, Status.CANCELLING},
    Status.FINALIZING: {Status.COMPLETED, Status.EXPIRED},
    Status.CANCELLING: {Status.CANCELLED},
}

ACTIVE = (Status.VALIDATING, Status.IN_PROGRESS)
CLOSING = (Status.FINALIZING, Status.CANCELLING)
ENDED = tuple(status for status in Status if status not in MOVES)


class IllegalMove(Exception):
    pass
