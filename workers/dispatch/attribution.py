"""Find out whose fault a failure is: the request's, the backend's, or a crash's.

The reply cannot say. A proxy gives 403 to one prompt, and 404 to everything while a pod restarts.
So a failed request stays claimed, out of every other backend's reach, until it can be compared with
a later request for the same model and route, or with a known-good control request of our own.
"""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from math import inf

from app.ledger.suspects import Incident
from workers.dispatch.controls import Controls
from workers.dispatch.outbox import Outbox
from workers.dispatch.queues import BatchQueue, ClaimedRequest
from workers.dispatch.retries import Retries, retry_after_s
from workers.dispatch.stage import Stage
from workers.dispatch.wait_reasons import NO_ADAPTER_SLOT, WaitReason, after_failed_control
from workers.engines.vllm.failures import Failure, FailureKind

# A batch sends no more to a model while this many of its failures there are unexplained.
_MAX_UNEXPLAINED = 32
# While everything fails, a route's backoff doubles up to this many times the first backoff.
_MAX_BACKOFF_FACTOR = 8
_REMEMBERED_REFUSALS = 1024


@dataclass(slots=True)
class _Unexplained:
    failure: Failure
    alive_at: float  # The engine was last known to be working on the request at this time.
    failed_at: float
    may_be_a_crash: bool


@dataclass(slots=True)
class _Route:
    last_success_sent_at: float = -inf
    failed_control_sent_at: float = -inf
    wait_reason: WaitReason | None = None  # A failed control sets this, and any success clears it.
    backoff_s: float = 0.0
    blocked_until: float = -inf
    control: asyncio.Task[None] | None = None
    # These requests got a 429 or a 503 while others were served. The oldest comes first.
    refused: dict[tuple[str, int], None] = field(default_factory=dict)
    rate_limited_until: float = -inf  # One of them got through later, so the others should too.


