"""The load of `slackwater prove`: throwaway batch work if there is none, and chats of its own."""

import asyncio
import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from math import inf

from app.backends.models import Backend
from app.experiment.blocks import TimedBy
from app.experiment.models import Proof
from app.experiment.store import proof_on
from app.gateway.signals import ChatAnswered, ChatArrived, ChatEnded
from app.infra.db import Database
from app.ledger.outcomes import token_counts
from workers.dispatch.stage import Stage
from workers.engines.vllm.call import call_for
from workers.engines.vllm.client import REQUEST_ID, new_request_id
from workers.engines.vllm.failures import Failure
from workers.engines.vllm.shaping import CHAT, Body
from workers.engines.words import random_words
from workers.governor.work import Action, Close, Ending, Work

log = logging.getLogger(__name__)

# An engine that cannot keep up with the rate gets no more chats than this.
_MOST_OPEN_CHATS = 256
_RETRY_SECONDS = 1.0


@dataclass(eq=False, kw_only=True)
class ProofLoad(Stage):
    proof: Proof | None = None
    warning: str | None = None
    by_work: dict[Work, asyncio.Task[None] | None] = field(default_factory=dict)
    _chats: set[asyncio.Task[None]] = field(default_factory=set)
    _retry_at: float = 0.0
    _read_at: float = -inf

    async def refresh(self, db: Database) -> None:
        if self.clock.now() - self._read_at > self.timing.renewal_interval_s:
            self._read_at = self.clock.now()
            self.follow(await asyncio.to_thread(self._read, db))

    def _read(self, db: Database) -> Proof | None:
        with db.read() as session:
            backend = session.get(Backend, self.monitor.backend.id)
            return proof_on(session, backend.name) if backend and backend.takes_work else None

    def follow(self, proof: Proof | None) -> None:
        self.proof, self.governor.proving = proof, proof is not None
        self.governor.has_own_chats = bool(proof and proof.chats_per_second)
        if proof is None:
            self.warning = None
            for work, task in self.by_work.items():
                if task:
                    task.cancel()
                    self.governor.ended(self.clock.now(), work, Ending.DROPPED)
            self.by_work.clear()
            for chat in self._chats:
                chat.cancel()

    def waiting(self, now: float) -> Iterator[Work]:
        if not self.proof or self.backlog.queues or now < self._retry_at:
            return
        yield from [work for work, task in self.by_work.items() if task is None]
        workload, contract = self.backlog.contract.evidence.workload, self.backlog.contract
        while True:
            tokens = round(workload.batch_output_tokens * random.uniform(0.5, 1.5))
            work = Work(workload.batch_prompt_tokens, max(1, tokens))
            work.priority = work.precedence = contract.job_class(contract.default_class).priority
            self.by_work[work] = None
            yield work

    def obey(self, action: Action) -> None:
        if not isinstance(action, Close):
            self.by_work[action.work] = asyncio.create_task(self._fill(action.work))
        elif task := self.by_work[action.work]:
            task.cancel()
            self.by_work[action.work] = None

    async def run(self) -> None:
        """Send chats at random moments, whatever becomes of them."""
        for number in count():
            rate = self.proof.chats_per_second if self.proof else None
            await self.clock.sleep(random.expovariate(rate) if rate else _RETRY_SECONDS)
            if rate and self.proof and self.monitor.usable and len(self._chats) < _MOST_OPEN_CHATS:
                self._chats.add(chat := asyncio.create_task(self._chat(f"own {number}")))
                chat.add_done_callback(self._chats.discard)

    async def _fill(self, work: Work) -> None:
        monitor, body = self.monitor, self._body(work.prompt_tokens, work.max_tokens)
        ending, prompt, output = Ending.DROPPED, 0, 0
        try:
            call = call_for(monitor.client, monitor.engine, CHAT, body, None)
            answer = await call.run(monitor.priority(work.priority))
            prompt, output, _, _ = token_counts(answer.body)
            ending = Ending.DONE
        except Exception as error:
            self._failed(error)
            if isinstance(error, Failure) and error.overloaded:
                ending = Ending.OVERLOADED
        self.governor.ended(self.clock.now(), work, ending, prompt, output)
        del self.by_work[work]
        self.on_change()

    async def _chat(self, name: str) -> None:
        workload, governor = self.backlog.contract.evidence.workload, self.governor
        body = self._body(workload.chat_prompt_tokens, workload.chat_output_tokens)
        headers = {REQUEST_ID: new_request_id("chat")}
        sent_at, times, tokens, tpot = self.clock.now(), list[float](), 0, None

        def on_event(event: Body) -> None:
            nonlocal tokens
            tokens = token_counts(event)[1] or tokens
            deltas = (choice.get("delta") or {} for choice in event.get("choices") or ())
            if any(text for delta in deltas for part, text in delta.items() if part != "role"):
                times.append(now := self.clock.now())
                if len(times) == 1:
                    governor.saw_chat(now, ChatAnswered(name, now - sent_at), TimedBy.CLIENT)

        governor.saw_chat(sent_at, ChatArrived(name, 0), TimedBy.CLIENT)
        try:
            await self.monitor.client.stream(CHAT, body, None, headers, on_event)
            if len(times) > 1:
                tpot = (times[-1] - times[0]) / (max(tokens, len(times)) - 1)
        except Exception as error:
            self._failed(error)
        governor.saw_chat(self.clock.now(), ChatEnded(name, tokens, tpot), TimedBy.CLIENT)

    def _body(self, prompt_tokens: int, output_tokens: int | None) -> Body:
        models = (self.monitor.models or {}).items()
        return {
            "model": next((name for name, card in models if not card.get("parent")), ""),
            "messages": [{"role": "user", "content": random_words(prompt_tokens)}],
            "max_tokens": output_tokens,
            "ignore_eos": True,
        }

    def _failed(self, error: Exception) -> None:
        self._retry_at = self.clock.now() + _RETRY_SECONDS
        if not isinstance(error, Failure):
            log.error("A request of `prove` broke", exc_info=error)
        status = error.status if isinstance(error, Failure) else None
        said = f"with HTTP {status}" if status else "with no usable answer"
        self.warning = f"a chat completion that `prove` sent has failed {said}"
