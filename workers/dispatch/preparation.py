"""Make claimed requests ready to send: apply the contract, probe the model, and tokenize."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from itertools import starmap

from app.contract.document import Contract
from app.contract.guard import Refusal, check_prompt, guard_body, limit_output
from app.inputs.reading import engine_path
from app.ledger.outcomes import Answer
from workers.dispatch.backlog import Backlog
from workers.dispatch.clock import Clock
from workers.dispatch.lanes import Lanes
from workers.dispatch.monitor import Monitor
from workers.dispatch.outbox import Outbox
from workers.dispatch.own_requests import OwnRequests
from workers.dispatch.queues import ClaimedRequest
from workers.dispatch.retries import Retries
from workers.dispatch.timing import Timing
from workers.engines.joining import JoinedCall
from workers.engines.vllm.call import Call
from workers.engines.vllm.client import new_request_id
from workers.engines.vllm.failures import Failure, Kind
from workers.engines.vllm.probe import Traits, probe
from workers.engines.vllm.relay import StreamedCall
from workers.engines.vllm.shaping import CHAT, COMPLETIONS, may_stream, outgoing
from workers.governor.work import Work

log = logging.getLogger(__name__)

# Tokenizing runs in the API server that chat goes through, so only a few run at a time.
_TOKENIZING_AT_ONCE = 4
# While there is no chat, tokenizing a prompt this short would only double its cost.
_SHORT_PROMPT_TOKENS = 128
# Other tasks get to run after this many requests, which take about a millisecond.
_REQUESTS_PER_ROUND = 16
# After this many failed probes, a model's requests are sent without knowing its traits.
_PROBE_ATTEMPTS = 3


@dataclass(eq=False)
class Preparer:
    backlog: Backlog
    outbox: Outbox
    retries: Retries
    own_requests: OwnRequests
    lanes: Lanes
    monitor: Monitor
    timing: Timing
    clock: Clock
    on_change: Callable[[], None]
    cache_owner: Callable[[str], str]
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    # A model's traits are valid for one count of the backend's recoveries, and until a time.
    _probed: dict[str, tuple[Traits, int, float]] = field(default_factory=dict)
    _probes: asyncio.TaskGroup = field(init=False)

    def apply_new_contract(self) -> None:
        for request in self.backlog.requests():
            if request.charged_tokens is None:
                # It has never been sent, so it is prepared again under the new limits.
                request.call, request.size_estimated = None, False
            elif request.call:
                request.call.work.resumable &= self.backlog.contract.resume

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._probes:
            while True:
                requests = self.backlog.to_prepare(self.clock.now(), _REQUESTS_PER_ROUND)
                if requests and self.monitor.usable:
                    await self._prepare(requests)
                    self.on_change()
                    await asyncio.sleep(0)
                else:
                    await self.clock.wait(self.wake, self.timing.refresh_interval_s)

    async def _prepare(self, requests: list[ClaimedRequest]) -> None:
        contract, untokenized = self.backlog.contract, []
        for request in requests:
            try:
                call = request.call or self._build(request)
            except Exception as error:
                self._accept(request, error, contract)
                continue
            if call and self._estimate_will_do(request, call):
                request.call = request.queue.last_call = call
                request.size_estimated = True
            elif call:
                request.preparing = True
                untokenized.append((request, call))
            if len(untokenized) == _TOKENIZING_AT_ONCE:
                break
        tokenizing = starmap(self._tokenize, untokenized)
        results = await asyncio.gather(*tokenizing, return_exceptions=True)
        for (request, _), result in zip(untokenized, results, strict=True):
            self._accept(request, result, contract)

    def _build(self, request: ClaimedRequest) -> Call | None:
        """Return None if the request has to wait for a probe of its model."""
        contract, batch = self.backlog.contract, request.queue.batch
        queue_class = self.backlog.class_of(request.queue)
        # This comes first, since even /tokenize acts on what the guard refuses.
        body = guard_body(contract.requests, self.cache_owner(batch.tenant), request.claim.body)
        if contract.requests.cache_salt == "per_tenant":
            body = {**body, **self.monitor.engine.without_cache}
        body = limit_output(queue_class.limits, batch.endpoint, body)

        path, model = engine_path(batch.endpoint, body), body["model"]
        generates = path in (CHAT, COMPLETIONS)
        engine, by_plugin = self.monitor.engine, self.monitor.governor.by_plugin
        # Another engine may have routes of the same names as vLLM's, with other meanings.
        may_be_vllm = generates and engine.gauges is None
        if may_be_vllm and not by_plugin:
            if (traits := self._traits(model, self.monitor.priority(queue_class.priority))) is None:
                return None
        else:
            # It is sent whole, so it is tokenized only to check its class's limit.
            context = (self.monitor.models or {}).get(model, {}).get("max_model_len")
            tokenizes = may_be_vllm and queue_class.limits.prompt_tokens is not None
            traits = Traits(context if isinstance(context, int) else None, tokenizes)

        client, caller = self.monitor.client, request.caller
        if caller and caller.stream:
            call: Call = StreamedCall(client, traits, path, body, caller, live=by_plugin)
        elif engine.aborts_only_streams and may_stream(path, outgoing(body)):
            call = JoinedCall(client, traits, path, body)
        else:
            call = Call(client, traits, path, body)
            call.work.pausable = not engine.aborts_only_streams
        call.work.keeps_priority = self.monitor.reader.passes_priority(path)
        call.work.adapter = self.monitor.adapter(model)
        call.work.resumable &= contract.resume
        return call

    def _estimate_will_do(self, request: ClaimedRequest, call: Call) -> bool:
        unlimited = self.backlog.class_of(request.queue).limits.prompt_tokens is None
        short = call.longest_prompt <= _SHORT_PROMPT_TOKENS
        return unlimited and short and not (self.backlog.must_tokenize or request.size_estimated)

    async def _tokenize(self, request: ClaimedRequest, call: Call) -> Call:
        await call.tokenize()
        if request.charged_tokens is None:
            check_prompt(self.backlog.class_of(request.queue).limits, call.longest_prompt)
        return call

    def _accept(
        self, request: ClaimedRequest, result: Call | BaseException, contract: Contract
    ) -> None:
        request.preparing = False
        if request.removed or contract is not self.backlog.contract:
            return  # While it was being tokenized, it was cancelled or the contract changed.
        if isinstance(result, Call):
            if (previous := request.queue.last_call) and previous is not result:
                result.work.shared_tokens = result.shared_prefix(previous)
            request.call = request.queue.last_call = result
            request.size_estimated = False
        elif isinstance(result, Refusal):
            self.outbox.finish(request, Answer(400, result.body, new_request_id()))
        else:
            batch_id, position = request.key
            log.error("Request %s of %s broke", position, batch_id, exc_info=result)
            failure = Failure(Kind.FAULT, f"It could not be prepared: {result!r}")
            self.retries.spend_attempt(request, failure)

    def _traits(self, model: str, priority: int | None) -> Traits | None:
        traits, recoveries, expires_at = self._probed.get(model, (None, 0, 0.0))
        if traits and recoveries == self.monitor.recoveries and expires_at > self.clock.now():
            return traits
        if model not in self.lanes.models_in_probe:
            self.lanes.models_in_probe.add(model)
            self._probes.create_task(self._learn(model, priority))
        self.lanes.update(self.clock.now())
        return None

    async def _learn(self, model: str, priority: int | None) -> None:
        recoveries, interval_s = self.monitor.recoveries, self.timing.probe_interval_s
        traits = await self._probe(model, priority)
        # A probe that found nothing may have met a passing refusal, so it is repeated sooner.
        valid_s = interval_s if traits.defaults else interval_s / 20
        self._probed[model] = traits, recoveries, self.clock.now() + valid_s
        self.lanes.models_in_probe.remove(model)
        self.lanes.update(self.clock.now())
        self.wake.set()
        self.on_change()

    async def _probe(self, model: str, priority: int | None) -> Traits:
        def admission(work: Work) -> AbstractAsyncContextManager[None]:
            work.adapter = self.monitor.adapter(model)
            return self.own_requests.admission(work)

        for _ in range(_PROBE_ATTEMPTS):
            try:
                return await probe(self.monitor.client, model, priority, admission)
            except Failure:
                self.monitor.require_check()
            except Exception:
                log.exception("The probe of %s got a reply that it could not read", model)
            await self.clock.sleep(self.timing.first_backoff_s / 4)
        return Traits()
