"""What the SDK raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from slackwater._shared.results.status import Status
from slackwater._shared.text import printable


class SlackwaterError(Exception):
    """The service refused a call or could not be reached."""

    def __init__(self, message: str, status_code: int | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code
        """The HTTP status of the refusal, if there was one."""


class BatchFailedError(SlackwaterError):
    """The batch ended with nothing to show: its file was invalid, or every request failed."""

    def __init__(self, status: Status) -> None:
        cause = "failed" if status.state == "failed" else "ended, but EVERY request failed"
        reasons = "".join(f"\n  {printable(problem)}" for problem in status.errors)
        super().__init__(f"Batch {status.id} {cause}:{reasons}")
        self.status = status

    def __reduce__(self) -> tuple[type["BatchFailedError"], tuple[Status]]:
        return type(self), (self.status,)


@contextmanager
def ignoring(*status_codes: int) -> Iterator[None]:
    """As `contextlib.suppress`, for refusals with these HTTP statuses."""
    try:
        yield
    except SlackwaterError as error:
        if error.status_code not in status_codes:
            raise
