"""How many batch sequences may be open, and how soon the next prompt may follow.

1. Near chat, keep a gentle number open: as many as lengthen a step by what the bound allows.
2. Once chat has been away for longer than nearly all of its gaps, grow until the engine is full.
3. When chat returns, the limit is the gentle number again. When its latency rises, it is less.

Prompts are spaced so that they too take only their share of the time, and so that few chats wait
long behind one.
"""

from math import exp, inf, sqrt
from typing import Any

from app.backends.pacing import Reason
from app.contract.policy import Policy
from workers.governor.chat import Gaps
from workers.governor.costs import CostFit
from workers.governor.ttfts import Ttfts

# The mean step may grow by this part of the slack in the bound. A tail grows by more than a mean.
_SLACK_USED = 0.8
# A lone chat notices every step and prompt of ours, and one in a crowd does not. So this share of
# the limit starts where chats come alone, and all of it where each joins another.
_BESIDE_LONE_CHATS = 0.42
# So few chats may meet a full engine, or a long prompt, without moving the 95th percentile.
_EXPOSED, _MOST_EXPOSED = 0.03, 0.045
# Where one request is too many, its share of the time falls with up to so many more powers of the
# limit. On simulated engines that batch poorly, 2 only just keeps the bound.
_STEEPNESS = 3
# The length of a chat is a mean over this long.
_CHATS_S = 300.0
# Steps of these shares of an absolute bound keep the 95th percentile under it.
_OF_TPOT_BOUND, _OF_TTFT_BOUND = 0.8, 0.25
# A prompt is long if it holds the engine for more than so many steps. The second number holds
# where that is the usual length, so that a small error of the fit does not stop a whole batch.
_LONG_STEPS, _USUAL_LONG_STEPS, _USUAL = 16, 24, 1.5
# Unused time for prompts is saved up for this long, so that uneven lengths even out.
_SAVED_S = 0.5
# In a lull they may run this far ahead of their learned cost, in case that is too high.
_AHEAD = 1.2
# Chat's time per token is averaged over both times. It has risen if the first is so much higher.
_RECENT_S, _USUAL_S, _RISE = 2.0, 45.0, 1.5
# While it is high the limit halves in the first time, and then it recovers in the second.
_HALVING_S, _RECOVERY_S = 0.5, 3.0
# Below this the engine would only be woken now and then, for next to nothing.
_LEAST_BRAKE = 0.05
# While chat finds this share of its prompts cached, we fill the cache at most once in this time.
_CACHED_SHARE, _CACHE_TURNOVER_S = 0.25, 600.0
# In a lull that has time for one answer, we may lengthen a step by this share. It is the best
# value on traces of bursty chat, and anything from 0.75 to 1 does nearly as well.
_GROWTH = 0.9
# Until a request's cost is known, each second of the lull allows so many more.
_BLIND_GROWTH = 4.0


class Average:
    """A weighted mean that forgets over `memory_s`."""

    def __init__(self, memory_s: float) -> None:
        self._memory_s, self._at, self._sum, self._weight = memory_s, -inf, 0.0, 0.0

    def add(self, now: float, total: float, weight: float) -> None:
        kept, self._at = exp((self._at - now) / self._memory_s), now
        self._sum, self._weight = kept * self._sum + total, kept * self._weight + weight

    def mean(self, now: float) -> float:
        return self._sum / self._weight if self._weight and now - self._at < self._memory_s else 0.0


