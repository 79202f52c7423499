"""Decide whether a failed request is tried again, how soon, and whether that costs an attempt."""

from dataclasses import dataclass, field
from http import HTTPStatus
from random import uniform

from app.ledger.outcomes import Answer, Unanswered
from workers.dispatch.outbox import Outbox
from workers.dispatch.queues import ClaimedRequest
from workers.dispatch.stage import Stage
from workers.engines.vllm.failures import Failure, FailureKind

# Eight attempts outlast a rate limit that is counted by the minute, and end within two minutes.
_MAX_ATTEMPTS = {FailureKind.REJECTED: 5, FailureKind.FAULT: 5, FailureKind.DECLINED: 8}
_MAX_BACKOFF_SECONDS = 30.0
# `Retry-After` is obeyed only this far, so that one wild value cannot make a batch expire.
_MAX_RETRY_AFTER_SECONDS = 300.0
# A longer delay is spent in the ledger, where it takes no memory and any backend can retry.
_MAX_LOCAL_DELAY_SECONDS = 5.0
# The queue expects back only retries that have a delay, and the others lose their position.
_MIN_DELAY_SECONDS = 0.001
_REMEMBERED_REJECTIONS = 10_000


@dataclass(eq=False, kw_only=True)
class Retries(Stage):
    outbox: Outbox
    _rejected: set[tuple[str, int]] = field(default_factory=set)

    def spend_attempt(self, request: ClaimedRequest, failure: Failure, waited_s: float = 0) -> None:
        """Retry the request or end it. The time waited since the failure counts as backoff."""
        attempts = request.claim.attempts + 1
        # One rejection may have met the end of an outage, but a second one is final.
        final = failure.kind is FailureKind.REJECTED and self._is_second_rejection(request)
        if not final and attempts < _MAX_ATTEMPTS[failure.kind]:
            delay_s = max(self._backoff_s(attempts - 1), retry_after_s(failure))
            self.outbox.give_back(request, attempts, max(delay_s - waited_s, _MIN_DELAY_SECONDS))
        elif failure.status is None or failure.status < HTTPStatus.BAD_REQUEST:
            message = f"No answer in {attempts} attempts. The last one: {failure.message}"
            self.outbox.finish(request, Unanswered("request_timeout", message))
        else:
            request_id = request.call.request_id if request.call else ""
            body = failure.engines_body if request.caller else failure.body
            self.outbox.finish(request, Answer(failure.status, body, request_id))

    def retry_free(self, request: ClaimedRequest, failure: Failure) -> None:
        """Retry at no cost: at once the first time, and then later so that others can pass."""
        # Three doublings fewer make the first of these delays a quarter of the first backoff.
        backoff_s = self._backoff_s(request.free_retries - 3) if request.free_retries else 0.0
        request.free_retries += 1
        self.delay(request, max(backoff_s, retry_after_s(failure)))

    def delay(self, request: ClaimedRequest, delay_s: float) -> None:
        if delay_s > _MAX_LOCAL_DELAY_SECONDS:
            self.outbox.give_back(request, delay_s=delay_s)
        else:
            request.queue.delay(request, self.clock.now() + delay_s if delay_s else 0.0)

    def _backoff_s(self, doublings: int) -> float:
        backoff_s = self.timing.first_backoff_s * 2.0 ** min(doublings, 30)
        return min(backoff_s, _MAX_BACKOFF_SECONDS) * uniform(0.75, 1.0)

    def _is_second_rejection(self, request: ClaimedRequest) -> bool:
        """Note the rejection. Forgetting one is harmless, since it only costs another try."""
        if len(self._rejected) > _REMEMBERED_REJECTIONS:
            self._rejected.clear()
        self._rejected ^= {request.key}
        return request.key not in self._rejected


def retry_after_s(failure: Failure) -> float:
    return min(failure.retry_after, _MAX_RETRY_AFTER_SECONDS)
