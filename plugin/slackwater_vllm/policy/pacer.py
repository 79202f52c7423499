"""Decide, step by step, how much time batch work gets.

Beside chat, it earns a share of each step in which chat only decodes, and pays what it is measured
to have cost. Between chats, steps are kept short enough for the next arrival. Once chat has stayed
away for longer than it ever does, they grow until the engine is about full.
"""

from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import asdict
from itertools import islice, takewhile
from math import inf
from typing import NamedTuple

from slackwater_vllm.policy.bound import StepLimits
from slackwater_vllm.policy.costs import NOTHING, CostModel, StepLoad
from slackwater_vllm.policy.packing import BatchCandidate, Packing, pack
from slackwater_vllm.policy.prefill import sliced
from slackwater_vllm.policy.timing import ChatLatency, ChatTimer, EndedStep
from slackwater_vllm.report import Mode, PluginReport
from slackwater_vllm.settings import PluginSettings

NO_WORK = Packing([], 0, 0.0)

# These three are lengths of a step, as multiples of its fixed part. Beyond the first, a step gains
# under 5%, which is not worth the wait of a chat that returns. The second is the same trade while
# chat is expected. A step below the third would be nearly all overhead, so it is made rare instead.
_FULL_STEP, _LONGEST_IDLE_STEP, _SHORTEST_IDLE_STEP = 20.0, 8.0, 1.5
# However tight the bound, batch work gets this share of the time between chats, and so it ends.
_LEAST_DUTY = 0.02
# Chat has gone when it has been away for twice as long as all but this share of chats were, and for
# at least so many seconds. So those who meet a full engine are too few to move a 95th percentile.
_RARE_SHARE, _LEAST_ABSENCE_SECONDS = 0.02, 10.0
# A chat once an hour is not worth keeping the engine half idle for.
_LONGEST_ABSENCE_SECONDS = 1800.0
# Of every so many steps, a few hold as little as they can. Only they show what is fixed in a step.
_BASELINE_PERIOD, _BASELINE_STEPS = 64, 3
# Beside chat, batch work saves up until its overhead in a step is this share of its turn.
_OVERHEAD_SHARE = 0.05
# Conversations hit the prefix cache at many different lengths, and a system prompt at one. While
# recent chats show so many, batch work holds only this share of the KV cache, so as not to evict
# conversations that are about to go on.
_CONVERSATION_HITS, _KV_SHARE_BESIDE_CONVERSATIONS = 4, 0.25
# A step is charged at most this many times what was expected, so that a stall of the host or a
# compilation does not stop batch work for long.
_STALL = 4.0
# Where requests cannot sit steps out, decodes get this part of the share, and prompts the rest.
_DECODE_SHARE = 0.7
# About what the plugin itself adds to a step. Its timings take that for a part of chat alone.
_OWN_SECONDS = 0.00015
_REFRESH_SECONDS = 0.5
# Batch requests count as being served for so long after a step has held them.
_SERVED_SECONDS = 5.0


class _Begun(NamedTuple):
    at: float
    chat: StepLoad
    batch: StepLoad
    overlapped: bool
    paid_seconds: float


