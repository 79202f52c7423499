"""The governor: observations and the time go in, and actions come out."""

from collections.abc import Iterable
from functools import partial
from itertools import chain, islice
from math import inf
from typing import Any

from app.backends.costs import StepLoad
from app.backends.pacing import Reason, Sight, Status
from app.contract.policy import Policy
from app.gateway.signals import ChatEvent
from workers.governor.admission import Admission
from workers.governor.allowance import Allowance, beside_chat, between_chats
from workers.governor.flights import Flight, Flights
from workers.governor.limits import Backoff, OwnTimings
from workers.governor.observer import Observer
from workers.governor.pausing import Outputs, generated_by, victims
from workers.governor.relief import Relief
from workers.governor.signals import EngineSample, Latency
from workers.governor.turns import Turn, Turns
from workers.governor.work import Action, Ending, Pause, Slice, Start, Work

FORMAT = 1
STOCK_ROUNDS = 3  # times as many prompts are cached ahead as are then decoded at once
LOOK_AHEAD = 8  # waiting requests that may be passed over in one decision
POLL = (0.025, 0.12)  # seconds. Each page takes time from the API server that chat uses.
SPARING = 15  # times the strain between pages: reading them must not be what slows chat
HANDOVER = 7.0  # seconds for which an engine that was quiet is taken to be so still
BLIND = (Sight.TIMINGS, Sight.REPLICAS)


