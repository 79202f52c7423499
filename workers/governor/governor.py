"""Pacing from outside: observations and the time go in, and actions come out."""

from collections.abc import Iterable
from itertools import chain, islice
from math import inf
from typing import Any

from app.backends.pacing import Reason, Sight, Status
from app.contract.policy import Policy
from app.gateway.signals import ChatEvent
from workers.governor import preemption
from workers.governor.admission import Admission, Prefill
from workers.governor.backoff import Backoff
from workers.governor.budget import Budget, beside_chat, between_chats
from workers.governor.observer import Observer
from workers.governor.request_limit import RequestLimit
from workers.governor.running import Request
from workers.governor.signals import EngineSample, Latency, Load
from workers.governor.tuning import TUNING
from workers.governor.turns import Turn, Turns
from workers.governor.work import Action, Ending, Pause, Slice, Start, Work

_LEARNED_FORMAT = 1


class Governor:
    def __init__(
        self, policy: Policy, learned: dict[str, Any] | None = None, age: float = inf
    ) -> None:
        """`learned` is from the governor before, which last looked `age` seconds ago."""
        known = learned if learned and learned.get("format") == _LEARNED_FORMAT else {}
        self.policy = policy
        self._quiet_s: float = known.get("quiet_seconds", 0.0) if age < TUNING.handover_s else 0.0
        self._observer = Observer(known)
        self._running = self._observer.running
        self._admission = Admission(self._observer)
        self._turns = Turns(self._observer, self._admission)
        self._backoff = Backoff()
        self._limit = RequestLimit(self._observer.chat)
        self._budget = Budget(Reason.GROWING)
        self._sight = Sight.METRICS
        self._reason = Reason.GROWING
        self._pauses_show_at = -inf
        """When a reading will show what our latest pause has freed."""
        self._pauses = self._wasted_tokens = self._turn_requests = 0

    def saw_metrics(self, now: float, sample: EngineSample | None, asked_at: float) -> None:
        """`sample` is None if the server has no vLLM metrics. Say nothing of a failed scrape."""
        self._observer.source.read(now, sample is not None, asked_at)
        if sample is None:
            return
        for request in self._observer.due_to_answer(now):
            self._answered(now, request)
        if window := self._observer.read(now, sample, asked_at, self.chat_gone):
            self._admission.stepped(window, self._budget)

    def saw_load(self, now: float, load: Load, asked_at: float) -> None:
        """Call it in place of `saw_metrics`, for a backend that only counts its requests."""
        self._observer.source.read(now, False, asked_at)
        self._limit.read(now, load, asked_at, self._running.sequences)

    def saw_tokens(self, now: float, work: Work, count: int) -> None:
        if (request := self._running.by_work.get(work)) is None:
            return
        self._running.add_tokens(request, count)
        if request.answered_at is None:
            self._answered(now, request)
            self._observer.detector.first_token(request)
        elif count and self._by_limit:
            tpot = (now - request.last_token_at) * work.sequences / count
            self._limit.timings.add(tpot, request.last_token_at, len(self._running))
        request.last_token_at = now

    def saw_chat(self, now: float, event: ChatEvent) -> None:
        self._observer.told(now, event)

    def ended(self, now: float, work: Work, ending: Ending, generated: int = 0) -> None:
        """`generated` is the length of the answer, for work that does not stream."""
        if (request := self._running.by_work.get(work)) is None:
            return
        if ending is Ending.OVERLOADED:
            self._backoff.refused(now, request.sent_at, self._running.sequences)
        elif ending is Ending.DONE:
            self._done(now, request, generated)
        self._close(now, request, finished=ending is Ending.DONE)
        if ending is not Ending.DONE and request.upto is None:
            work.cached = 0
            if not work.resumable:
                work.generated = 0

    def decide(self, now: float, waiting: Iterable[Work]) -> list[Action]:
        """`waiting` is the work that is ready and not open, in the order in which it is owed."""
        observer = self._observer
        self._sight = observer.source.sight(now)
        if self._by_limit:
            if self._limit.counter.sees(now):
                self._sight = Sight.LOAD
            return self._keep_to_limit(now, waiting)
        was_full, self._budget = self.chat_gone, self._current_budget(now)
        self._admission.waited(now, self._budget)
        self._turns.waited(now, self._budget)
        pauses = self._preempt(now, clear=was_full and observer.chat_sequences > 0)
        if observer.source.is_stale(now):
            self._reason = Reason.STALE_METRICS
            return pauses
        if pauses:
            return pauses
        if turn := self._budget.turn:
            return self._take_turns(now, waiting, turn.slice_s)
        return self._admit(now, waiting)

    @property
    def poll_interval(self) -> float:
        """Seconds until `/metrics` is worth reading again."""
        if self._by_limit:
            return TUNING.load_poll_s if self._sight is Sight.LOAD else 1.0
        observer, unsure = self._observer, self._observer.detector.unsure
        if observer.chat_sequences or observer.chat.all_announced:
            wait = 2 * observer.costs.fixed
        elif self.chat_gone and not unsure:
            wait = max(observer.step_s / 2, 2 * TUNING.shortest_poll_s)
        else:
            # Only a reading can tell that a chat has come.
            wait = observer.costs.fixed / 2
        wait = min(max(wait, TUNING.shortest_poll_s), TUNING.longest_poll_s)
        if self.chat_gone or unsure:
            return wait
        sparing = TUNING.page_delay_weight * observer.source.page_delay_s
        return max(wait, min(sparing, 2 * TUNING.longest_poll_s))

    def chat_keeps_out(self, adapter: str) -> bool:
        return self._observer.reserves.chat_keeps_out(adapter, self._running)

    @property
    def chat_gone(self) -> bool:
        return self._limit.chat_gone if self._by_limit else self._budget.chat_gone

    @property
    def claim_size(self) -> int:
        """About how many requests to have ready."""
        return max(2 * TUNING.look_ahead, len(self._running) // 2, self._turn_requests)

    def learned(self) -> dict[str, Any]:
        """JSON for the next governor of this backend."""
        own = {"format": _LEARNED_FORMAT, "quiet_seconds": self._quiet_s}
        return own | self._observer.learned()

    def latencies(self) -> tuple[Latency, Latency]:
        """Chat's TTFT and TPOT: measured by the gateway, or else estimated from the metrics."""
        return self._observer.chat.ttft_total, self._observer.chat.tpot_total

    def status(self) -> Status:
        chat, by_limit = self._observer.chat, self._by_limit
        tpot, alone = None if by_limit else chat.tpot.value, chat.tpot_alone.value
        status = Status(
            reason=self._reason,
            sight=Sight.GATEWAY if chat.all_announced and not by_limit else self._sight,
            open_sequences=self._running.decode_sequences or self._running.sequences,
            limit=self._limit.limit if by_limit else self._sequence_limit(),
            chat_sequences=self._limit.chats if by_limit else self._observer.chat_sequences,
            chat_ttft=sum(chat.ttfts) / len(chat.ttfts) if chat.ttfts else None,
            chat_tpot=tpot,
            slowdown=tpot / alone if tpot and alone else None,
            pauses=self._pauses,
            wasted_tokens=self._wasted_tokens,
        )
        return status if chat.proved else status.without_chat()

    @property
    def _by_limit(self) -> bool:
        return self._sight is not Sight.METRICS

    def _sequence_limit(self) -> int:
        """The budget, as a number of sequences like those that are open."""
        observer, sequences = self._observer, max(1, self._running.decode_sequences)
        each_s = observer.costs.decoding(sequences, self._running.context_tokens) / sequences
        slots = observer.reserves.batch_slots(self.policy, observer.chat_sequences)
        fitting = self._budget.step_s * observer.sample.ranks / each_s
        return int(min(fitting, slots, self._backoff.limit))

    def _note_quiet(self, now: float) -> None:
        chat = self._observer.chat
        if chat.last_seen == -inf:
            chat.last_seen = now - max(self._quiet_s, 3 * self._observer.costs.fixed + 0.05)
        self._quiet_s = now - chat.last_seen

    def _current_budget(self, now: float) -> Budget:
        observer, chat, costs = self._observer, self._observer.chat, self._observer.costs
        # Chat can drop out of one reading, so it counts as present for a step and a poll more.
        present_s = costs.fixed + 0.03
        self._note_quiet(now)
        # What we cannot see may be chat.
        if observer.chat_sequences or self._quiet_s < present_s or observer.source.is_stale(now):
            return beside_chat(self.policy, costs, chat, now)
        page_delay_s, ahead = observer.source.page_delay_s, observer.queue_delay.steps_ahead
        in_turns = self._turns.turn is not Turn.NONE
        return between_chats(self.policy, costs, chat, now, page_delay_s, ahead, in_turns)

    def _preempt(self, now: float, clear: bool) -> list[Action]:
        """`clear` says that chat has come to a full engine."""
        pauses: list[Action] = []
        if clear:
            # Full steps alone cannot tell a step's fixed part from what our sequences add. Keeping
            # those that seem to fit could keep nearly all, and no smaller step would correct that.
            self._reason = self._budget.reason
            pauses += [self._pause(now, one) for one in self._pausable(now) if one.work.resumable]
        current = now >= self._pauses_show_at
        excess = preemption.excess(self._observer, self.policy, self._budget, now, current)
        for request, reason in excess:
            self._reason = reason
            pauses.append(self._pause(now, request))
        return pauses

    def _pausable(self, now: float) -> list[Request]:
        step_s = (self._limit.timings.tpot or 1.0) if self._by_limit else self._observer.step_s
        return preemption.candidates(self._observer, now, step_s)

    def _take_turns(self, now: float, waiting: Iterable[Work], slice_s: float) -> list[Action]:
        turns, running = self._turns, self._running
        self._reason = Reason.PACING
        if turns.must_wait:
            return []
        if running.decode_sequences and turns.turn is not Turn.PREFILL:
            at_once = max(self._sequence_limit(), running.decode_sequences)
            self._turn_requests = TUNING.turn_prompts_ahead * at_once
        rest = iter(waiting)
        ready = list(islice(rest, self.claim_size))
        work = turns.advance(now, ready, len(ready) < self.claim_size, self.policy)
        if turns.turn is not Turn.PREFILL:
            return self._admit(now, chain(ready, rest))
        if work is None or running:
            return [self._pause(now, request) for request in self._pausable(now)]
        verdict = self._backoff.blocks(now, running.sequences)
        prefill = verdict or self._admission.admit_slice(work, self.policy, slice_s)
        if isinstance(prefill, Reason):
            self._reason = prefill
            return []
        return [self._send(now, work, prefill)]

    def _admit(self, now: float, waiting: Iterable[Work]) -> list[Action]:
        actions: list[Action] = []
        passed_over = 0
        self._reason = Reason.NO_WORK
        for work in waiting:
            blocked = self._backoff.blocks(now, self._running.sequences)
            verdict = blocked or self._admission.admit(work, self.policy, self._budget)
            if isinstance(verdict, Prefill):
                actions.append(self._send(now, work, verdict))
                continue
            if not passed_over:
                actions += self._make_room(now, work, verdict)
            if self._admission.is_closed(self._budget) or verdict is Reason.OVERLOADED:
                break
            if work.first_passed_over is None:
                work.first_passed_over = now
            passed_over += 1
            waited_enough = now - work.first_passed_over >= self.policy.passing_seconds
            if passed_over > TUNING.look_ahead or waited_enough:
                break
        return actions

    def _make_room(self, now: float, work: Work, reason: Reason) -> list[Action]:
        """Note why `work` waits. Pause one less urgent request, and see later what that freed."""
        self._reason = reason
        if now < self._pauses_show_at or reason is Reason.GROWING:
            return []
        if max(+self._running.precedences, default=-inf) <= work.precedence:
            return []
        less_urgent = [one for one in self._pausable(now) if one.work.precedence > work.precedence]
        return [self._pause(now, request) for request in less_urgent[:1]]

    def _keep_to_limit(self, now: float, waiting: Iterable[Work]) -> list[Action]:
        limit, running, chat = self._limit, self._running, self._observer.chat
        self._note_quiet(now)
        if self._sight is not Sight.LOAD:
            self._quiet_s = 0.0
        limit.update(now, self.policy, len(running))
        actions: list[Action] = []
        if (excess := len(running) - limit.limit) > 0 and not limit.chat_gone:
            chosen = self._pausable(now)[:excess]
            actions += [self._pause(now, x) for x in chosen if x.work.resumable or limit.urgent]
        self._reason = limit.reason if actions else Reason.NO_WORK
        for work in islice(waiting, limit.limit + 1):
            blocked = limit.reason if len(running) >= limit.limit else None
            blocked = blocked or self._backoff.blocks(now, running.sequences)
            if blocked or chat.unanswered:
                return actions + self._make_room(now, work, blocked or Reason.CHAT_ACTIVE)
            actions.append(self._send(now, work, Prefill(work.prompt_tokens)))
        return actions

    def _send(self, now: float, work: Work, prefill: Prefill) -> Action:
        work.first_passed_over = None
        self._observer.sent(Request(work, now, prefill.tokens, prefill.upto))
        return Start(work) if prefill.upto is None else Slice(work, prefill.upto)

    def _answered(self, now: float, request: Request) -> None:
        self._observer.answered(now, request)
        self._backoff.accepted(request.sequences, self._running.sequences)

    def _done(self, now: float, request: Request, generated: int) -> None:
        observer, work = self._observer, request.work
        if request.answered_at is None:
            self._answered(now, request)
            if not request.unstreamed:
                observer.detector.first_token(request)
        if request.upto is not None:
            observer.cache.computed(work, request.upto)
            return
        tokens = max(generated, work.generated) / work.sequences
        if request.decodes:
            observer.answer_lengths.add(tokens)
        if self._by_limit and not (work.streams and request.decodes):
            tpot = (now - request.sent_at) / max(1.0, tokens)
            self._limit.timings.add(tpot, request.sent_at, len(self._running))

    def _close(self, now: float, request: Request, finished: bool) -> None:
        self._limit.counter.closed(now, request.sequences, self._running.sequences, finished)
        self._observer.closed(now, request, finished)

    def _pause(self, now: float, request: Request) -> Pause:
        observer, work, begun = self._observer, request.work, request.answered_at is not None
        self._pauses += 1
        self._pauses_show_at = now + TUNING.abort_steps * observer.step_s + 0.05
        self._close(now, request, finished=False)
        if not work.resumable:
            self._wasted_tokens += request.generated(now, observer.step_s)
            # One that had not begun has lost nothing.
            work.restarts += begun
            work.generated = 0
        if begun:
            observer.cache.computed(work, work.length - 1)
        return Pause(work)
