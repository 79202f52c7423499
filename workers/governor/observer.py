"""Turns readings of `/metrics` into knowledge: the engine's costs, its room, and chat's doings."""

from math import exp, inf
from typing import Any

from app.backends.costs import StepLoad
from app.gateway.signals import ChatArrived, ChatEvent
from workers.governor.census import Census
from workers.governor.chat import Chat, Mean
from workers.governor.costs import CostLearner
from workers.governor.evidence import Evidence
from workers.governor.flights import Flight, Flights
from workers.governor.queueing import Queueing
from workers.governor.reserves import Reserves
from workers.governor.sight import STALE, Eyes
from workers.governor.signals import EngineSample
from workers.governor.window import Window

LONGEST_LESSON = 16  # steps; a prefill still split after as many was aborted
PACE = 0.15  # seconds over which our own first tokens are counted
RECENT_STEPS = 0.3  # seconds
IN_TRANSIT = 0.02  # seconds from sending a request until the engine has it
NO_GAPS = 30.0  # seconds in which nobody has generated, as on a server for embeddings
LOST_CHAT = 5.0  # seconds for which the gateway may claim a chat that the engine does not have


class Observer:
    def __init__(self, flights: Flights, learned: dict[str, Any]) -> None:
        self.flights = flights
        self.learner = CostLearner(learned.get("costs"))
        self.costs = self.learner.costs
        """As they are beside the usual amount of chat."""
        self.reserves = Reserves(learned.get("slots"))
        self.chat = Chat(learned.get("had_chat", False), learned.get("chat_prompts", []))
        self.census = Census()
        self.evidence = Evidence()
        self.eyes = Eyes()
        self.queue = Queueing()
        self.stored_tokens = 0.0
        """All that the engine has put in its KV cache, which is what evicts older prefixes."""
        self._last: EngineSample | None = None
        self._last_at = 0.0
        self._lesson_from: EngineSample | None = None
        self._own_prefill = 0
        self._own_prefill_at = 0.0
        self._pace = 0.0
        self._gap_at = -inf
        self._ours = Mean(RECENT_STEPS)
        """What we have lately added to a step, with chat or without."""
        self._expected = 0
        """Chats that the gateway has told of, and that the metrics have yet to show."""
        self._expected_prefill = 0.0
        """What the engine has prefilled since it told of the first of them, less our own."""

    def learned(self) -> dict[str, Any]:
        return {
            "costs": self.learner.saved(),
            "slots": self.reserves.learned_slots,
            "had_chat": len(self.chat.rhythm) > 0,
            "chat_prompts": list(self.chat.prompts)[-50:],
        }

    @property
    def chat_sequences(self) -> int:
        return max(self.census.chat, len(self.chat.open))

    def prefilled(self, flight: Flight, now: float) -> None:
        self._pace = self.pace(now) + flight.prefill_tokens / 2
        self._own_prefill += flight.prefill_tokens
        self._expected_prefill -= flight.prefill_tokens
        self._own_prefill_at = now
        self.reserves.prefilled(flight)
        if flight.silent or self.flights.prefilling:
            return
        costs, flights = self.costs, self.flights
        step = costs.fixed + costs.resident(flights.resident_sequences, flights.context_tokens)
        wait = now - flight.sent_at - step - costs.prefill * flight.prefill_tokens
        if flight.sent_idle:
            self.queue.met_idle(now, wait)
        elif flight.sent_busy:
            self.queue.met_busy(wait, step)

    def pace(self, now: float) -> float:
        """About the prompt tokens of ours that the engine gets through in a tenth of a second."""
        return self._pace * exp(min(0.0, self._own_prefill_at - now) / PACE)

    def told(self, now: float, event: ChatEvent) -> None:
        self.evidence.announced(now)
        self.chat.proved = True
        if isinstance(event, ChatArrived):
            if not self._expected:
                self._expected_prefill = 0.0
            self._expected += 1
            self.chat.announced.add(1.0, 1, 1.0)
        self.chat.told(now, event, self._our_delay(now, self.chat_sequences > 0, announced=True))

    def read(self, now: float, sample: EngineSample, asked_at: float, gone: bool) -> Window | None:
        """Returns the window since the reading before, unless there is a break between them."""
        last, last_at, self._last, self._last_at = self._last, self._last_at, sample, asked_at
        window = Window(last or sample, sample)
        restarted = window.restarted
        if restarted:
            self.eyes.jumped(now)
            self.census.restart()
            window = Window(sample, sample)
        unbroken = last is not None and not restarted and asked_at - last_at < STALE
        self.stored_tokens += window.prefilled + window.generated

        self.evidence.read(now, window, self.flights, asked_at)
        self.chat.proved = self.evidence.holds(now)
        had_chat = self.census.chat > 0
        arrivals = self.census.count(window, self.flights, asked_at)
        self.eyes.missed(now, self.census.missing > 0 and self._streaming(now))
        self._note_chat(now, window, arrivals, had_chat, last_at)
        self.reserves.observe(now, window, gone)
        if not unbroken:
            self._lesson_from, self._own_prefill = sample, 0
            return None
        self._learn(now, sample, had_chat)
        self.costs = self.learner.costs.among(max(1.0, self.chat.sequences.value or 0.0))
        return window

    def due_to_answer(self, now: float) -> list[Flight]:
        """Unstreamed requests show no first token. These should have had theirs by now."""
        costs, sample = self.costs, self.reserves.sample
        if sample.waiting:
            return []
        step = costs.step(StepLoad(0, sample.running, self.flights.context_tokens))
        due, ahead = [], 2 * step + IN_TRANSIT
        for flight in self.flights.prefilling:
            if flight.silent:
                ahead += costs.prefill * flight.prefill_tokens
                if now - flight.sent_at > ahead:
                    due.append(flight)
        return due

    def _streaming(self, now: float) -> bool:
        return any(now - flight.last_token_at < STALE for flight in self.flights)

    def _note_chat(
        self, now: float, window: Window, arrivals: int, had_chat: bool, last_at: float
    ) -> None:
        chat = self.chat
        announced = min(arrivals, self._expected)
        self._expected -= announced
        self._expected_prefill += window.prefilled
        announced_prefill = self._expected_prefill
        if announced:
            self._expected_prefill = 0.0
        if not self.census.chat and not chat.open and now - chat.last_seen > STALE:
            self._expected = 0
        if surprises := arrivals - announced:
            chat.announced.add(0.0, surprises, surprises)
            chat.seen(now, surprises, chat.last_seen if had_chat else None)
        elif self.census.chat:
            chat.seen(now)
        elif chat.open and now - chat.last_seen > LOST_CHAT:
            chat.open.clear()
            chat.unanswered.clear()

        # Sizes and times are sums over all who got a first token, so use those without ours.
        ours = self._own_prefill_at >= last_at or any(f.silent for f in self.flights.prefilling)
        if announced and not surprises and (ours or announced_prefill > window.prefilled):
            # Among first tokens of ours, a chat's may be told apart only some readings later.
            if announced_prefill > 0:
                chat.add_prompt(announced_prefill / announced)
        elif arrivals and arrivals == window.first_tokens and not ours:
            chat.add_prompt(window.prefilled / arrivals)
            chat.reused.add(window.reused / arrivals, arrivals, elapsed=arrivals)
            if surprises:
                chat.answered(window.mean_ttft, self._our_delay(now, had_chat), surprises)
        elif arrivals:
            if window.first_tokens >= arrivals and self._own_prefill < window.prefilled:
                chat.add_prompt((window.prefilled - self._own_prefill) / arrivals)
            if surprises and chat.prompts:
                # Leaving out those who shared a step with our prefill would flatter us.
                alone = self.costs.first_token(chat.prompt_sizes[0])
                delayed = alone + self._our_delay(now, had_chat)
                chat.report_ttft(delayed, alone, surprises)

    def _our_delay(self, now: float, had_chat: bool, announced: bool = False) -> float:
        """What we add to an arrival's wait: the steps ahead of it, and part of its own."""
        if not had_chat and self.flights.by_work and not self.flights.resident_sequences:
            return (self.costs.fixed + self.costs.prompt(self.flights.prefill_tokens)) / 2
        ours = self._ours.value if now - self._gap_at < STALE else None
        if not ours or not (had_chat or self.flights.by_work):
            return 0.0
        ahead = self.queue.steps_ahead
        if had_chat:
            return (ahead + 1) * ours
        return ahead * (self.costs.fixed + ours) + (0.0 if announced else ours)

    def _learn(self, now: float, sample: EngineSample, had_chat: bool) -> None:
        lesson = Window(self._lesson_from or sample, sample)
        steps = lesson.steps / sample.ranks
        if not steps or (lesson.splits_a_prefill and steps < LONGEST_LESSON):
            return
        own_prefill, self._own_prefill, self._lesson_from = self._own_prefill, 0, sample
        if lesson.splits_a_prefill:
            return
        if (gap := lesson.mean_gap) is None:
            alone = not lesson.gaps and lesson.first_tokens and not lesson.before.waiting
            if alone and now - self._gap_at > NO_GAPS:
                # The wait for a first token is longer than a step, but all there is to time.
                self.learner.observe(lesson.load, lesson.mean_ttft, steps, noise=0.5)
            return
        self._gap_at = now
        self.learner.observe(lesson.load, gap, steps)
        costs, flights = self.costs, self.flights
        ours = costs.resident(flights.resident_sequences, flights.context_tokens)
        ours = (ours + costs.prefill * own_prefill / steps) / sample.ranks
        self._ours.add(ours, gap * steps, gap * steps)
        if had_chat and gap > 0:
            sequences = max(1, self.census.chat) / sample.ranks
            self.chat.stepped(gap, ours, costs.fixed, steps, sequences)
