"""What becomes of a request that has failed."""

from dataclasses import dataclass
from http import HTTPStatus
from random import Random

from app.ledger.outcomes import Answer, Outcome, Unanswered
from workers.engines.vllm.failures import Failure, Kind

# The last is enough to outlast a limit that is counted by the minute, and still ends within two.
MAX_ATTEMPTS = {Kind.REJECTED: 5, Kind.FAULT: 5, Kind.DECLINED: 8}
_LONGEST_BACKOFF_SECONDS = 30.0
# A proxy's `Retry-After` is obeyed this far, so that one wild value cannot sink a batch.
_LONGEST_RETRY_AFTER_SECONDS = 300.0


@dataclass(frozen=True, slots=True)
class Retry:
    """Try again after a failure of its own, which has cost an attempt."""

    attempts: int
    delay: float


def after_own_failure(
    failure: Failure, request_id: str, attempts: int, repeated: bool, unit: float, random: Random
) -> Outcome | Retry:
    """`attempts` are those before this one. `unit` is the first backoff.

    One rejection may have met the end of an outage. A `repeated` one is final.
    """
    if not repeated and attempts + 1 < MAX_ATTEMPTS[failure.kind]:
        return Retry(attempts + 1, max(_backoff(unit, attempts, random), asked_delay(failure)))
    if failure.status is None or failure.status < HTTPStatus.BAD_REQUEST:
        message = f"No answer in {attempts + 1} attempts. The last one: {failure.message}"
        return Unanswered("request_timeout", message)
    return Answer(failure.status, failure.body, request_id)


def free_delay(failure: Failure, deferrals: int, unit: float, random: Random) -> float:
    """The first time, a request keeps its place. After that it has to let the others pass."""
    delay = _backoff(unit / 4, deferrals - 1, random) if deferrals else 0.0
    return max(delay, asked_delay(failure))


def asked_delay(failure: Failure) -> float:
    return min(failure.retry_after, _LONGEST_RETRY_AFTER_SECONDS)


def _backoff(unit: float, count: int, random: Random) -> float:
    return min(unit * 2.0 ** min(count, 30), _LONGEST_BACKOFF_SECONDS) * random.uniform(0.75, 1.0)