class Governor:
    def __init__(
        self, policy: Policy, learned: dict[str, Any] | None = None, age: float = inf
    ) -> None:
        """`learned` is from the governor before, which last looked `age` seconds ago."""
        known = learned if learned and learned.get("format") == FORMAT else {}
        self._quiet: float = known.get("quiet_seconds", 0.0) if age < HANDOVER else 0.0
        self.policy = policy
        self._flights = Flights()
        self._seen = Observer(self._flights, known)
        self._admission = Admission(self._seen)
        self._turns = Turns(self._seen, self._admission)
        self._outputs = Outputs(known.get("output_tokens"))
        self._backoff = Backoff()
        self._timings = OwnTimings()
        self._allowance = Allowance(0.0, 0.0, 0.0, Reason.GROWING)
        self._sight = Sight.METRICS
        self._reason = Reason.GROWING
        self._settled_at = -inf
        self._pauses = self._wasted_tokens = self._stock = 0

    def saw_metrics(self, now: float, sample: EngineSample | None, asked_at: float) -> None:
        """`sample` is None if the server has no vLLM metrics. Say nothing of a failed scrape."""
        self._seen.eyes.read(now, sample is not None, asked_at)
        if sample is not None:
            for flight in self._seen.due_to_answer(now):
                self._answered(now, flight)
            window = self._seen.read(now, sample, asked_at, self._allowance.free)
            if window is not None:
                self._admission.stepped(window, self._allowance)

    def saw_tokens(self, now: float, work: Work, count: int) -> None:
        flights = self._flights
        flight = flights.by_work.get(work)
        if flight is None:
            return
        work.generated += count
        if flight.resident:
            flights.context_tokens += count
        if flight.answered_at is None:
            self._answered(now, flight)
            self._seen.census.first_token(flight)
        elif self._sight in BLIND and count:
            gap = (now - flight.last_token_at) * work.sequences / count
            self._timings.add(now, gap, flight.last_token_at, len(flights.by_work))
        flight.last_token_at = now

    def saw_chat(self, now: float, event: ChatEvent) -> None:
        self._seen.told(now, event)

    def ended(self, now: float, work: Work, ending: Ending, generated: int = 0) -> None:
        """`generated` is the length of the answer, for work that does not stream."""
        flight = self._flights.by_work.get(work)
        if flight is None:
            return
        if ending is Ending.OVERLOADED:
            self._backoff.refused(now, flight.sent_at, self._flights.sequences)
        elif ending is Ending.DONE:
            self._done(now, flight, generated)
        self._close(now, flight, finished=ending is Ending.DONE)
        if ending is not Ending.DONE and flight.upto is None:
            work.cached = 0
            if not work.resumable:
                work.generated = 0

    def decide(self, now: float, waiting: Iterable[Work]) -> list[Action]:
        """`waiting` is the work that is ready and not open, in the order in which it is owed."""
        seen = self._seen
        self._sight = seen.eyes.sight(now)
        if self._sight in BLIND:
            self._quiet = 0.0
            return self._decide_blind(now, waiting)
        before, self._allowance = self._allowance, self._allow(now)
        if seen.census.chat and not seen.chat.open and before.per_step > before.beside_chat:
            self._admission.surprised(before)
        self._admission.waited(now, self._allowance)
        self._turns.waited(now, self._allowance)
        actions = self._clear(now) if before.free and seen.chat_sequences else []
        actions += self._give_way(now)
        if seen.eyes.stale(now):
            self._reason = Reason.STALE_METRICS
        elif not actions:
            turn = self._allowance.turn
            actions = (
                self._take_turns(now, waiting, turn.stall) if turn else self._admit(now, waiting)
            )
        return actions

    @property
    def poll_interval(self) -> float:
        """Seconds until `/metrics` is worth reading again."""
        if self._sight in BLIND:
            return 1.0
        seen, (shortest, longest) = self._seen, POLL
        fixed = seen.costs.fixed
        if seen.chat_sequences or seen.chat.all_announced:
            wait = 2 * fixed
        elif self._allowance.free and not seen.census.unsure:
            wait = max(self._step / 2, 2 * shortest)
        else:
            wait = fixed / 2  # only a reading tells that a chat has come
        wait = min(max(wait, shortest), longest)
        if self._allowance.free or seen.census.unsure:
            return wait
        return max(wait, min(SPARING * seen.eyes.strain, 2 * longest))

    def chat_keeps_out(self, adapter: str) -> bool:
        return self._seen.reserves.chat_keeps_out(adapter, self._flights)

    @property
    def chat_gone(self) -> bool:
        return self._allowance.free

    @property
    def appetite(self) -> int:
        """About how much work to have ready."""
        return max(2 * LOOK_AHEAD, len(self._flights.by_work) // 2, self._stock)

    def learned(self) -> dict[str, Any]:
        """JSON for the next governor of this backend."""
        own = {"output_tokens": self._outputs.mean, "quiet_seconds": self._quiet}
        return {"format": FORMAT, **own, **self._seen.learned()}

    def latencies(self) -> tuple[Latency, Latency]:
        """Chat's TTFT and TPOT: measured by the gateway, or else estimated from the metrics."""
        return self._seen.chat.ttft_total, self._seen.chat.tpot_total

    def status(self) -> Status:
        seen, chat, blind = self._seen, self._seen.chat, self._sight in BLIND
        gap, alone = chat.gap.value, chat.gap_alone.value
        open_sequences = self._flights.resident_sequences or self._flights.sequences
        status = Status(
            reason=self._reason,
            sight=Sight.GATEWAY if seen.chat.all_announced and not blind else self._sight,
            open_sequences=open_sequences,
            limit=self._timings.limit if blind else self._limit(),
            chat_sequences=len(chat.open) if blind else seen.chat_sequences,
            chat_ttft=sum(chat.ttfts) / len(chat.ttfts) if chat.ttfts else None,
            chat_tpot=None if blind else gap,
            slowdown=gap / alone if gap and alone and not blind else None,
            pauses=self._pauses,
            wasted_tokens=self._wasted_tokens,
        )
        return status if chat.proved else status.without_chat()

    @property
    def _step(self) -> float:
        flights = self._flights
        load = StepLoad(0, flights.resident_sequences, flights.context_tokens)
        return self._seen.costs.step(load)

    def _limit(self) -> int:
        """The allowance, as a number of sequences like those that are open."""
        flights, seen = self._flights, self._seen
        sequences = max(1, flights.resident_sequences)
        each = seen.costs.resident(sequences, flights.context_tokens) / sequences
        each /= seen.reserves.sample.ranks
        slots = seen.reserves.slots_for_us(self.policy, seen.chat_sequences)
        return int(min(self._allowance.per_step / each, slots, self._backoff.limit))

    def _allow(self, now: float) -> Allowance:
        seen, chat, costs = self._seen, self._seen.chat, self._seen.costs
        if chat.last_seen == -inf:
            chat.last_seen = now - max(self._quiet, 3 * costs.fixed + 0.05)
        quiet = self._quiet = now - chat.last_seen
        # Chat can drop out of one reading, and what we cannot see may be chat.
        if seen.chat_sequences or quiet < costs.fixed + 0.03 or seen.eyes.stale(now):
            return beside_chat(self.policy, costs, chat, now)
        strain, ahead = seen.eyes.strain, seen.queue.steps_ahead
        in_turns = self._turns.turn is not Turn.NONE
        return between_chats(self.policy, costs, chat, now, strain, ahead, in_turns)

    def _clear(self, now: float) -> list[Action]:
        """Pause all that loses nothing by it, since chat has come to a full engine.

        Full steps alone cannot tell a step's fixed part from what our sequences add. Keeping those
        that seem to fit could keep nearly all, and then no smaller step would correct the mistake.
        """
        self._reason = self._allowance.reason
        return [self._pause(now, f) for f in self._victims(now) if f.work.resumable]

    def _give_way(self, now: float) -> list[Action]:
        relief = Relief(self._seen, self._admission, self.policy, self._allowance)
        actions: list[Action] = []
        if self._seen.chat.unanswered:
            actions += [self._withdraw(now, flight) for flight in relief.slices_in_the_way()]
        for flight, reason in relief.needed(partial(self._victims, now), now >= self._settled_at):
            self._reason = reason
            actions.append(self._pause(now, flight))
        return actions

    def _victims(self, now: float, forced: bool = False) -> list[Flight]:
        step = (self._timings.recent or 1.0) if self._sight in BLIND else self._step
        return victims(self._flights, self._seen.costs, self._outputs, now, step, forced)

    def _take_turns(self, now: float, waiting: Iterable[Work], stall: float) -> list[Action]:
        turns, flights = self._turns, self._flights
        self._reason = Reason.PACING
        if late := turns.overdue(now):
            return [self._withdraw(now, late)]
        if turns.holding(now):
            return []
        if flights.resident_sequences and turns.turn is not Turn.PREFILL:
            self._stock = STOCK_ROUNDS * max(self._limit(), flights.resident_sequences)
        rest = iter(waiting)
        ready = list(islice(rest, self.appetite))
        work = turns.advance(now, ready, len(ready) < self.appetite, self.policy)
        if turns.turn is not Turn.PREFILL:
            return self._admit(now, chain(ready, rest))
        if work is None or flights.by_work:
            return [self._pause(now, flight) for flight in self._victims(now)]
        verdict = self._refusal(now) or self._admission.lone_slice(work, self.policy, stall)
        if isinstance(verdict, Reason):
            self._reason = verdict
            return []
        return [self._send(now, work, *verdict)]

    def _admit(self, now: float, waiting: Iterable[Work]) -> list[Action]:
        actions: list[Action] = []
        passed = 0
        self._reason = Reason.NO_WORK
        for work in waiting:
            verdict = self._refusal(now) or self._admission.consider(
                work, self.policy, self._allowance
            )
            if not isinstance(verdict, Reason):
                actions.append(self._send(now, work, *verdict))
                continue
            if not passed:
                self._reason = verdict
                actions += self._take_over(now, work, verdict)
            if self._admission.closed(self._allowance) or verdict is Reason.OVERLOADED:
                break
            if work.first_passed_over is None:
                work.first_passed_over = now
            passed += 1
            if passed > LOOK_AHEAD or now - work.first_passed_over >= self.policy.passing_seconds:
                break
        return actions

    def _refusal(self, now: float) -> Reason | None:
        backoff, flights = self._backoff, self._flights
        if now < backoff.closed_until or flights.sequences + 1 > backoff.limit:
            return Reason.OVERLOADED if now - backoff.refused_at < 30 else Reason.GROWING
        return None

    def _take_over(self, now: float, work: Work, refused: Reason) -> list[Action]:
        """Pause one less urgent request for `work`, and then wait to see what that freed."""
        flights = self._flights
        if now < self._settled_at or refused is Reason.GROWING:
            return []
        if not any(
            count and level > work.precedence for level, count in flights.precedences.items()
        ):
            return []
        for flight in self._victims(now):
            if flight.work.precedence > work.precedence:
                return [self._pause(now, flight)]
        return []

    def _decide_blind(self, now: float, waiting: Iterable[Work]) -> list[Action]:
        timings, flights, policy = self._timings, self._flights, self.policy
        timings.update(now, policy.slowdown, policy.tpot_seconds)
        actions: list[Action] = []
        if excess := max(0, len(flights.by_work) - timings.limit):
            order = self._victims(now)
            # A limit found by trial wavers, so only a deep cut is worth throwing tokens away.
            deep = 2 * excess >= len(flights.by_work) and timings.slow
            actions += [self._pause(now, f) for f in order[:excess] if f.work.resumable or deep]
        self._reason = Reason.NO_WORK
        for work in islice(waiting, timings.limit + 1):
            refused = self._refusal(now)
            if len(flights.by_work) >= timings.limit:
                refused = refused or (Reason.ENGINE_SLOW if timings.slow else Reason.PACING)
            elif self._seen.chat.unanswered:
                refused = refused or Reason.CHAT_ACTIVE
            if refused:
                self._reason = refused
                return actions + self._take_over(now, work, refused)
            actions.append(self._send(now, work, work.prompt_tokens, None))
        return actions

    def _send(self, now: float, work: Work, prefill_tokens: int, upto: int | None) -> Action:
        idle = not self._flights.by_work and not self._seen.chat_sequences
        busy = self._seen.reserves.sample.running > 0
        flight = Flight(work, now, prefill_tokens, upto, idle, busy)
        if flight.silent:
            flight.unseen_tokens = int(
                work.sequences * self._outputs.remaining(0, work.max_tokens) / 2
            )
        work.first_passed_over = None
        self._flights.add(flight)
        self._seen.census.sent(flight)
        self._seen.evidence.sent(flight)
        return Start(work) if upto is None else Slice(work, upto)

    def _answered(self, now: float, flight: Flight) -> None:
        self._flights.answered(flight, now)
        self._seen.prefilled(flight, now)
        self._seen.evidence.answered(now, flight)
        self._backoff.accepted(flight.sequences, self._flights.sequences)

    def _done(self, now: float, flight: Flight, generated: int) -> None:
        work = flight.work
        if flight.answered_at is None:
            self._answered(now, flight)
            if not flight.silent:
                self._seen.census.first_token(flight)
        if flight.upto is not None:
            self._admission.cached(work, flight.upto)
            return
        tokens = max(generated, work.generated) / work.sequences
        if flight.resident:
            self._outputs.add(tokens)
        if self._sight in BLIND and (not work.streams or not flight.resident):
            seconds = (now - flight.sent_at) / max(1.0, tokens)
            self._timings.add(now, seconds, flight.sent_at, len(self._flights.by_work))

    def _pause(self, now: float, flight: Flight) -> Pause:
        work = flight.work
        self._pauses += flight.upto is None
        self._settled_at = now + 3 * self._step + 0.05
        self._close(now, flight)
        if flight.answered_at is not None:
            self._admission.cached(work, work.prompt_tokens + work.generated * work.resumable - 1)
        if not work.resumable:
            self._wasted_tokens += generated_by(flight, now, self._step)
            # One that had not begun has lost nothing.
            work.restarts += flight.answered_at is not None
            work.generated = 0
        return Pause(work)

    def _withdraw(self, now: float, flight: Flight) -> Pause:
        """Close a slice for a chat's sake. The next first token is then that chat's."""
        self._close(now, flight, queued=True)
        return Pause(flight.work)

    def _close(
        self, now: float, flight: Flight, *, finished: bool = False, queued: bool = False
    ) -> None:
        self._flights.remove(flight)
        self._seen.census.closed(flight, now, queued)
        self._seen.evidence.closed(now, flight, finished)
