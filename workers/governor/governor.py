"""Pace an engine from outside: start and close requests so that the limiter's limit is met."""

from collections.abc import Iterable
from math import ceil, inf
from typing import NamedTuple

from app.backends.pacing import PacingStatus, Reason
from workers.governor.backoff import Backoff
from workers.governor.limiter import Limiter
from workers.governor.observer import Observer
from workers.governor.reserves import Reserves
from workers.governor.signals import EngineSample, Load
from workers.governor.work import MOST_RESTARTS, Action, Close, Ending, Start, Work

# The limit wavers with the fit, and so small an excess is not worth the tokens that closing loses.
_EXCESS = 1.25
# Below this limit one request alone slows a chat too much, so work runs in the gaps between chats.
_GAPS_ONLY = 0.5
# One decision passes over at most so many requests, which bounds its time.
_LOOK_AHEAD = 64
# These say that one request has to wait, while a smaller or another one might go.
_MAY_PASS = (Reason.LONG_PROMPT, Reason.KV_RESERVE, Reason.ADAPTER_RESERVE, Reason.RESTARTED)


class Sent(NamedTuple):
    """When a request was sent, and the governor's two running sums then."""

    at: float
    prompt_tokens: float
    request_seconds: float


class Governor:
    # A chat must be noticed within a few steps, and each reading takes time from its API server.
    poll_interval = 0.05

    def __init__(self, limiter: Limiter, reserves: Reserves) -> None:
        self.limiter, self.reserves, self.observer = limiter, reserves, Observer(limiter)
        self.open: dict[Work, Sent] = {}
        self._sequences = self._pinned = self._closings = self._passed = 0
        self._prompt_tokens = self._request_seconds = self._overdrawn_s = 0.0
        self._backoff, self._window, self._most_timed = Backoff(), 2, 1
        self._now, self._reason = inf, Reason.CHAT_POSSIBLE
        self._last_timed: Sent | None = None

    def read(
        self, now: float, asked_at: float, sample: EngineSample | None, load: Load | None
    ) -> None:
        self.observer.read(now, asked_at, sample, load, self._sequences)
        seen = self.observer.load
        self.reserves.read(now, sample, seen, self.limiter.chat_gone)
        # As in TCP's slow start, more is sent only once the engine has taken what it was sent.
        if seen.waiting:
            self._window = max(1, self._sequences - seen.waiting + 1)
        else:
            self._window = max(self._window, 2 * min(seen.requests, self._sequences))

    def ended(self, now: float, work: Work, ending: Ending, prompt: int, output: int) -> None:
        if work not in self.open:
            return
        self._advance(now)
        if ending is Ending.OVERLOADED:
            self._backoff.refused(now, self.open[work].at, self._sequences)
        elif ending is Ending.DONE:
            self._backoff.accepted(work.sequences, self._sequences)
            self._window += work.sequences * (self._window < 2 * self._sequences)
            self._most_timed = max(self._most_timed, self._sequences)
            self._learn(now, work, prompt or work.prompt_tokens, output)
        self._forget(now, work, answered=ending is Ending.DONE)

    def decide(self, now: float, waiting: Iterable[Work]) -> list[Action]:
        self._advance(now)
        self.limiter.update(now, self.observer.sees_chat(now), self._most_timed)
        if closed := [self._close(now, work) for work in self._excess()]:
            self._reason = self._limit_reason
            return [*closed]
        actions: list[Action] = []
        self._reason, self._passed = Reason.NO_WORK, 0
        sent = Sent(now, self._prompt_tokens, self._request_seconds)
        for work in waiting:
            reason = self._refusal(now, work)
            if reason is None:
                actions.append(self._start(sent, work, is_first=not actions))
                continue
            self._reason = reason
            if self._lacks_room(work) and (others := self._to_close(work.precedence + 1)):
                return [*actions, self._close(now, others[0])]
            if not self._may_pass(now, work, reason):
                break
            self._passed += 1
        return actions

    def close_all(self, now: float) -> list[Action]:
        return [self._close(now, work) for work in list(self.open) if not work.outlasts_control]

    @property
    def claim_size(self) -> int:
        return 16 + self._passed + ceil(min(self.limiter.limit, self._window) / 2)

    def status(self) -> PacingStatus:
        limit = min(self._limit, self._window, self._backoff.limit)
        sight, chats = self.observer.sight(self._now), self.observer.presence.chats
        return PacingStatus(
            self._reason, sight, self._sequences, ceil(limit), chats, self._closings
        )

    @property
    def _limit(self) -> float:
        policy, observer = self.limiter.policy, self.observer
        slots = self.reserves.batch_slots(policy, observer.presence.chats)
        return min(self._stated_limit or self.limiter.limit, slots)

    @property
    def _stated_limit(self) -> int | None:
        return None if self.observer.counts_steps(self._now) else self.limiter.policy.open_requests

    @property
    def _limit_reason(self) -> Reason:
        if self._limit < (self._stated_limit or self.limiter.limit):
            return Reason.ENGINE_FULL
        if self._stated_limit:
            return Reason.STATED_LIMIT
        gives_way = self.limiter.reason is Reason.PACING and self.observer.presence.chats
        return Reason.CHAT_ACTIVE if gives_way else self.limiter.reason

    def _lacks_room(self, work: Work) -> bool:
        return bool(self.open) and self._sequences + work.sequences > ceil(min(self._limit, 1e9))

    def _refusal(self, now: float, work: Work) -> Reason | None:
        limiter, observer, limit = self.limiter, self.observer, self._limit
        if observer.is_stale(now):
            return Reason.STALE_METRICS
        if self._backoff.blocks(now, self._sequences):
            return Reason.OVERLOADED
        if not limit or self._lacks_room(work):
            return self._limit_reason
        if self._stated_limit:
            return None
        if self._sequences >= limiter.starts_up_to:
            return self._limit_reason
        if observer.may_hide_chat(now) or (self.open and self._sequences >= self._window):
            return Reason.ENGINE_FULL if observer.load.waiting else Reason.GROWING
        if reason := self.reserves.blocks(work, self.open):
            return reason
        if now < limiter.cache_free_at:
            return Reason.CHAT_PREFIXES
        tokens = limiter.fit.corrected(work.prompt_tokens - work.shared_tokens)
        is_long = limiter.is_long(tokens) and not limiter.chat_gone
        awaits_gap = observer.presence.chats and not self._has_waited(now, work)
        if limiter.delays(now, tokens) or (is_long and awaits_gap):
            return Reason.LONG_PROMPT if is_long else self._limit_reason
        if work.is_pinned and limiter.limit < inf and self._pinned >= max(1, limiter.gentle):
            return Reason.RESTARTED
        # The fraction of a limit is a place that rests between requests.
        in_gap = limit < _GAPS_ONLY and not (observer.presence.chats or work.is_pinned)
        rests = self._overdrawn_s and not (in_gap and observer.sees_chat(now))
        if rests and self._sequences + 1 > limit and work.decodes:
            return Reason.RESTARTED if work.is_pinned else self._limit_reason
        return None

    def _may_pass(self, now: float, work: Work, reason: Reason) -> bool:
        if work.first_passed_over is None:
            work.first_passed_over = now
        # Only the KV cache frees up sooner if the others wait too.
        needs_others_to_wait = reason is Reason.KV_RESERVE and self._has_waited(now, work)
        allowed = self.limiter.policy.passing_seconds > 0 and self._passed < _LOOK_AHEAD
        return allowed and reason in _MAY_PASS and not needs_others_to_wait

    def _has_waited(self, now: float, work: Work) -> bool:
        since = now if work.first_passed_over is None else work.first_passed_over
        return now - since >= self.limiter.policy.passing_seconds

    def _excess(self) -> list[Work]:
        """The youngest requests beyond the limit, and those that hold what chat needs."""
        limit, chats = self._limit, self.observer.presence.chats
        keep = 0 if not limit or (limit < _GAPS_ONLY and chats) else ceil(min(limit, 1e9))
        slots = self.reserves.batch_slots(self.limiter.policy, chats)
        too_many = self._sequences > min(_EXCESS * keep, slots if chats else inf)
        if not self._stated_limit:
            keep = min(keep, ceil(min(self.limiter.starts_up_to, 1e9)))
        sequences = self._sequences - keep if too_many else 0
        sequences = max(sequences, ceil(self.reserves.take_kv_excess() * self._sequences))
        adapter, chosen = self.reserves.adapter_wanted(self.open), []
        for work in self._to_close(-inf) if sequences or adapter else ():
            if sequences > 0 or (adapter and work.adapter == adapter):
                chosen.append(work)
                sequences -= work.sequences
        return chosen

    def _to_close(self, least_precedence: float) -> list[Work]:
        """The least urgent come first, and among them the youngest, which lose least."""
        found = (w for w in reversed(self.open) if w.precedence >= least_precedence)
        return sorted((w for w in found if not w.is_pinned), key=lambda w: -w.precedence)

    def _start(self, sent: Sent, work: Work, is_first: bool) -> Start:
        limiter, observer, now = self.limiter, self.observer, sent.at
        if self._limit < _GAPS_ONLY and (observer.presence.chats or not observer.sees_chat(now)):
            # It has paid for its time beside chat by the rest before it.
            work.restarts = MOST_RESTARTS
        self.open[work] = sent
        work.first_passed_over, tokens = None, work.prompt_tokens - work.shared_tokens
        self._prompt_tokens += tokens
        self._sequences += work.sequences
        self._pinned += work.sequences * work.is_pinned
        # A request of one step makes an idle engine step, and a chat that arrives waits for that.
        own_step = is_first and not (work.decodes or observer.presence.chats)
        limiter.started(now, limiter.fit.corrected(tokens), own_step, self.reserves.cache_tokens)
        observer.sent(work.sequences)
        self.reserves.started(work)
        return Start(work)

    def _close(self, now: float, work: Work) -> Close:
        self._forget(now, work, answered=False)
        work.restarts += 1
        self._closings += 1
        return Close(work)

    def _forget(self, now: float, work: Work, answered: bool) -> None:
        self.observer.ended(now, work.sequences, self._sequences, answered)
        del self.open[work]
        self._sequences -= work.sequences
        self._pinned -= work.sequences * work.is_pinned
        self.reserves.ended(work)

    def _advance(self, now: float) -> None:
        elapsed_s, self._now = max(0.0, now - self._now), now
        self._request_seconds += elapsed_s * (self._sequences + self.observer.presence.chats)
        limit = self.limiter.limit
        is_taken = self._pinned > 0 if limit < _GAPS_ONLY else self._sequences > limit
        if self.limiter.chat_gone:
            self._overdrawn_s = 0.0
        else:
            overdrawn_s = self._overdrawn_s + elapsed_s * (is_taken - self.limiter.duty_cycle)
            self._overdrawn_s = max(0.0, overdrawn_s)

    def _learn(self, now: float, work: Work, prompt: int, output: int) -> None:
        fit, sent, each = self.limiter.fit, self.open[work], work.sequences
        estimated = (work.prompt_tokens - work.shared_tokens) / each
        fit.answered(estimated, estimated * prompt / work.prompt_tokens, output / each)
        # Those that were sent together ran together, and say the same.
        if sent is self._last_timed:
            return
        if work.decodes and self.observer.counts_steps(now):
            return
        self._last_timed = sent
        # Each token of the answer was a step, shared with all that was open meanwhile.
        steps, seconds = max(1.0, output / each), max(now - sent.at, 1e-6)
        sequences = (self._request_seconds - sent.request_seconds) / seconds
        prompts = fit.corrected(self._prompt_tokens - sent.prompt_tokens)
        is_blind = not self.observer.sees_chat(now)
        fit.add(seconds, steps, prompts, sequences * output / each, may_hide_chat=is_blind)
        if steps > 1:
            self.limiter.saw_tokens(now, seconds, steps)
