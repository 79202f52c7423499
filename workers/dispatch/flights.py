"""The requests that are open at the backend: the governor's actions, carried out."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from app.ledger.outcomes import Answer, Unanswered, token_counts
from app.ledger.suspects import Incident
from workers.dispatch.attribution import Attribution
from workers.dispatch.backlog import Backlog
from workers.dispatch.outbox import Outbox
from workers.dispatch.tickets import Ticket
from workers.dispatch.timing import Timing
from workers.dispatch.trouble import NO_ADAPTER_SLOT, Trouble
from workers.dispatch.watch import Watch
from workers.engines.vllm import control
from workers.engines.vllm.failures import Failure, Kind
from workers.engines.vllm.shaping import priority_for
from workers.governor import Pacing
from workers.governor.work import Ending, Pause, Slice, Start, Work

log = logging.getLogger(__name__)

# An event for every token is most of what a long answer costs us, and vLLM's API server too. With
# no chat about, tokens come in groups instead, of which a pause loses one.
_GROUP_SECONDS = 0.25
_LARGEST_GROUP = 32
# Answers can all come at once, and one of many embeddings takes megabytes.
_AWAITED_BYTES = 8 * 1024**2


@dataclass(eq=False, slots=True)
class _Flight:
    ticket: Ticket
    work: Work
    opened_at: float
    heard_at: float
    tokens: int = 0
    held_seconds: float = 0.0
    task: asyncio.Task[None] = field(init=False)

    def open_seconds(self, now: float) -> float:
        return now - self.opened_at - self.held_seconds


@dataclass(slots=True)
class _Probe:
    """A tiny request of our own."""

    sent: asyncio.Event = field(default_factory=asyncio.Event)
    """Set while the governor counts it as open."""
    deadline: asyncio.Timeout | None = None

    def postpone(self, seconds: float) -> None:
        if self.deadline and not self.deadline.expired():
            self.deadline.reschedule(asyncio.get_running_loop().time() + seconds)


@dataclass(eq=False)
class Flights:
    backend_name: str
    governor: Pacing
    backlog: Backlog
    outbox: Outbox
    watch: Watch
    timing: Timing
    on_change: Callable[[], None]

    hung: bool = False
    """From the finding of a hang until anything is heard."""
    probing: set[str] = field(default_factory=set)
    """The models whose requests wait for the result of a probe."""
    _open: dict[Work, _Flight] = field(default_factory=dict)
    _probes: dict[Work, _Probe] = field(default_factory=dict)
    _heard_at: float = 0.0
    _hangs: int = 0
    _answer_bytes: float = 0.0
    """The size of the larger among recent answers."""
    _token_seconds: float = _GROUP_SECONDS
    """What a token took in the last streamed answer."""
    _by_plugin: bool = False
    _enforced_at: float = 0.0

    def __post_init__(self) -> None:
        self._attribution = Attribution(
            self.outbox, self.watch, self.timing, self._send_control, self.on_change
        )

    def steer(self, now: float) -> None:
        """Ask the governor, and do what it says. Nothing here waits."""
        self._attribution.conclude(now)
        self.block_lanes(now)
        self.governor.check(now)
        if self._by_plugin != self.governor.by_plugin:
            # They were prepared for the other way of pacing.
            self._by_plugin = self.governor.by_plugin
            self.withdraw_all()
        offered: dict[Work, Ticket] = {}

        def waiting() -> Iterator[Work]:
            # Read only now, when the governor has made up its mind about chat.
            self.backlog.exact = not self.governor.chat_gone
            if self.watch.usable and not self.outbox.full:
                yield from [
                    work
                    for work, probe in self._probes.items()
                    if not (probe.sent.is_set() or self.governor.chat_keeps_out(work.adapter))
                ]
                for ticket in self.backlog.ready(now):
                    if (len(self._open) + len(offered)) * self._answer_bytes > _AWAITED_BYTES:
                        return
                    assert ticket.call
                    offered[ticket.call.work] = ticket
                    yield ticket.call.work

        for action in self.governor.decide(now, waiting()):
            work = action.work
            if work in self._probes:
                # Once sent, it runs its few tokens out even if it is paused.
                if isinstance(action, Pause):
                    del self._probes[work]
                else:
                    self._probes[work].sent.set()
            elif isinstance(action, Pause):
                flight = self._open[work]
                self._close(now, flight)
                flight.ticket.queue.put(flight.ticket)
                offered[work] = flight.ticket
            else:
                self._launch(now, offered[work], action)

    def block_lanes(self, now: float) -> None:
        """Set aside the requests of each model that has to wait, so that they hold up no other."""
        for queue in self.backlog.queues.values():
            queue.blocked = {
                lane
                for lane, model in queue.batch.lanes.items()
                if model in self.probing
                or self._lacks_slot(model)
                or self._attribution.blocks(now, queue, lane)
            }

    def troubles(self, now: float) -> dict[str, Trouble]:
        """By batch, why it has nothing open, where that is because of one of its models."""
        found = {}
        for queue in self.backlog.queues.values():
            for lane, model in () if queue.open else queue.batch.lanes.items():
                if self._lacks_slot(model):
                    found[queue.batch.id] = NO_ADAPTER_SLOT
                elif trouble := self._attribution.trouble(now, queue, lane):
                    found[queue.batch.id] = trouble
        return found

    @asynccontextmanager
    async def turn(self, work: Work) -> AsyncIterator[None]:
        """Put a probe through the governor, which would otherwise take it for a chat."""
        probe = self._probes[work] = _Probe()
        ending = Ending.DROPPED
        try:
            self.on_change()
            await probe.sent.wait()
            async with asyncio.timeout(self._patience()) as probe.deadline:
                yield
            ending, self.hung = Ending.DONE, False
        except Failure as failure:
            if failure.overloaded:
                ending = Ending.OVERLOADED
            raise
        except TimeoutError:
            self._found_hang()
            raise Failure(Kind.INTERRUPTED, "The backend did not answer a probe.") from None
        finally:
            if self._probes.pop(work, None) and probe.sent.is_set():
                self.governor.ended(time.monotonic(), work, ending, work.max_tokens or 0)

    def withdraw(self, ticket: Ticket) -> None:
        """Close it if it is open, and give it back to the ledger."""
        if ticket.call and (flight := self._open.get(ticket.call.work)):
            self._drop(time.monotonic(), flight)
        self._attribution.give_back(ticket)

    def withdraw_all(self) -> None:
        self._attribution.cancel_controls()
        for queue in self.backlog.queues.values():
            for ticket in (*queue.open, *queue.waiting):
                self.withdraw(ticket)

    def enforce_deadlines(self, now: float) -> None:
        # Time that the plugin has held a request back counts towards none of its deadlines.
        for work in self.governor.held():
            if flight := self._open.get(work):
                flight.held_seconds += now - max(self._enforced_at, flight.opened_at)
            elif probe := self._probes.get(work):
                probe.postpone(self._patience())
        self._enforced_at = now
        if self._open and now - max(self._heard_at, self.watch.moved_at) > self._patience():
            self._found_hang()
            for flight in list(self._open.values()):
                self._drop(now, flight)
                self.outbox.give_back(flight.ticket, incident=self._incident_of_hang(flight))
        for flight in list(self._open.values()):
            ticket = flight.ticket
            ceiling = self.backlog.class_of(ticket.queue).limits.timeout_seconds
            silence = self.timing.silent_stream if flight.work.streams else self.timing.silent_reply
            if ceiling and ticket.open_seconds + flight.open_seconds(now) > ceiling:
                self._drop(now, flight)
                assert ticket.call
                ticket.call.discard()
                message = f"The request was open for longer than its class's {ceiling:g} s."
                self.outbox.finish(ticket, Unanswered("request_timeout", message))
            elif now - flight.heard_at - flight.held_seconds > silence:
                self._drop(now, flight)
                failure = Failure(Kind.FAULT, f"The backend sent nothing for {silence:g} s.")
                self._attribution.failed(now, ticket, failure, alive_at=now)

    def _lacks_slot(self, model: str) -> bool:
        return self.governor.chat_keeps_out(self.watch.adapter(model))

    async def _send_control(self, like: Ticket) -> None:
        assert like.call
        work = Work(control.PROMPT_TOKENS, max_tokens=1, adapter=like.call.work.adapter)
        # As urgent as the request that waits for it.
        work.priority, work.precedence = like.call.work.priority, like.call.work.precedence
        async with self.turn(work):
            await like.call.send_control(self._priority(like))

    def _priority(self, ticket: Ticket) -> int | None:
        if not self.backlog.contract.sends_priority(self.backend_name):
            return None
        own = self.backlog.class_of(ticket.queue).priority
        return priority_for(ticket.queue.batch.endpoint, ticket.claim.body, own)

    def _incident_of_hang(self, flight: _Flight) -> Incident | None:
        if self.watch.outage and self.watch.crashed_at > flight.heard_at:
            # A machine that dies closes no connections.
            return Incident.CRASH
        # Without metrics, a hang is only a guess.
        return Incident.UNCLEAR if self.watch.sample else None

    def _patience(self) -> float:
        # Longer each time, in case the engine is only very slow.
        base = self.timing.hang if self.watch.sample else self.timing.blind_hang
        return base * 2.0 ** min(self._hangs, 4)

    def _found_hang(self) -> None:
        log.warning("%s takes requests and does not answer them", self.backend_name)
        self.hung = True
        self._hangs += 1

    def _launch(self, now: float, ticket: Ticket, action: Start | Slice) -> None:
        if not self._open:
            self._heard_at = now
        self.backlog.send(now, ticket)
        flight = self._open[action.work] = _Flight(ticket, action.work, now, now)
        flight.task = asyncio.create_task(self._fly(flight, action))

    async def _fly(self, flight: _Flight, action: Start | Slice) -> None:
        ticket, call = flight.ticket, flight.ticket.call
        assert call
        priority = self._priority(ticket)
        try:
            if isinstance(action, Slice):
                await call.warm(action.upto, priority)
                answer = None
            else:
                answer = await call.run(priority, partial(self._saw_tokens, flight), self._group())
        except Failure as failure:
            self._failed(flight, failure)
        except Exception as error:
            # Whatever one line or one reply may hold, the others carry on.
            log.exception("Request %s of %s broke", ticket.claim.position, ticket.claim.batch_id)
            self._failed(flight, Failure(Kind.FAULT, f"The reply was unusable: {error!r}"))
        else:
            self._succeeded(flight, answer)
        self.on_change()

    def _group(self) -> int:
        if not self.governor.chat_gone:
            return 1
        return max(
            1, int(_GROUP_SECONDS / max(self._token_seconds, _GROUP_SECONDS / _LARGEST_GROUP))
        )

    def _saw_tokens(self, flight: _Flight, count: int) -> None:
        now = flight.heard_at = self._heard_at = time.monotonic()
        self.governor.saw_tokens(now, flight.work, count)
        self.outbox.output.generated_tokens += count
        if not flight.tokens:
            self._heard(now)
            self.on_change()
        flight.tokens += count

    def _succeeded(self, flight: _Flight, answer: Answer | None) -> None:
        """There is no answer to a slice."""
        now, ticket = time.monotonic(), flight.ticket
        self._land(now, flight)
        self._heard(now)
        if answer is None:
            self.governor.ended(now, flight.work, Ending.DONE)
            ticket.queue.put(ticket)
            return
        self._attribution.succeeded(now, ticket, flight.opened_at)
        self._answer_bytes = max(answer.size, 0.9 * self._answer_bytes)
        if flight.tokens:
            self._token_seconds = (now - flight.opened_at) / flight.tokens
        prompt, output, _, _ = token_counts(answer.body)
        unstreamed = 0 if flight.tokens else output
        self.governor.ended(now, flight.work, Ending.DONE, unstreamed)
        totals = self.outbox.output
        totals.generated_tokens += unstreamed
        totals.answers += 1
        self.backlog.settle(now, ticket, prompt or flight.work.prompt_tokens, output)
        self.outbox.finish(ticket, answer)

    def _failed(self, flight: _Flight, failure: Failure) -> None:
        now = time.monotonic()
        self._land(now, flight)
        # Otherwise it may be this line alone that is refused, and the control request will tell.
        overloaded = self._attribution.is_rate_limit(now, flight.ticket, failure)
        self.governor.ended(now, flight.work, Ending.OVERLOADED if overloaded else Ending.DROPPED)
        self._attribution.failed(now, flight.ticket, failure, flight.heard_at)

    def _heard(self, now: float) -> None:
        self._heard_at, self.hung = now, False
        if self.watch.sample:
            self._hangs = 0

    def _drop(self, now: float, flight: _Flight) -> None:
        self._close(now, flight)
        self.governor.ended(now, flight.work, Ending.DROPPED)

    def _close(self, now: float, flight: _Flight) -> None:
        flight.task.cancel()
        self._land(now, flight)

    def _land(self, now: float, flight: _Flight) -> None:
        del self._open[flight.work]
        flight.ticket.open_seconds += flight.open_seconds(now)