class Pacer:
    def __init__(self, now: float, settings: PluginSettings | None = None) -> None:
        self.settings = settings or PluginSettings()
        self.costs = CostModel()
        self.mode = Mode.NO_CHAT
        self._bound = StepLimits(self.settings)
        self._timer = ChatTimer()
        self._in_flight: deque[_Begun] = deque()
        self._plans = self._running = 0
        self._context = 0.0
        """The mean length of the batch requests that last decoded."""
        self._credit_seconds = self._paid_seconds = 0.0
        self._chat_bias = 1.0
        """What steps of chat alone have lately taken, over what the costs predicted."""
        self._last_had_batch = False
        self._rest_until = self._long_prompt_at = self._hold_from = -inf
        self._chat_seen_at = now
        self._absences: deque[float] = deque(maxlen=500)
        self._gone_after_seconds = 0.0
        self._hits: deque[int] = deque(maxlen=100)
        self._has_conversations = False
        self._refresh_at = inf
        self._served: deque[tuple[float, int]] = deque()
        self._unreported = {name: deque[float](maxlen=1000) for name in ("ttft", "tpot")}

    def configure(self, settings: PluginSettings, unix_offset: float = 0.0) -> None:
        """`unix_offset` turns our time into that of the settings."""
        self.settings, self._hold_from = settings, settings.hold_from - unix_offset
        self._bound.refresh(settings)

    def chat_arrived(self, key: Hashable, now: float, sent_at: float, prompt_tokens: int) -> None:
        self._absences.append(0.0 if self._timer else now - self._chat_seen_at)
        self._timer.arrived(key, now, sent_at, prompt_tokens)

    def chat_admitted(self, cached_tokens: int) -> None:
        # A hit that saves less than a step is not worth any room.
        worthwhile = cached_tokens * self.costs.prefill > self.costs.fixed
        self._hits.append(cached_tokens * worthwhile)
        self._has_conversations = len(set(self._hits) - {0}) >= _CONVERSATION_HITS

    @property
    def kv_share(self) -> float:
        """The share of the KV cache that batch work may hold. One request always may."""
        limited = self._has_conversations and self.mode is not Mode.NO_CHAT
        return _KV_SHARE_BESIDE_CONVERSATIONS if limited else 1.0

    def chat_answered(self, key: Hashable, now: float) -> None:
        """It has its first token. Call this after `step_ended`."""
        self._timed(now, "ttft", self._bound.ttft, self._timer.answered(key, now))

    def chat_ended(self, key: Hashable, now: float, output_tokens: int) -> None:
        self._chat_seen_at = now
        if sample := self._timer.ended(key, now, output_tokens):
            self._timed(now, "tpot", self._bound.tpot, sample)

    def plan(
        self, now: float, chat: StepLoad, candidates: Iterable[BatchCandidate], most_tokens: int
    ) -> Packing:
        """The batch work for the next step. `chat` is all that chat has to compute."""
        self._refresh_if_due(now)
        self._plans, self._running = self._plans + 1, 0
        if chat.tokens:
            self._chat_seen_at = now
        self.mode = self._mode(now, chat)
        if self.mode >= Mode.CHAT_OVER_BOUND or chat.prefill_tokens or most_tokens <= 0:
            return NO_WORK
        candidates = sliced(candidates, self.settings)
        if self.mode is Mode.NO_CHAT:
            return self._without_chat(candidates, most_tokens)
        if now < self._long_prompt_at:
            candidates = takewhile(lambda candidate: not self._is_overlong(candidate), candidates)
        if self.mode is Mode.BESIDE_CHAT:
            work = self._beside_chat(chat, candidates, most_tokens)
        else:
            work = (
                NO_WORK if now < self._rest_until else self._without_chat(candidates, most_tokens)
            )
        if work.chosen and self._is_overlong(work.chosen[0]):
            # A chat may arrive at any time, so such steps have to be too rare to meet many.
            seconds = work.seconds + self.costs.fixed
            self._long_prompt_at = now + seconds / max(self._bound.rarity(seconds), _LEAST_DUTY)
        return work

    def running_limits(self, now: float, chat: StepLoad, request: StepLoad) -> tuple[float, float]:
        """For an engine on which no request may sit a step out. `request` is one's part of a step.

        Returns how many batch requests may go on running, and up to how many more may start.
        """
        mode, costs = self._mode(now, chat), self.costs
        if mode is Mode.NO_CHAT:
            return inf, inf
        if mode >= Mode.CHAT_OVER_BOUND:
            return 0, 0
        seconds = self._share_seconds(self._least_step(chat) * self._chat_bias)
        each = costs.decode * request.decode_tokens + costs.context * request.context_tokens
        fitting = max(0.0, seconds - costs.batching / max(1.0, chat.decode_tokens)) / each
        starting = min(fitting, max(1.0, _DECODE_SHARE * fitting))
        # More would run between chats, but the next chat would throw their KV away.
        return (fitting, starting) if mode is Mode.BESIDE_CHAT else (inf, max(1.0, starting))

    @property
    def steps_singly(self) -> bool:
        """Whether the next step should wait for the one in flight, or a chat would meet both."""
        return self.mode is Mode.BETWEEN_CHATS and not self._timer

    def step_began(
        self, now: float, chat: StepLoad, batch: StepLoad, batch_requests: int, overlapped: bool
    ) -> None:
        """Tell of each step that is not empty, with what the engine really put in it."""
        self._in_flight.append(_Begun(now, chat, batch, overlapped, self._paid_seconds))
        self._paid_seconds, self._running = 0.0, batch_requests
        if batch.decode_tokens:
            self._context = batch.context_tokens / batch.decode_tokens
        served = self._served
        while served and served[-1][1] <= batch_requests:
            served.pop()
        served.append((now, batch_requests))

    def step_ended(self, now: float) -> None:
        at, chat, batch, overlapped, paid = self._in_flight.popleft()
        costs = self.costs
        # Steps in flight overlap, so each is charged from the end of the one before.
        seconds = max(now - max(at, self._timer.last_step.ended_at), 1e-6)
        least, batch_seconds = 0.0, seconds
        # The step after batch work is slower too, as the model runner drops those requests. Taken
        # for chat alone, it would make batch work look cheaper than it is.
        follows_batch = self._last_had_batch and not (batch.tokens or chat.prefill_tokens)
        self._last_had_batch = batch.tokens > 0
        if chat.tokens:
            alone = costs.step(chat, overlapped)
            least = self._least_step(chat) * self._chat_bias
            disturbed = batch.tokens or follows_batch
            batch_seconds = seconds - alone * self._chat_bias if disturbed else 0.0
            if not disturbed and not chat.prefill_tokens:
                self._chat_bias += (min(seconds / alone, 1.25) - self._chat_bias) / 16
            expected = least + costs.step(batch) - costs.fixed
            self._credit_seconds += paid - min(batch_seconds, _STALL * expected)
        elif self.mode is Mode.BETWEEN_CHATS and seconds > 1.5 * self._bound.idle_step_seconds:
            # A step that could not be cut, or held an image, has to be too rare to meet many chats.
            duty = max(self._bound.duty(seconds), _LEAST_DUTY)
            rest = min(seconds, _STALL * costs.step(batch)) * (1 / duty - 1)
            # A rest that running requests do not let the engine take is owed.
            self._rest_until = max(now, self._rest_until + seconds) + rest
        self._timer.stepped(
            EndedStep(now, seconds, batch_seconds, least, chat.tokens > 0, chat.prefill_tokens)
        )
        if not follows_batch:
            costs.observe(chat.plus(batch), overlapped, seconds)

    def report(self, now: float, batch_requests: int, schedules: int) -> PluginReport:
        served = self._served
        while served and served[0][0] < now - _SERVED_SECONDS:
            served.popleft()
        self._refresh_if_due(now)
        gauges = {name: value or 0 for name, value in asdict(self.settings).items()} | {
            "active": 1,
            "mode": int(self._mode(now, StepLoad(len(self._timer)))),
            "chat_requests": len(self._timer),
            "batch_requests": batch_requests,
            "batch_running": min(self._running, batch_requests),
            "batch_served": served[0][1] if served else 0,
            "schedules": schedules,
            "step_seconds": self.costs.fixed,
            "prompt_token_seconds": self.costs.prefill,
            "output_token_seconds": self.costs.decode + self.costs.context * self._context,
        }
        latencies = {
            name: [seconds.popleft() for _ in range(len(seconds))]
            for name, seconds in self._unreported.items()
        }
        return PluginReport(gauges, latencies)

    def _mode(self, now: float, chat: StepLoad) -> Mode:
        if 0 <= now - self._hold_from < self.settings.hold_seconds:
            return Mode.CONTROL_WINDOW
        if not chat.tokens and now - self._chat_seen_at >= self._gone_after_seconds:
            return Mode.NO_CHAT
        if self._bound.broken:
            return Mode.CHAT_OVER_BOUND
        return Mode.BESIDE_CHAT if chat.tokens else Mode.BETWEEN_CHATS

    def _is_overlong(self, candidate: BatchCandidate) -> bool:
        """Whether even the least piece of a prompt is too long for an arriving chat."""
        longest = max(self._bound.idle_step_seconds, _SHORTEST_IDLE_STEP * self.costs.fixed)
        seconds = self.costs.fixed + self.costs.prefill * candidate.least_tokens
        return not candidate.decodes and candidate.least_tokens > 1 and seconds > longest

    def _without_chat(self, candidates: Iterable[BatchCandidate], most_tokens: int) -> Packing:
        if self._plans % (4 * _BASELINE_PERIOD) == 1:
            candidates, most_tokens = islice(candidates, 1), 1
        seconds = self._idle_step_seconds() - self.costs.step(NOTHING, not self.steps_singly)
        return pack(candidates, seconds, self.costs, NOTHING, most_tokens)

    def _beside_chat(
        self, chat: StepLoad, candidates: Iterable[BatchCandidate], most_tokens: int
    ) -> Packing:
        costs, bound = self.costs, self._bound
        least = self._least_step(chat) * self._chat_bias
        # A chat that arrives now can wait for two steps, and should wait no longer than when idle.
        longest = min(bound.idle_step_seconds / 2, _FULL_STEP * costs.fixed)
        share = min(self._share_seconds(least), longest)
        credit = self._credit_seconds = self._credit_seconds + share
        # Joining a step costs something of its own, and so does any prefill. So both are done in
        # turns that are long enough to be worth it, though never longer than a step.
        turn, chunk = (
            min(cost / _OVERHEAD_SHARE, least, longest)
            for cost in (costs.batching / chat.tokens, costs.mixing)
        )
        most = max(turn, chunk) + 1.25 * share
        work = pack(candidates, min(credit, most), costs, chat, most_tokens, chunk)
        # Credit is kept only for the next turn, or it would come out as a burst.
        self._credit_seconds = min(credit, max(most, work.seconds) + 3 * share)
        if self._plans % _BASELINE_PERIOD < _BASELINE_STEPS or credit < max(work.seconds, turn):
            return NO_WORK
        self._credit_seconds -= work.seconds
        self._paid_seconds = work.seconds
        return work

    def _share_seconds(self, step_seconds: float) -> float:
        return max(0.0, self._bound.stretch * step_seconds - _OWN_SECONDS)

    def _least_step(self, chat: StepLoad) -> float:
        context = chat.context_tokens / max(1.0, chat.decode_tokens)
        return self.costs.fixed + self.costs.decode + self.costs.context * context

    def _idle_step_seconds(self) -> float:
        fixed = self.costs.step(NOTHING, not self.steps_singly)
        if self.mode is Mode.NO_CHAT:
            # An absolute bound holds for the first chat too, which can wait for two steps.
            longest = min(_FULL_STEP * fixed, (self.settings.ttft_seconds or inf) / 3)
        else:
            longest = min(_LONGEST_IDLE_STEP * fixed, self._bound.idle_step_seconds)
        return max(longest, _SHORTEST_IDLE_STEP * fixed)

    def _timed(
        self, now: float, latency: str, samples: deque[ChatLatency], sample: ChatLatency
    ) -> None:
        samples.append(sample)
        self._unreported[latency].append(sample.seconds)
        # Each of the first few chats changes the picture.
        self._refresh_at = min(self._refresh_at, now + _REFRESH_SECONDS * (len(samples) > 8))

    def _refresh_if_due(self, now: float) -> None:
        if now < self._refresh_at:
            return
        self._refresh_at = inf
        self._bound.refresh(self.settings)
        absences = sorted(self._absences, reverse=True)
        usual = absences[int(_RARE_SHARE * len(absences))]
        self._gone_after_seconds = min(
            max(2 * usual, _LEAST_ABSENCE_SECONDS), _LONGEST_ABSENCE_SECONDS
        )
