"""Run the batch requests that are open at the backend, and report how each one ends."""

import asyncio
import logging
from dataclasses import dataclass, field, replace

from app.ledger.outcomes import Answer, basis, reply_notes, token_counts
from workers.dispatch.attribution import Attribution
from workers.dispatch.outbox import Outbox
from workers.dispatch.queues import ClaimedRequest
from workers.dispatch.stage import Stage
from workers.engines.vllm.failures import Failure, FailureKind
from workers.engines.vllm.packing import Packer
from workers.governor.work import Ending, Work

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class OpenRequest:
    request: ClaimedRequest
    work: Work
    opened_at: float
    withheld_s: float = 0.0  # The plugin kept it out of steps for this long. `Timeouts` counts it.
    task: asyncio.Task[None] = field(init=False)

    def open_s(self, now: float) -> float:
        return now - self.opened_at - self.withheld_s


@dataclass(eq=False, kw_only=True)
class OpenRequests(Stage):
    outbox: Outbox
    attribution: Attribution
    by_work: dict[Work, OpenRequest] = field(default_factory=dict)
    heard_at: float = 0.0
    answer_bytes: float = 0.0  # This follows the larger of the recent answers.

    def __post_init__(self) -> None:
        self._packer = Packer(self.monitor.client)

    def start(self, now: float, request: ClaimedRequest, work: Work) -> None:
        if not self.by_work:
            self.heard_at = now
        self.backlog.charge(now, request)
        sent = self.by_work[work] = OpenRequest(request, work, now)
        sent.task = asyncio.create_task(self._run(sent))

    def close(self, now: float, work: Work) -> ClaimedRequest:
        """The request waits in its old position, and starts anew."""
        sent = self.by_work[work]
        sent.task.cancel()
        self._forget(now, sent)
        sent.request.queue.mark_waiting(sent.request)
        return sent.request

    def abort(self, now: float, sent: OpenRequest) -> None:
        sent.task.cancel()
        self._forget(now, sent)
        self.governor.ended(now, sent.work, Ending.DROPPED)

    def withdraw(self, request: ClaimedRequest) -> None:
        """Close the request if it is open, and give it back to the ledger."""
        if request.call and (sent := self.by_work.get(request.call.work)):
            self.abort(self.clock.now(), sent)
        self.attribution.give_back(request)

    def withdraw_all(self) -> None:
        self.attribution.cancel_controls()
        for request in self.backlog.requests():
            self.withdraw(request)

    async def _run(self, sent: OpenRequest) -> None:
        request, call = sent.request, sent.request.call
        assert call
        monitor, claim = self.monitor, request.claim
        priority = monitor.priority(self.backlog.priority_of(request))
        cards = monitor.models or {}
        weights = monitor.contract.weights(monitor.backend.name, cards, claim.body["model"])
        try:
            # One that has failed goes alone, so that it cannot take others with it again.
            has_failed = call.request_id or claim.attempts or claim.crashes is not None
            if request.queue.batch.is_table and self._packer.takes(call) and not has_failed:
                answer = await self._packer.run(claim.batch_id, call, priority)
            else:
                answer = await call.run(priority)
            notes = answer.notes | basis(claim.url, claim.body, call.body, weights)
            answer = replace(answer, notes=notes | reply_notes(claim.body, answer.body))
        except Failure as failure:
            self._failed(sent, failure)
        except Exception as error:
            # No request and no reply may stop the others, whatever it contains.
            log.exception("Request %s of %s broke", claim.position, claim.batch_id)
            self._failed(sent, Failure(FailureKind.FAULT, f"The reply was unusable: {error!r}"))
        else:
            self._succeeded(sent, answer)
        self.on_change()

    def _succeeded(self, sent: OpenRequest, answer: Answer) -> None:
        now = self.heard_at = self.clock.now()
        request, totals = sent.request, self.outbox.totals
        self._forget(now, sent)
        self.monitor.clear_hang()
        self.attribution.succeeded(now, request, sent.opened_at)
        self.answer_bytes = max(answer.size, 0.9 * self.answer_bytes)
        prompt, output, _, _ = token_counts(answer.body)
        self.governor.ended(now, sent.work, Ending.DONE, prompt, output)
        totals.output_tokens += output
        totals.answers += 1
        self.backlog.settle(now, request, prompt or sent.work.prompt_tokens, output)
        self.outbox.finish(request, answer)

    def _failed(self, sent: OpenRequest, failure: Failure) -> None:
        now = self.clock.now()
        self._forget(now, sent)
        # Outside a known rate limit, a 429 or a 503 may concern this one request and not the load.
        overloaded = self.attribution.is_rate_limit(now, sent.request, failure)
        self.governor.ended(now, sent.work, Ending.OVERLOADED if overloaded else Ending.DROPPED)
        self.attribution.failed(now, sent.request, failure, sent.opened_at)

    def _forget(self, now: float, sent: OpenRequest) -> None:
        del self.by_work[sent.work]
        sent.request.open_s += sent.open_s(now)
