"""The statuses of a batch, which are OpenAI's, and the moves between them."""

from enum import StrEnum


class BatchStatus(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


MOVES = {
    BatchStatus.VALIDATING: {
        BatchStatus.IN_PROGRESS,
        BatchStatus.FAILED,
        BatchStatus.CANCELLING,
        BatchStatus.EXPIRED,
    },
    # A batch whose window has ended is finalized too: it keeps its results.
    BatchStatus.IN_PROGRESS: {BatchStatus.FINALIZING, BatchStatus.CANCELLING},
    BatchStatus.FINALIZING: {BatchStatus.COMPLETED, BatchStatus.EXPIRED},
    BatchStatus.CANCELLING: {BatchStatus.CANCELLED},
}

ACTIVE = (BatchStatus.VALIDATING, BatchStatus.IN_PROGRESS)
CLOSING = (BatchStatus.FINALIZING, BatchStatus.CANCELLING)
ENDED = tuple(status for status in BatchStatus if status not in MOVES)


class IllegalMove(Exception):
    pass
