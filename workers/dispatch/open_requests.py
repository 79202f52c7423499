"""Run the batch requests that are open at the backend, and report how each one ends."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from app.ledger.outcomes import Answer, basis, reply_notes, token_counts
from workers.dispatch.attribution import Attribution
from workers.dispatch.backlog import Backlog
from workers.dispatch.clock import Clock
from workers.dispatch.monitor import Monitor
from workers.dispatch.outbox import Outbox
from workers.dispatch.queues import ClaimedRequest
from workers.engines.vllm.failures import Failure, Kind
from workers.governor import Pacing
from workers.governor.work import Ending, Slice, Start, Work

log = logging.getLogger(__name__)

# An event for every token is most of what a long answer costs us and vLLM's API server. So while
# there is no chat, each event brings this long's worth of tokens, and a pause loses one event.
_EVENT_SECONDS = 0.25
_MAX_EVENT_TOKENS = 32


@dataclass(eq=False, slots=True)
class OpenRequest:
    request: ClaimedRequest
    work: Work
    opened_at: float
    heard_at: float
    tokens: int = 0
    withheld_s: float = 0.0  # The plugin kept it out of steps for this long. `Deadlines` counts it.
    task: asyncio.Task[None] = field(init=False)

    def open_s(self, now: float) -> float:
        return now - self.opened_at - self.withheld_s


@dataclass(eq=False)
class OpenRequests:
    governor: Pacing
    backlog: Backlog
    outbox: Outbox
    attribution: Attribution
    monitor: Monitor
    clock: Clock
    on_change: Callable[[], None]
    by_work: dict[Work, OpenRequest] = field(default_factory=dict)
    heard_at: float = 0.0
    answer_bytes: float = 0.0  # This follows the larger of the recent answers.
    _token_s: float = _EVENT_SECONDS  # A token took this long in the last streamed answer.

    def start(self, now: float, request: ClaimedRequest, action: Start | Slice) -> None:
        if not self.by_work:
            self.heard_at = now
        self.backlog.charge(now, request)
        sent = self.by_work[action.work] = OpenRequest(request, action.work, now, now)
        sent.task = asyncio.create_task(self._run(sent, action))

    def pause(self, now: float, work: Work) -> ClaimedRequest:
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

    async def _run(self, sent: OpenRequest, action: Start | Slice) -> None:
        request, call, answer = sent.request, sent.request.call, None
        assert call
        monitor, claim = self.monitor, request.claim
        priority = monitor.priority(self.backlog.priority_of(request))
        cards = monitor.models or {}
        weights = monitor.contract.weights(monitor.backend.name, cards, claim.body["model"])
        if call.weights not in (None, weights):
            call.discard()  # One model must not finish what another began.
        call.weights = weights
        try:
            if isinstance(action, Slice):
                await call.warm(action.upto, priority)
            else:
                on_tokens = partial(self._saw_tokens, sent)
                answer = await call.run(priority, on_tokens, self._tokens_per_event())
                notes = basis(claim.url, claim.body, call.body, weights)
                answer = replace(answer, notes=notes | reply_notes(claim.body, answer.body))
        except Failure as failure:
            self._failed(sent, failure)
        except Exception as error:
            # No request and no reply may stop the others, whatever it contains.
            log.exception("Request %s of %s broke", claim.position, claim.batch_id)
            self._failed(sent, Failure(Kind.FAULT, f"The reply was unusable: {error!r}"))
        else:
            self._succeeded(sent, answer)
        self.on_change()

    def _tokens_per_event(self) -> int:
        if not self.governor.chat_gone:
            return 1
        return max(1, int(_EVENT_SECONDS / max(self._token_s, _EVENT_SECONDS / _MAX_EVENT_TOKENS)))

    def _saw_tokens(self, sent: OpenRequest, count: int) -> None:
        now = sent.heard_at = self.heard_at = self.clock.now()
        self.governor.saw_tokens(now, sent.work, count)
        self.outbox.totals.generated_tokens += count
        if not sent.tokens:
            self.monitor.clear_hang()
            self.on_change()
        sent.tokens += count

    def _succeeded(self, sent: OpenRequest, answer: Answer | None) -> None:
        now = self.heard_at = self.clock.now()
        request, totals = sent.request, self.outbox.totals
        self._forget(now, sent)
        self.monitor.clear_hang()
        if answer is None:
            # That was only a slice of the prompt, so the request waits to be sent again.
            self.governor.ended(now, sent.work, Ending.DONE)
            request.queue.mark_waiting(request)
            return
        self.attribution.succeeded(now, request, sent.opened_at)
        self.answer_bytes = max(answer.size, 0.9 * self.answer_bytes)
        if sent.tokens:
            self._token_s = (now - sent.opened_at) / sent.tokens
        prompt, output, _, _ = token_counts(answer.body)
        unstreamed = 0 if sent.tokens else output
        self.governor.ended(now, sent.work, Ending.DONE, unstreamed)
        totals.generated_tokens += unstreamed
        totals.answers += 1
        self.backlog.settle(now, request, prompt or sent.work.prompt_tokens, output)
        self.outbox.finish(request, answer)

    def _failed(self, sent: OpenRequest, failure: Failure) -> None:
        now = self.clock.now()
        self._forget(now, sent)
        # Outside a known rate limit, a 429 or a 503 may concern this one request and not the load.
        overloaded = self.attribution.is_rate_limit(now, sent.request, failure)
        self.governor.ended(now, sent.work, Ending.OVERLOADED if overloaded else Ending.DROPPED)
        self.attribution.failed(now, sent.request, failure, sent.heard_at)

    def _forget(self, now: float, sent: OpenRequest) -> None:
        del self.by_work[sent.work]
        sent.request.open_s += sent.open_s(now)
