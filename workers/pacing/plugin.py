"""The governor for an engine that has the plugin. The engine paces, so this keeps it supplied.

It holds only a short queue inside the engine, so that the dispatcher's order of classes, tenants
and batches still decides what runs next.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import takewhile

from app.backends.pacing import PacingStatus, Reason, Sight
from app.contract.policy import Policy
from slackwater_vllm.report import Mode
from workers.governor.backoff import Backoff
from workers.governor.signals import EngineSample, Load, PluginSample
from workers.governor.work import Action, Close, Ending, Start, Work

# So many more sequences than the engine serves wait inside it: a share of those, and at least 8.
_QUEUE_SHARE, _LEAST_QUEUE = 0.5, 8
# Each request is parsed and tokenized in the API server, which chat goes through too.
_MOST_AT_ONCE_NEAR_CHAT = 4
# A reading is needed only to size the supply, and sooner while the engine takes all that it gets.
_POLL_SECONDS, _GROWING_POLL_SECONDS = 1.0, 0.3
# A request is reported within so long, and those that are not yet get this share of a queue limit.
_REPORT_SECONDS, _QUEUE_LIMIT_SHARE = 0.25, 0.25
_REASONS = {
    Mode.NO_CHAT: Reason.ENGINE_FULL,
    Mode.BETWEEN_CHATS: Reason.PACING,
    Mode.BESIDE_CHAT: Reason.CHAT_ACTIVE,
    Mode.CHAT_OVER_BOUND: Reason.CHAT_OVER_BOUND,
    Mode.CONTROL_WINDOW: Reason.PACING,
}


class PluginGovernor:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.plugin = PluginSample()
        self.replicas = 1
        self._open: dict[Work, tuple[float, int]] = {}
        """When each was sent, and its precedence then."""
        self._sequences: Counter[int] = Counter()
        """Those that are open, by precedence."""
        self._limit = _LEAST_QUEUE
        self._backoff = Backoff()
        self._reason = Reason.GROWING

    @property
    def is_configured(self) -> bool:
        """Whether the plugin paces by this contract, on every rank."""
        return self.plugin.active is True and self.plugin.settings == self.policy.plugin_settings

    @property
    def keeps_bound(self) -> bool:
        """Whether it paces at least as strictly as this contract asks, as its defaults may."""
        has, wanted = self.plugin.settings, self.policy.plugin_settings
        return bool(self.plugin.active and has and wanted and has.protects_like(wanted))

    def saw_metrics(self, sample: EngineSample, plugin: PluginSample, load: Load | None) -> None:
        self.plugin = plugin
        self.replicas = max(len(sample.by_replica), load.replicas if load else 1)
        # A page is that of one replica, and the others are taken to be like it.
        served, inside = self.replicas * plugin.batch_served, self.replicas * plugin.batch_requests
        # Where a request takes a single step, most of the open ones are on their way there or back.
        in_transit = min(max(self._sequences.total() - inside, 0), 2 * served)
        queue = served if self._takes_all else int(_QUEUE_SHARE * served)
        self._limit = served + max(_LEAST_QUEUE * self.replicas, queue) + in_transit
        if load and (lacking := load.lacking(plugin.batch_served + _LEAST_QUEUE)):
            # This goes by the router's count and not ours, since some policies count nothing.
            self._limit = max(self._limit, min(load.requests, self._sequences.total()) + lacking)

    def ended(self, now: float, work: Work, ending: Ending) -> None:
        if work not in self._open:
            return
        sent_at, precedence = self._open.pop(work)
        if ending is Ending.OVERLOADED:
            self._backoff.refused(now, sent_at, self._sequences.total())
        elif ending is Ending.DONE:
            self._backoff.accepted(work.sequences, self._sequences.total())
        self._sequences[precedence] -= work.sequences

    def decide(self, now: float, waiting: Iterable[Work]) -> list[Action]:
        actions: list[Action] = []
        self._reason = Reason.NO_WORK
        for work in waiting:
            if reason := self._refusal(now, work, len(actions)):
                self._reason = reason
                break
            self._open[work] = now, work.precedence
            self._sequences[work.precedence] += work.sequences
            actions.append(Start(work))
        if self.plugin.mode is Mode.CHAT_OVER_BOUND and self._open:
            self._reason = Reason.CHAT_OVER_BOUND
        return actions

    def close_all(self, now: float) -> list[Action]:
        closed = [work for work in self._open if not work.outlasts_control]
        for work in closed:
            work.restarts += 1
            self.ended(now, work, Ending.DROPPED)
        return [Close(work) for work in closed]

    def withheld(self) -> list[Work]:
        """The open requests that the last step left out, as far as its count can tell."""
        others = max(0, self.plugin.batch_requests - self._sequences.total())
        room, held = self.replicas * self.plugin.batch_running - others, []
        for work in sorted(self._open, key=lambda work: work.priority):
            if room <= 0:
                held.append(work)
            room -= work.sequences
        return held

    @property
    def poll_interval(self) -> float:
        growing = self._reason is Reason.GROWING
        return _GROWING_POLL_SECONDS if growing else _POLL_SECONDS

    @property
    def chat_gone(self) -> bool:
        return self.plugin.mode is Mode.NO_CHAT

    @property
    def claim_size(self) -> int:
        return max(2 * _LEAST_QUEUE, self._limit // 2)

    def status(self) -> PacingStatus:
        return PacingStatus(
            reason=self._reason,
            sight=Sight.PLUGIN,
            open_sequences=self._sequences.total(),
            limit=int(min(self._limit, self._backoff.limit)),
            chat_sequences=self.plugin.chat_requests,
            pauses=0,
        )

    def _refusal(self, now: float, work: Work, sent: int) -> Reason | None:
        plugin = self.plugin
        if not self.keeps_bound or self._crowds_queue(now, work):
            return Reason.GROWING
        if self._backoff.blocks(now, self._sequences.total()):
            return Reason.OVERLOADED
        if plugin.mode is Mode.CHAT_OVER_BOUND and self._open:
            # One request stays, so that the engine keeps stepping and says when that is over.
            return Reason.CHAT_OVER_BOUND
        if not work.keeps_priority and not all(w.keeps_priority for w in self._open):
            return Reason.PRIORITY_DROPPED
        if not self.chat_gone and sent >= _MOST_AT_ONCE_NEAR_CHAT:
            return _REASONS[plugin.mode]
        # The plugin puts this ahead of less urgent work, which therefore takes none of its room.
        ahead = sum(count for level, count in self._sequences.items() if level <= work.precedence)
        if ahead < self._limit:
            return None
        return Reason.GROWING if self._takes_all else _REASONS[plugin.mode]

    def _crowds_queue(self, now: float, work: Work) -> bool:
        """Until the plugin has reported a request, it counts against vLLM's limits for chat."""
        most_requests, most_tokens = self.plugin.max_queued_requests, self.plugin.max_queued_tokens
        if not (most_requests or most_tokens):
            return False
        latest = reversed(self._open.items())
        new = [
            sent for sent, _ in takewhile(lambda item: now - item[1][0] < _REPORT_SECONDS, latest)
        ]
        return bool(new) and (
            0 < most_requests * _QUEUE_LIMIT_SHARE < sum(w.sequences for w in (*new, work))
            or 0 < most_tokens * _QUEUE_LIMIT_SHARE < sum(w.prompt_tokens for w in (*new, work))
        )

    @property
    def _takes_all(self) -> bool:
        return self.chat_gone and self.plugin.batch_requests <= self.plugin.batch_served
