"""Pacing that stops in control windows, and spends the allowance that they lead to."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from math import inf
from typing import Any

from app.backends.pacing import PacingStatus, Reason, Sight
from app.contract.policy import Policy
from app.experiment.blocks import Block, Timed, TimedBy, window_for
from app.gateway.signals import ChatAnswered, ChatArrived, ChatEvent
from workers.experiment.allowance import Allowance
from workers.experiment.clocks import CELL_S, EngineClock
from workers.governor.limiter import Average
from workers.governor.signals import EngineSample, Load
from workers.governor.work import Action, Close, Ending, Work
from workers.pacing import Pacing

# A block is drawn this long before it starts, so that the plugin can be told of it.
_NOTICE_S = 3.0
# Chat has gone, or a clock has stopped, when it has timed nothing for this long.
_SILENCE_S = 300.0
# The lengths of chats and of answers are means over this long, and count up to these.
_MEMORY_S, _LONGEST_CHAT_S, _LONGEST_ANSWER_S = 300.0, 30.0, 120.0
# Most chats, and most answers, have ended after so many times the mean.
_TAIL = 1.5
# The engine's clocks place a chat only to within this time.
_BLUR_S = 0.5
# Chat beside batch work is compared only while there is work for this share of the time.
_BUSY_SHARE, _BUSY_MEMORY_S = 0.75, 10.0
_MOST_OPEN_CHATS = 100_000
# This many changes of the bound are a week of a timetable with two periods a day.
_KEPT_ALLOWANCES = 28


class Switchback(Pacing):
    def __init__(
        self,
        policy: Policy,
        learned: dict[str, Any] | None = None,
        age: float = inf,
        *,
        blocks: Iterable[Block] = (),
        unix_offset: float = 0.0,
        signs_settings: bool = False,
    ) -> None:
        """`blocks` are those since `allowance_since`. `unix_offset` turns `now` into Unix time."""
        super().__init__(policy, learned, age)
        learned = learned or {}
        since = learned.get("allowance_since", 0.0)
        self.allowance = Allowance(learned.get("allowance", 1.0), since, blocks)
        self.proving = self.has_own_chats = False
        self.finished: list[Block] = []
        self.timed: deque[Timed] = deque(maxlen=_MOST_OPEN_CHATS)
        """These two are for the caller to save and clear."""
        self._measured_under = learned.get("allowance_under")
        self._earlier: list[tuple[Any, float]] = learned.get("earlier_allowances", [])
        """The allowance that each other bound had come to, since a timetable brings them back."""
        self._contract, self._offset, self._signs = policy, unix_offset, signs_settings
        self._blocks: list[Block] = []
        self._heard_at: dict[TimedBy, float] = {}
        self._engine, self._arrived_at = EngineClock(), dict[str, float]()
        self._sent_at: dict[Work, float] = {}
        self._chat_s, self._answer_s = Average(_MEMORY_S), Average(_MEMORY_S)
        self._busy, self._limited = Average(_BUSY_MEMORY_S), Average(_BUSY_MEMORY_S)
        self._now, self._busy_since, self._in_control = inf, inf, False
        self._chats_ended = self._chat_seconds = 0.0
        self._apply(-inf)

    def follow(self, policy: Policy) -> None:
        self._contract = policy
        super().follow(replace(policy, allowance=self.policy.allowance, hold=self.policy.hold))

    def learned(self) -> dict[str, Any]:
        allowance = {"allowance": self.allowance.value, "allowance_since": self.allowance.since}
        others = {"allowance_under": self._measured_under, "earlier_allowances": self._earlier}
        return super().learned() | allowance | others

    def status(self) -> PacingStatus:
        status = replace(super().status(), allowance=self.policy.allowance)
        if status.sight is Sight.METRICS and self._clock(self._now) is TimedBy.GATEWAY:
            status = replace(status, sight=Sight.GATEWAY)
        return replace(status, reason=Reason.CONTROL_WINDOW) if self._in_control else status

    @property
    def poll_interval(self) -> float:
        # On a small host our readings are a part of the harm, so they slow to an idle service's.
        is_drained = self._in_control and not self._sent_at
        return max(super().poll_interval, CELL_S * is_drained)

    def saw_metrics(
        self, now: float, sample: EngineSample | None, asked_at: float, load: Load | None = None
    ) -> None:
        super().saw_metrics(now, sample, asked_at, load)
        if sample:
            for clock, timed in self._engine.read(now, asked_at, sample, self._chat_s.mean(now)):
                self.saw_timing(now, clock, timed)
        if self.timed_outside:
            # These are only some of the chats, so they are no part of chat's history.
            self._count(now, TimedBy.METRICS, self.timed_outside)

    def saw_chat(self, now: float, event: ChatEvent, clock: TimedBy = TimedBy.GATEWAY) -> None:
        if clock is TimedBy.GATEWAY:
            super().saw_chat(now, event)
        if isinstance(event, ChatArrived):
            if len(self._arrived_at) >= _MOST_OPEN_CHATS:
                self._arrived_at.clear()
            self._arrived_at[event.id] = now
        elif isinstance(event, ChatAnswered):
            self.saw_timing(now, clock, Timed(now - event.ttft, "ttft", event.ttft))
        elif (arrived_at := self._arrived_at.pop(event.id, None)) is not None and event.tpot:
            self._chat_s.add(now, now - arrived_at, 1)
            self.saw_timing(now, clock, Timed(arrived_at, "tpot", event.tpot))

    def saw_timing(self, now: float, clock: TimedBy, timed: Timed) -> None:
        self._count(now, clock, timed)
        if timed.seconds > 0 and clock is self._clock(now):
            self.timed.append(timed)
            if timed.latency == "tpot" and self._blocks and self.allowance.is_alarmed_by(timed):
                self._drop_long_blocks(now)

    def ended(
        self, now: float, work: Work, ending: Ending, prompt: int = 0, output: int = 0
    ) -> None:
        super().ended(now, work, ending, prompt, output)
        sent_at = self._sent_at.pop(work, None)
        self._engine.ours_ended(now, work.sequences * (ending is Ending.DONE))
        if sent_at is not None and ending is Ending.DONE:
            # A full engine answers slowly, but is quick again as soon as it begins to drain.
            if self.by_plugin or not self.chat_gone:
                self._answer_s.add(now, now - sent_at, 1)
            for block in self._blocks:
                block.answered(now + self._offset, prompt, output)

    def decide(self, now: float, waiting: Iterable[Work]) -> list[Action]:
        moment = now + self._offset
        self._observe(now)
        self._turn_blocks(now)
        block = next((b for b in self._blocks if b.into_control(moment) is not None), None)
        self._in_control = block is not None
        actions = super().decide(now, () if block else waiting)
        if block and self._sent_at and not self.plugin_holds:
            into_s = moment - block.control_from
            if into_s > block.settle_seconds - block.guard_seconds / 2:
                actions += self.close_all(now)
            if into_s > block.settle_seconds and super().status().open_sequences:
                # Something runs on that may not be closed, so this window is no control.
                self._blocks.remove(block)
        for action in actions:
            if isinstance(action, Close):
                self._engine.ours_ended(now, 0)
                self._sent_at.pop(action.work, None)
            else:
                self._sent_at[action.work] = now
        return actions

    def _count(self, now: float, clock: TimedBy, timed: Timed) -> None:
        self._heard_at[clock] = now
        for block in self._blocks:
            if block.clock is clock and timed.seconds > 0:
                block.add(timed._replace(arrived_at=timed.arrived_at + self._offset))

    def _observe(self, now: float) -> None:
        elapsed_s, self._now = min(max(0.0, now - self._now), 1.0), now
        status = super().status()
        self._chat_seconds += elapsed_s * status.chat_sequences
        ended = self._engine.chats_ended - self._chats_ended
        if (ended >= 1 and not status.chat_sequences) or ended >= 10:
            # This is Little's law, for the clocks that do not say when a chat came.
            self._chat_s.add(now, self._chat_seconds, ended)
            self._chats_ended, self._chat_seconds = self._engine.chats_ended, 0.0
        if self._in_control:
            return
        is_limited = status.reason is not Reason.NO_WORK
        self._limited.add(now, elapsed_s * is_limited, elapsed_s)
        self._busy.add(now, elapsed_s * bool(is_limited or status.open_sequences), elapsed_s)
        if self._busy.mean(now) < _BUSY_SHARE:
            self._busy_since = inf
            self._blocks = [block for block in self._blocks if block.end < now + self._offset]
        else:
            self._busy_since = min(self._busy_since, now)

    def _turn_blocks(self, now: float) -> None:
        moment, bounds, allowance = now + self._offset, self._contract.bounds, self.allowance
        if self._busy_since < now - _BUSY_MEMORY_S:
            under = [*bounds, self.by_plugin]
            if self._measured_under not in (None, under):
                had = (value for then, value in self._earlier if then == under)
                value = next(had, min(allowance.value, 1.0))
                latest = self._measured_under, allowance.value
                self._earlier = [latest, *self._earlier][:_KEPT_ALLOWANCES]
                allowance.restart(moment, value)
            self._measured_under = under
        # Its last chats are waited for.
        if self._blocks and moment > self._blocks[0].end + self._blocks[0].guard_seconds:
            block, before = self._blocks.pop(0), allowance.value
            block.saturated = self._limited.mean(now) > 0.5
            self.finished.append(block)
            allowance.add(moment, block)
            if allowance.value < before:
                self._drop_long_blocks(now)
        if self.proving:
            self._drop_long_blocks(now)
        clock = self._clock(now)
        has_work = self._busy_since < now - _BUSY_MEMORY_S * (not self.proving)
        free_at = max([moment + _NOTICE_S - 1, *(block.end for block in self._blocks)])
        if has_work and (clock or self.proving) and free_at < moment + _NOTICE_S:
            self._blocks.append(block := self._draw(now, free_at))
            block.clock, block.bounds = clock or TimedBy.METRICS, bounds
        self._apply(moment)

    def _draw(self, now: float, free_at: float) -> Block:
        guard_s = _TAIL * min(self._chat_s.mean(now), _LONGEST_CHAT_S) + _BLUR_S
        answer_s = self._answer_s.mean(now) or min(now - self._busy_since, _BUSY_MEMORY_S)
        drain_s = 0.0 if self._tells_plugin else _TAIL * min(answer_s, _LONGEST_ANSWER_S)
        settle_s = drain_s + guard_s / 2 + _BLUR_S
        window_s = window_for(settle_s + guard_s)
        # Each change of length leaves a gap, so the last one stays for as long as it will do.
        last_s = self._blocks[-1].window_seconds if self._blocks else window_s
        window_s = last_s if 1.5 * (settle_s + guard_s) < last_s <= 2 * window_s else window_s
        windows = 2 if self.proving else self.allowance.windows()
        return Block.after(free_at, window_s, windows, settle_s, guard_s)

    def _drop_long_blocks(self, now: float) -> None:
        moment = now + self._offset
        self._blocks = [b for b in self._blocks if b.windows == 2 or b.end < moment]

    def _clock(self, now: float) -> TimedBy | None:
        running = (clock for clock in TimedBy if now - self._heard_at.get(clock, -inf) < _SILENCE_S)
        others = (clock for clock in running if clock is not TimedBy.CLIENT)
        return TimedBy.CLIENT if self.has_own_chats else next(others, None)

    @property
    def _tells_plugin(self) -> bool:
        self._signs = self._signs and not (self.by_plugin and self.settings_refused)
        return self._signs and self.by_plugin

    def _apply(self, moment: float) -> None:
        """The plugin knows of one hold at a time. Two control windows in a row make one."""
        spans = [(b.control_from, b.control_from + b.window_seconds) for b in self._blocks]
        if len(spans) > 1 and spans[-2][1] == spans[-1][0]:
            spans[-2:] = [(spans[-2][0], spans[-1][1])]
        # One that has ended is left as it is, which saves telling the plugin.
        last = self.policy.hold
        coming = next((s for s in spans if s[1] > moment), last if last[1] <= moment else (0, 0))
        if coming[1] == last[1] and last[0] < coming[0]:
            coming = last
        hold, allowance = coming if self._tells_plugin else (0, 0), self.allowance.value
        if self.by_plugin and not self._tells_plugin:
            allowance = min(allowance, 1.0)
        if (allowance, hold) != (self.policy.allowance, last):
            super().follow(replace(self._contract, allowance=allowance, hold=hold))