@dataclass(eq=False, kw_only=True)
class Attribution(Stage):
    outbox: Outbox
    retries: Retries
    controls: Controls

    def __post_init__(self) -> None:
        self._unexplained: dict[ClaimedRequest, _Unexplained] = {}
        # A route is one model on one endpoint.
        self._routes: defaultdict[tuple[str, str], _Route] = defaultdict(_Route)

    def failed(
        self, now: float, request: ClaimedRequest, failure: Failure, alive_at: float
    ) -> None:
        if failure.broke or failure.kind is FailureKind.UNREACHABLE:
            self.monitor.require_check()
        if failure.broke or failure.may_be_the_lines:
            self._unexplained[request] = _Unexplained(failure, alive_at, now, failure.broke)
        if failure.may_be_the_lines:
            request.queue.delay(request, inf)
        else:
            self.retries.retry_free(request, failure)

    def succeeded(self, now: float, request: ClaimedRequest, sent_at: float) -> None:
        route = self._route_of(request)
        self._note_success(route, sent_at)
        if request.key in route.refused:
            del route.refused[request.key]
            route.rate_limited_until = now + self.timing.rate_limit_window_s

    def is_rate_limit(self, now: float, request: ClaimedRequest, failure: Failure) -> bool:
        return failure.overloaded and now < self._route_of(request).rate_limited_until

    def wait_reason(self, now: float, queue: BatchQueue) -> WaitReason | None:
        """Say why the batch has nothing open, where one of its models is the cause."""
        for model in () if queue.open else queue.batch.lanes.values():
            if self.governor.chat_keeps_out(self.monitor.adapter(model)):
                return NO_ADAPTER_SLOT
            route = self._routes[model, queue.batch.endpoint]
            # If nothing has been tried since the backoff ended, the batch waits for something else.
            if route.wait_reason and now < route.blocked_until + self.timing.check_interval_s:
                return route.wait_reason
        return None

    def resolve(self, now: float) -> None:
        """Act on the failures that can be explained by now, and seek evidence on the others."""
        for request, case in list(self._unexplained.items()):
            if request.removed:
                del self._unexplained[request]
            elif case.may_be_a_crash and self.monitor.crashed_at > case.alive_at:
                if request not in request.queue.open:
                    self.give_back(request)
            else:
                self._resolve_one(now, request, case)
        self._block_lanes(now)

    def give_back(self, request: ClaimedRequest) -> None:
        """Return a request to the ledger now, as a suspect if it may have caused a crash."""
        case, attempts, incident = self._unexplained.pop(request, None), None, None
        if case and case.may_be_a_crash:
            incident = Incident.CRASH if self.monitor.crashed_at > case.alive_at else None
            if case.failure.kind is FailureKind.FAULT:
                attempts, incident = request.claim.attempts + 1, incident or Incident.UNCLEAR
        self.outbox.give_back(request, attempts, incident=incident)

    def cancel_controls(self) -> None:
        for route in self._routes.values():
            if route.control:
                route.control.cancel()

    def _block_lanes(self, now: float) -> None:
        """A lane is a batch's requests for one model. One that has to wait delays no other."""
        unexplained = Counter((request.queue, request.claim.lane) for request in self._unexplained)
        for queue in self.backlog.queues.values():
            queue.blocked_lanes = {
                lane
                for lane, model in queue.batch.lanes.items()
                if self.governor.chat_keeps_out(self.monitor.adapter(model))
                or now < self._routes[model, queue.batch.endpoint].blocked_until
                or unexplained[queue, lane] >= _MAX_UNEXPLAINED
            }

    def _resolve_one(self, now: float, request: ClaimedRequest, case: _Unexplained) -> None:
        route, failure, waited_s = self._route_of(request), case.failure, now - case.failed_at
        if waited_s >= self.timing.crash_window_s and self.monitor.checked_at > case.failed_at:
            case.may_be_a_crash = False
        # A control would wait for the end of an outage, and its success would blame the request.
        backend_fails = bool(self.monitor.outage) or route.failed_control_sent_at > case.failed_at
        has_evidence = backend_fails or route.last_success_sent_at >= case.failed_at
        if failure.may_be_the_lines and not has_evidence:
            if route.control is None or route.control.done():
                route.control = asyncio.create_task(self._run_control(route, request))
            return
        if case.may_be_a_crash:
            return
        del self._unexplained[request]
        if not failure.may_be_the_lines:
            return
        if backend_fails:
            self.retries.delay(request, retry_after_s(failure))
            return
        if self.is_rate_limit(now, request, failure):
            self.retries.retry_free(request, failure)
        else:
            self.retries.spend_attempt(request, failure, waited_s)
        if failure.overloaded:
            route.refused[request.key] = None
            if len(route.refused) > _REMEMBERED_REFUSALS:
                del route.refused[next(iter(route.refused))]

    async def _run_control(self, route: _Route, like: ClaimedRequest) -> None:
        sent_at, first_s = self.clock.now(), self.timing.first_backoff_s
        try:
            await self.controls.send(like)
        except Failure as failure:
            doubled_s = max(2 * route.backoff_s, first_s / 4)
            route.backoff_s = min(doubled_s, _MAX_BACKOFF_FACTOR * first_s)
            route.blocked_until = self.clock.now() + max(route.backoff_s, retry_after_s(failure))
            route.failed_control_sent_at = sent_at
            route.wait_reason = after_failed_control(failure, self.monitor.client.api_key)
            # The check reads the key and the list of models again, and either may be the cause.
            self.monitor.require_check()
        else:
            self._note_success(route, sent_at)
        self.on_change()

    def _note_success(self, route: _Route, sent_at: float) -> None:
        route.last_success_sent_at = max(route.last_success_sent_at, sent_at)
        route.wait_reason, route.backoff_s, route.blocked_until = None, 0.0, -inf

    def _route_of(self, request: ClaimedRequest) -> _Route:
        return self._routes[request.claim.body["model"], request.queue.batch.endpoint]
