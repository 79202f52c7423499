"""A deadline lies within its batch's window."""

from app.http.errors import InvalidRequest
from app.http.moments import parse_future, rfc3339
from app.ledger.models import Batch

# A client that asks for the very end of the window may have a clock that is a little ahead.
_CLOCK_SKEW_SECONDS = 60


def deadline_within(batch: Batch, text: str, now: float, *, param: str) -> float:
    deadline = parse_future(text, now, param=param)
    if deadline > batch.expires_at + _CLOCK_SKEW_SECONDS:
        raise InvalidRequest(
            f"The deadline is after {rfc3339(batch.expires_at)}, when the window of "
            f"{batch.completion_window} ends and the batch expires. "
            "Give a longer completion_window too, of up to 30 days.",
            param=param,
        )
    return min(deadline, batch.expires_at)