class Limiter:
    def __init__(self, policy: Policy, learned: dict[str, Any]) -> None:
        self.policy = policy
        self.gaps = Gaps(learned.get("gaps_s", ()), learned.get("quiet_s", 0.0))
        self.fit = CostFit(learned.get("cost_sums"))
        self.chat_ttft, self.chat_cached = Average(_RECENT_S), Average(_CACHE_TURNOVER_S)
        self.chat_seconds, self.chat_ttfts = Average(_CHATS_S), Ttfts()
        self._recent, self._usual = Average(_RECENT_S), Average(_USUAL_S)
        self._brake, self._updated_at = 1.0, inf
        self._next_at = self._next_long_at = self.cache_free_at = -inf
        self.gentle, self.limit, self.reason = 1.0, 1.0, Reason.CHAT_POSSIBLE
        self.chat_gone = False

    def learned(self) -> dict[str, Any]:
        gaps = {"gaps_s": list(self.gaps.gaps_s), "quiet_s": self.gaps.quiet_s}
        return gaps | {"cost_sums": self.fit.sums.tolist(), "step_costs": self.fit.costs}

    def saw_tokens(self, now: float, seconds: float, tokens: float) -> None:
        """So many tokens, of chat's or made beside it, have taken so long in all."""
        self._recent.add(now, seconds, tokens)
        self._usual.add(now, seconds, tokens)

    def update(self, now: float, sees_chat: bool, most_timed: float) -> None:
        """`most_timed` is the most sequences of ours that the engine has lately been timed with."""
        elapsed_s, self._updated_at = max(0.0, now - self._updated_at), now
        lull_s = self.gaps.lull_s(self._exposed) if sees_chat else 0.0
        if lull_s and not self.chat_gone:
            # The pause after the last prompt was for chat's sake.
            self._next_at = min(self._next_at, now)
        self.chat_gone, slow = lull_s > 0, self._slowness(now)
        if slow and not self.chat_gone:
            self._brake *= 0.5 ** (elapsed_s / _HALVING_S)
        else:
            self._brake = min(1.0, self._brake + elapsed_s / _RECOVERY_S)
        per_share = self.fit.requests_per_share()
        # A fit says little about three times the load that it has seen.
        self.gentle = min(self._share * per_share, 3 * most_timed) if per_share else 1.0
        if not self.chat_gone:
            self.limit = self.gentle * self._brake * (self._brake > _LEAST_BRAKE)
            self.reason = slow or (Reason.PACING if sees_chat else Reason.CHAT_UNSEEN)
        elif per_share and self.fit.costs:
            # More requests use the engine better, and lose more when chat returns. The best
            # number goes as the root of how many answers the lull has time for.
            answer_s = max(self.fit.costs.step * max(1.0, self.fit.output_tokens), 1e-6)
            self.limit = max(1.0, self.gentle, per_share * _GROWTH * sqrt(lull_s / answer_s))
            self.reason = Reason.GROWING
        else:
            self.limit, self.reason = _BLIND_GROWTH * lull_s, Reason.GROWING

    @property
    def starts_up_to(self) -> float:
        share = 1.0 if self.chat_gone else max(_BESIDE_LONE_CHATS, self.gaps.joined_share)
        return max(min(self.limit, 1), share * self.limit)

    @property
    def duty_cycle(self) -> float:
        """The share of the time in which the fraction of the limit may be an open request."""
        costs, chat_s = self.fit.costs, self.chat_seconds.mean(self._updated_at)
        if self.limit >= _SLACK_USED or not costs:
            return self.limit % 1
        # A chat that runs wholly beside one request is now over the bound. Rests help it only if
        # the request is the shorter of the two, so otherwise few chats may meet one at all.
        answer_s = costs.seconds(self.fit.prompt_tokens, self.fit.output_tokens, 1)
        # Where no chat has been seen, it may be either.
        steepness = _STEEPNESS * min(1.0, answer_s / chat_s) if chat_s else 1.0
        rare = self.limit * (self.limit / _SLACK_USED) ** steepness
        return min(self.limit, max(rare, self._exposed))

    def is_long(self, prompt_tokens: float) -> bool:
        if self.policy.long_prompt_tokens:
            return prompt_tokens > self.policy.long_prompt_tokens
        costs, is_usual = self.fit.costs, prompt_tokens < _USUAL * self.fit.prompt_tokens
        steps = _USUAL_LONG_STEPS if is_usual else _LONG_STEPS
        return costs is not None and prompt_tokens * costs.prompt > steps * costs.step

    def delays(self, now: float, prompt_tokens: float) -> bool:
        """Whether a prompt with so many uncached tokens has to wait."""
        is_long = self.is_long(prompt_tokens) and not self.chat_gone
        due_at = self._next_long_at if is_long else self._next_at
        return now < due_at and self.limit < inf

    def started(self, now: float, prompt_tokens: float, own_step: bool, cache_tokens: int) -> None:
        if cache_tokens and self.chat_cached.mean(now) > _CACHED_SHARE:
            filled = (prompt_tokens + self.fit.output_tokens) / cache_tokens
            self.cache_free_at = max(self.cache_free_at, now - _SAVED_S)
            self.cache_free_at += filled * _CACHE_TURNOVER_S
        if self.limit == inf or not (costs := self.fit.costs):
            return
        seconds = prompt_tokens * costs.prompt + own_step * costs.step
        if self.chat_gone:
            # Prompts go no faster than they are computed, or a chat would find a pile of them.
            self._next_at = max(self._next_at, now - costs.step) + seconds / _AHEAD
            return
        step_s = costs.step + prompt_tokens * costs.prompt
        pause_s = self.chat_ttfts.pause_after(step_s, self.policy)
        if self.is_long(prompt_tokens):
            self._next_long_at = now + max(seconds / self._exposed, pause_s)
        else:
            share = max(self._share * self._brake, self._exposed)
            self._next_at = max(self._next_at, now - _SAVED_S) + max(seconds / share, pause_s)

    @property
    def _exposed(self) -> float:
        return min(_EXPOSED * self.policy.allowance, _MOST_EXPOSED)

    @property
    def _share(self) -> float:
        """By how much we may lengthen the mean step. The tightest bound decides."""
        policy, costs = self.policy, self.fit.costs
        longest_s = min(
            _OF_TPOT_BOUND * (policy.tpot_seconds or inf),
            _OF_TTFT_BOUND * (policy.ttft_seconds or inf),
        )
        slowdown = min(policy.slowdown or inf, longest_s / max(costs.step, 1e-9) if costs else inf)
        return _SLACK_USED * policy.allowance * max(0.0, slowdown - 1)

    def _slowness(self, now: float) -> Reason | None:
        policy, tpot = self.policy, self._recent.mean(now)
        over_tpot = tpot > _OF_TPOT_BOUND * (policy.tpot_seconds or inf)
        if over_tpot or self.chat_ttft.mean(now) > (policy.ttft_seconds or inf):
            return Reason.CHAT_SLOW if self._brake > _LEAST_BRAKE else Reason.CHAT_OVER_BOUND
        return Reason.CHAT_SLOW if tpot > _RISE * self._usual.mean(now) else None
