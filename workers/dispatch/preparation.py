"""Make claimed requests ready to send: apply the contract, and estimate their sizes."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from app.contract.document import Contract
from app.contract.guard import check_prompt, guard_body, limit_output
from app.http.errors import InvalidRequest
from app.inputs.reading import engine_path
from app.ledger.outcomes import Answer
from workers.dispatch.outbox import Outbox
from workers.dispatch.queues import ClaimedRequest
from workers.dispatch.retries import Retries
from workers.dispatch.stage import Stage
from workers.engines.vllm.call import Call, StreamedCall, call_for
from workers.engines.vllm.client import new_request_id
from workers.engines.vllm.failures import Failure, FailureKind
from workers.engines.vllm.shaping import prompt_bytes, shared_tokens

log = logging.getLogger(__name__)

# Tokenizing runs in the API server that chat goes through, so only a few run at a time.
_TOKENIZING_AT_ONCE = 4
# Other tasks get to run after this many requests, which take about a millisecond.
_REQUESTS_PER_ROUND = 16


@dataclass(eq=False, kw_only=True)
class Preparer(Stage):
    outbox: Outbox
    retries: Retries
    cache_owner: Callable[[str], str]
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    def requests_came(self) -> None:
        self.on_change()
        self.wake.set()

    def apply_new_contract(self) -> None:
        for request in self.backlog.requests():
            if request.charged_tokens is None:
                # It has never been sent, so it is prepared again under the new limits.
                request.call = None

    async def run(self) -> None:
        while True:
            requests = self.backlog.to_prepare(self.clock.now(), _REQUESTS_PER_ROUND)
            if requests and self.monitor.usable:
                await self._prepare(requests)
                self.on_change()
                await asyncio.sleep(0)
            else:
                await self.clock.wait(self.wake, self.timing.refresh_interval_s)

    async def _prepare(self, requests: list[ClaimedRequest]) -> None:
        contract, limited = self.backlog.contract, []
        for request in requests:
            try:
                call = self._build(request)
            except Exception as error:
                self._accept(request, error, contract)
                continue
            if self.backlog.class_of(request.queue).limits.prompt_tokens is None:
                self._accept(request, call, contract)
            else:
                limited.append((request, call))
            if len(limited) == _TOKENIZING_AT_ONCE:
                break
        checks = (self._check_length(request, call) for request, call in limited)
        results = await asyncio.gather(*checks, return_exceptions=True)
        for (request, _), result in zip(limited, results, strict=True):
            self._accept(request, result, contract)

    def _build(self, request: ClaimedRequest) -> Call:
        contract, batch = self.backlog.contract, request.queue.batch
        queue_class = self.backlog.class_of(request.queue)
        # This comes first, since even /tokenize acts on what the guard refuses.
        body = guard_body(contract.requests, self.cache_owner(batch.tenant), request.claim.body)
        if contract.requests.cache_salt == "per_tenant":
            body = {**body, **self.monitor.engine.without_cache}
        body = limit_output(queue_class.limits, batch.endpoint, body)

        path, model = engine_path(batch.endpoint, body), body["model"]
        context = (self.monitor.models or {}).get(model, {}).get("max_model_len")
        context = context if isinstance(context, int) else None
        client, engine, caller = self.monitor.client, self.monitor.engine, request.caller
        if caller and caller.stream:
            live = self.monitor.governor.by_plugin
            call: Call = StreamedCall(client, path, body, context, caller, live)
            # Its caller has been sent tokens, which closing it could not take back.
            call.work.closable = not live
        else:
            call = call_for(client, engine, path, body, context)
        if caller:
            call.headers = caller.headers
        call.work.keeps_priority = self.monitor.reader.passes_priority(path)
        call.work.adapter = self.monitor.adapter(model)
        return call

    async def _check_length(self, request: ClaimedRequest, call: Call) -> Call:
        # Another engine may have a /tokenize with another meaning.
        if self.monitor.engine.gauges is None:
            await call.count_prompt()
        check_prompt(self.backlog.class_of(request.queue).limits, call.longest_prompt)
        return call

    def _accept(
        self, request: ClaimedRequest, result: Call | BaseException, contract: Contract
    ) -> None:
        if request.removed or contract is not self.backlog.contract:
            return  # While it was being tokenized, it was cancelled or the contract changed.
        if isinstance(result, Call):
            request.call, queue, work = result, request.queue, result.work
            if self.monitor.sample and self.monitor.sample.prefix_caching:
                before, queue.last_prompt = queue.last_prompt, prompt_bytes(result.body)
                work.shared_tokens = shared_tokens(queue.last_prompt, before, work.prompt_tokens)
        elif isinstance(result, InvalidRequest):
            self.outbox.finish(request, Answer(400, result.body(), new_request_id()))
        else:
            batch_id, position = request.key
            log.error("Request %s of %s broke", position, batch_id, exc_info=result)
            failure = Failure(FailureKind.FAULT, f"It could not be prepared: {result!r}")
            self.retries.spend_attempt(request, failure)
