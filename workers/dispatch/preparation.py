"""Make claimed requests ready to send: hold them to the contract, probe the model, tokenize."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from itertools import starmap

from app.contract.document import Contract
from app.contract.guard import Refusal, check_prompt, guard_body, limit_output
from app.inputs.reading import engine_path
from app.ledger.outcomes import Answer
from workers.dispatch.backlog import Backlog
from workers.dispatch.flights import Flights
from workers.dispatch.outbox import Outbox
from workers.dispatch.tickets import Ticket
from workers.dispatch.timing import Timing, wait_for
from workers.dispatch.watch import Watch
from workers.engines.vllm.call import Call
from workers.engines.vllm.client import Client, new_request_id
from workers.engines.vllm.failures import Failure, Kind
from workers.engines.vllm.probe import Traits, probe
from workers.engines.vllm.shaping import CHAT, COMPLETIONS
from workers.governor.work import Work

log = logging.getLogger(__name__)

# Tokenizing runs in the API server that chat goes through, so only a few at a time.
_TOKENIZING_AT_ONCE = 4
# Where there is no chat to pace it for, tokenizing so short a prompt would only double its cost.
_ROUGH_TOKENS = 128
# The loop gets its turn after so many, which is about a millisecond.
_ROUND = 16
# After this many faults in probes, a model's requests are sent without knowing its ways.
_PROBE_FAULTS = 3


@dataclass(frozen=True, slots=True)
class _Known:
    traits: Traits
    outages: int
    expires_at: float


@dataclass(eq=False)
class Preparation:
    client: Client
    backlog: Backlog
    outbox: Outbox
    watch: Watch
    flights: Flights
    timing: Timing
    on_change: Callable[[], None]

    wake: asyncio.Event = field(default_factory=asyncio.Event)
    _known: dict[str, _Known] = field(default_factory=dict)
    _probes: asyncio.TaskGroup = field(init=False)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._probes:
            await self._keep_preparing()

    async def _keep_preparing(self) -> None:
        while True:
            tickets = self.backlog.unprepared(time.monotonic(), _ROUND)
            if not (tickets and self.watch.usable):
                await wait_for(self.wake, self.timing.refresh)
                continue
            contract, untokenized = self.backlog.contract, []
            for ticket in tickets:
                try:
                    call = ticket.call or self._build(ticket)
                except Exception as error:
                    self._deliver(ticket, error, contract)
                    continue
                if call is None:
                    continue
                ticket.preparing = True
                if self._estimate_will_do(ticket, call):
                    self._deliver(ticket, call, contract, rough=True)
                    continue
                untokenized.append((ticket, call))
                if len(untokenized) == _TOKENIZING_AT_ONCE:
                    break
            results = await asyncio.gather(
                *starmap(self._tokenize, untokenized), return_exceptions=True
            )
            for (ticket, _), result in zip(untokenized, results, strict=True):
                self._deliver(ticket, result, contract)
            self.on_change()
            await asyncio.sleep(0)

    def _build(self, ticket: Ticket) -> Call | None:
        """None if it has to wait for a probe."""
        contract, batch = self.backlog.contract, ticket.queue.batch
        queue_class = self.backlog.class_of(ticket.queue)
        # First of all, since even /tokenize acts on what the guard refuses.
        body = guard_body(contract.requests, batch.tenant, ticket.claim.body)
        body = limit_output(queue_class.limits, batch.endpoint, body)

        path, model = engine_path(batch.endpoint, body), body["model"]
        listed = (self.watch.models or {}).get(model, {})
        generates = path in (CHAT, COMPLETIONS)
        if generates and not self.flights.governor.by_plugin:
            sends_priority = contract.sends_priority(self.flights.backend_name)
            priority = queue_class.priority if sends_priority else None
            if (traits := self._traits(model, priority)) is None:
                return None
        else:
            # It is sent whole, so it is tokenized only to be held to its class's limit.
            context = listed.get("max_model_len")
            tokenizes = generates and queue_class.limits.prompt_tokens is not None
            traits = Traits(context if isinstance(context, int) else None, tokenizes)

        call = Call(self.client, traits, path, body)
        call.work.adapter = self.watch.adapter(model)
        call.work.resumable &= contract.resume
        return call

    def _estimate_will_do(self, ticket: Ticket, call: Call) -> bool:
        unlimited = self.backlog.class_of(ticket.queue).limits.prompt_tokens is None
        short = call.longest_prompt <= _ROUGH_TOKENS
        return unlimited and short and not (self.backlog.exact or ticket.rough)

    async def _tokenize(self, ticket: Ticket, call: Call) -> Call:
        await call.tokenize()
        if ticket.paid is None:
            check_prompt(self.backlog.class_of(ticket.queue).limits, call.longest_prompt)
        return call

    def _deliver(
        self, ticket: Ticket, result: Call | BaseException, contract: Contract, rough: bool = False
    ) -> None:
        ticket.preparing = False
        if ticket.gone or contract is not self.backlog.contract:
            # Meanwhile it has been cancelled, or the rules have changed.
            return
        if isinstance(result, Call):
            if not rough and (previous := ticket.queue.last_call) and previous is not result:
                result.work.shared_tokens = result.shared_prefix(previous)
            ticket.call = ticket.queue.last_call = result
            ticket.rough = rough
        elif isinstance(result, Refusal):
            self.outbox.finish(ticket, Answer(400, result.body, new_request_id()))
        else:
            claim = ticket.claim
            log.error("Request %s of %s broke", claim.position, claim.batch_id, exc_info=result)
            self.outbox.blame(ticket, Failure(Kind.FAULT, f"It could not be prepared: {result!r}"))

    def _traits(self, model: str, priority: int | None) -> Traits | None:
        known, now = self._known.get(model), time.monotonic()
        if known and known.outages == self.watch.outages and known.expires_at > now:
            return known.traits
        if model not in self.flights.probing:
            self.flights.probing.add(model)
            self._probes.create_task(self._learn(model, priority))
        self.flights.block_lanes(now)
        return None

    async def _learn(self, model: str, priority: int | None) -> None:
        outages = self.watch.outages
        traits = await self._probe(model, priority)
        # Finding nothing may have been a passing refusal, and costs little to ask again.
        lifetime = self.timing.probe if traits.defaults else self.timing.probe / 20
        self._known[model] = _Known(traits, outages, time.monotonic() + lifetime)
        self.flights.probing.remove(model)
        self.flights.block_lanes(time.monotonic())
        self.wake.set()
        self.on_change()

    async def _probe(self, model: str, priority: int | None) -> Traits:
        def turn(work: Work) -> AbstractAsyncContextManager[None]:
            work.adapter = self.watch.adapter(model)
            return self.flights.turn(work)

        for _ in range(_PROBE_FAULTS):
            try:
                return await probe(self.client, model, priority, turn)
            except Failure:
                self.watch.doubt()
            except Exception:
                log.exception("The probe of %s got a reply that it could not read", model)
            await asyncio.sleep(self.timing.backoff / 4)
        return Traits()
