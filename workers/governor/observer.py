"""Keeps what is known of the engine and of chat, from `/metrics`, the gateway and our requests."""

from math import exp, inf
from typing import Any

from app.backends.costs import StepLoad
from app.gateway.signals import ChatArrived, ChatEvent
from workers.governor.chat_detector import ChatDetector
from workers.governor.chat_proof import ChatProof
from workers.governor.chat_statistics import ChatStatistics, Mean
from workers.governor.cost_estimator import CostEstimator
from workers.governor.prefix_cache import PrefixCache
from workers.governor.queue_delay import QueueDelay
from workers.governor.reserves import Reserves
from workers.governor.running import AnswerLengths, Request, Running
from workers.governor.signal_source import SignalSource
from workers.governor.signals import EngineSample
from workers.governor.tuning import TUNING
from workers.governor.window import Window

# Our own prefill, and what we add to a step, are averaged over these times.
_PREFILL_MEMORY_S, _STEP_MEMORY_S = 0.15, 0.3
# A request reaches the engine's scheduler within about this time.
_TRANSIT_S = 0.02


class Observer:
    def __init__(self, learned: dict[str, Any]) -> None:
        self.running = Running()
        self.sample = EngineSample(running=0, waiting=0)
        """The latest reading."""
        self._estimator = CostEstimator(learned.get("costs"))
        self.costs = self._estimator.costs
        """As they are beside the usual amount of chat."""
        self.reserves = Reserves(learned.get("slots"))
        self.cache = PrefixCache()
        self.answer_lengths = AnswerLengths(learned.get("output_tokens"))
        self.chat = ChatStatistics(learned.get("had_chat", False), learned.get("chat_prompts", []))
        self.detector = ChatDetector(self.running)
        self._proof = ChatProof()
        self.source = SignalSource()
        self.queue_delay = QueueDelay()
        self._asked_at = -inf
        self._step_sample_from = self.sample
        """The reading at which the next sample for the estimator begins."""
        self._own_prefill_tokens = 0
        """Those since that reading."""
        self._own_prefill_at = self._recent_prefill_tokens = 0.0
        self._decoded_at = -inf
        self._added_s = Mean(_STEP_MEMORY_S)
        """What we have lately added to a step, with chat or without."""
        self._announced = 0
        """The chats that the gateway has told of, and that the metrics have yet to show."""
        self._announced_prefill_tokens = 0.0
        """What the engine has prefilled since it told of the first of them, less our own."""

    def learned(self) -> dict[str, Any]:
        return {
            "costs": self._estimator.saved(),
            "slots": self.reserves.learned_slots,
            "output_tokens": self.answer_lengths.mean,
            "had_chat": len(self.chat.arrivals) > 0,
            "chat_prompts": list(self.chat.prompts)[-50:],
        }

    @property
    def chat_sequences(self) -> int:
        return max(self.detector.sequences, len(self.chat.open))

    @property
    def decode_s(self) -> float:
        """What our decoding requests add to each step."""
        seconds = self.costs.decoding(self.running.decode_sequences, self.running.context_tokens)
        return seconds / self.sample.ranks

    @property
    def step_s(self) -> float:
        """A step of those requests alone."""
        running = self.running
        return self.costs.step(StepLoad(0, running.decode_sequences, running.context_tokens))

    def recent_prefill_tokens(self, now: float) -> float:
        """About as many of ours as the engine gets through in a tenth of a second."""
        age_s = max(0.0, now - self._own_prefill_at)
        return self._recent_prefill_tokens * exp(-age_s / _PREFILL_MEMORY_S)

    def sent(self, request: Request) -> None:
        request.sent_idle = not self.running and not self.chat_sequences
        request.sent_busy = self.sample.running > 0
        if request.unstreamed:
            length = self.answer_lengths.remaining(0, request.work.max_tokens)
            request.unseen_tokens = int(request.sequences * length / 2)
        self.running.add(request)
        self._proof.sent(request)

    def answered(self, now: float, request: Request) -> None:
        costs, running, tokens = self.costs, self.running, request.prefill_tokens
        running.answered(request, now)
        self._proof.answered(now, request)
        self.reserves.prefilled(request)
        self._recent_prefill_tokens = self.recent_prefill_tokens(now) + tokens / 2
        self._own_prefill_tokens += tokens
        self._announced_prefill_tokens -= tokens
        self._own_prefill_at = now
        if request.unstreamed or running.prefilling:
            return
        step_s = costs.fixed + costs.decoding(running.decode_sequences, running.context_tokens)
        wait_s = now - request.sent_at - step_s - costs.prefill * tokens
        if request.sent_idle:
            self.queue_delay.met_idle(wait_s)
        elif request.sent_busy:
            self.queue_delay.met_busy(wait_s, step_s)

    def closed(self, now: float, request: Request, finished: bool) -> None:
        self.running.remove(request)
        self.detector.closed(request, now)
        self._proof.closed(now, request, finished)

    def due_to_answer(self, now: float) -> list[Request]:
        """Unstreamed requests show no first token. These should have had theirs by now."""
        if self.sample.waiting:
            return []
        step_s = self.costs.step(StepLoad(0, self.sample.running, self.running.context_tokens))
        due, wait_s = [], 2 * step_s + _TRANSIT_S
        for request in self.running.prefilling:
            if request.unstreamed:
                wait_s += self.costs.prefill * request.prefill_tokens
                if now - request.sent_at > wait_s:
                    due.append(request)
        return due

    def told(self, now: float, event: ChatEvent) -> None:
        self._proof.announced(now)
        self.chat.proved = True
        if isinstance(event, ChatArrived):
            if not self._announced:
                self._announced_prefill_tokens = 0.0
            self._announced += 1
            self.chat.announced.add(1.0, 1, 1.0)
        self.chat.told(now, event, self._added_ttft(now, self.chat_sequences > 0, announced=True))

    def read(
        self, now: float, sample: EngineSample, asked_at: float, chat_gone: bool
    ) -> Window | None:
        """Returns the window since the reading before, unless there is a break between them."""
        last_at, self._asked_at = self._asked_at, asked_at
        window = Window(sample if last_at == -inf else self.sample, sample)
        self.sample = sample
        if restarted := window.restarted:
            self.source.restarted(now)
            self.detector.restart()
            window = Window(sample, sample)
        self.cache.observe(window)
        self._proof.read(now, window, self.running, asked_at)
        self.chat.proved = self._proof.holds(now)

        had_chat = self.detector.sequences > 0
        arrivals = self.detector.count(window, asked_at)
        streaming = (now - one.last_token_at < TUNING.stale_s for one in self.running)
        self.source.lacks_our_streams(now, self.detector.missing > 0 and any(streaming))
        unannounced = self._note_arrivals(now, arrivals, had_chat)
        self._measure_arrivals(now, window, arrivals, unannounced, had_chat, last_at)
        self.reserves.observe(now, window, chat_gone)
        if restarted or asked_at - last_at >= TUNING.stale_s:
            self._step_sample_from, self._own_prefill_tokens = sample, 0
            return None
        self._sample_steps(now, had_chat)
        self.costs = self._estimator.costs.among(max(1.0, self.chat.sequences.value or 0.0))
        return window

    def _note_arrivals(self, now: float, arrivals: int, had_chat: bool) -> int:
        """Returns how many of them the gateway had not told of."""
        chat, quiet_s = self.chat, now - self.chat.last_seen
        unannounced = max(0, arrivals - self._announced)
        self._announced -= arrivals - unannounced
        if not self.chat_sequences and quiet_s > TUNING.stale_s:
            self._announced = 0
        if unannounced:
            chat.announced.add(0.0, unannounced, unannounced)
            chat.seen(now, unannounced, was_idle=not had_chat)
        elif self.detector.sequences:
            chat.seen(now)
        elif chat.open and quiet_s > TUNING.lost_chat_s:
            chat.open.clear()
            chat.unanswered.clear()
        return unannounced

    def _measure_arrivals(
        self,
        now: float,
        window: Window,
        arrivals: int,
        unannounced: int,
        had_chat: bool,
        last_at: float,
    ) -> None:
        """The engine sums sizes and times over all who got a first token, so ours must come out."""
        self._announced_prefill_tokens += window.prefilled
        if not arrivals:
            return
        chat, since_announced = self.chat, self._announced_prefill_tokens
        if arrivals > unannounced:
            self._announced_prefill_tokens = 0.0
        unstreamed = any(request.unstreamed for request in self.running.prefilling)
        with_ours = self._own_prefill_at >= last_at or unstreamed
        if not unannounced and (with_ours or since_announced > window.prefilled):
            # Among first tokens of ours, a chat's may be told apart only some readings later.
            if since_announced > 0:
                chat.add_prompt(since_announced / arrivals)
        elif arrivals == window.first_tokens and not with_ours:
            chat.add_prompt(window.prefilled / arrivals)
            chat.cached_tokens.add(window.reused / arrivals, arrivals, elapsed=arrivals)
            if unannounced:
                chat.answered(window.mean_ttft, self._added_ttft(now, had_chat), unannounced)
        else:
            if window.first_tokens >= arrivals and self._own_prefill_tokens < window.prefilled:
                chat.add_prompt((window.prefilled - self._own_prefill_tokens) / arrivals)
            if unannounced and chat.prompts:
                # Leaving out those who shared a step with our prefill would flatter us.
                alone = self.costs.first_token(chat.prompt_sizes[0])
                chat.report_ttft(alone + self._added_ttft(now, had_chat), alone, unannounced)

    def _added_ttft(self, now: float, had_chat: bool, announced: bool = False) -> float:
        """What we add to an arrival's wait: the steps ahead of it, and part of its own."""
        costs, running = self.costs, self.running
        if not had_chat and running and not running.decode_sequences:
            return (costs.fixed + costs.prompt(running.prefill_tokens)) / 2
        ours = self._added_s.value if now - self._decoded_at < TUNING.stale_s else None
        if not ours or not (had_chat or running):
            return 0.0
        ahead = self.queue_delay.steps_ahead
        if had_chat:
            return (ahead + 1) * ours
        return ahead * (costs.fixed + ours) + (0.0 if announced else ours)

    def _sample_steps(self, now: float, had_chat: bool) -> None:
        """A sample has to hold whole prefills, so it may span several readings."""
        window, ranks = Window(self._step_sample_from, self.sample), self.sample.ranks
        steps = window.steps / ranks
        if not steps or (window.splits_a_prefill and steps < TUNING.longest_sample_steps):
            return
        own_tokens, self._own_prefill_tokens = self._own_prefill_tokens, 0
        self._step_sample_from = self.sample
        if window.splits_a_prefill:
            return
        if (step_s := window.mean_gap) is None:
            only_prefill = not window.gaps and window.first_tokens and not window.before.waiting
            if only_prefill and now - self._decoded_at > TUNING.no_decode_s:
                # The wait for a first token is longer than a step, but all there is to time.
                self._estimator.observe(window.load, window.mean_ttft, steps, noise=0.5)
            return
        self._decoded_at = now
        self._estimator.observe(window.load, step_s, steps)
        ours = self.decode_s + self.costs.prefill * own_tokens / steps / ranks
        self._added_s.add(ours, step_s * steps, step_s * steps)
        if had_chat and step_s > 0:
            sequences = max(1, self.detector.sequences) / ranks
            self.chat.stepped(step_s, ours, self.costs.fixed, steps, sequences)
