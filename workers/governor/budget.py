"""The time budget: how many seconds our work may add to each step of the engine.

While chat runs, its tokens come once a step. If we add `x` to a step whose fixed part is `a`,
everything about chat takes `(a + x) / a` times as long, however busy it is.

While the engine has no chat, the next one to arrive waits out the step under way, and the next if
that is already scheduled. Without a gateway it also shares its first step with all that we have
open, since only then does it show.
"""

from dataclasses import dataclass

from app.backends.costs import Costs
from app.backends.pacing import Reason
from app.contract.policy import Policy
from workers.governor.chat_statistics import ChatStatistics, percentile
from workers.governor.tuning import TUNING


@dataclass(frozen=True, slots=True)
class TurnBudget:
    delay_s: float
    """How long we may keep the next chat waiting, on average."""
    slice_s: float
    """The most prefill for a step that holds nothing else."""


@dataclass(frozen=True, slots=True)
class Budget:
    reason: Reason
    """Why no more is sent once the budget is spent."""
    step_s: float = 0.0
    """What we may add to a step, on average."""
    beside_chat_s: float = 0.0
    """What `step_s` would be with chat running."""
    prefill_s: float = 0.0
    """The most prefill that one step may hold."""
    at_risk_s: float = 0.0
    """How much more than `beside_chat_s` may go to work that chat's return would throw away."""
    chat_gone: bool = False
    """Whether only the engine's capacity limits us."""
    turn: TurnBudget | None = None
    """Set between chats, if the budget is so small that prefill and decode should take turns."""


def beside_chat(policy: Policy, costs: Costs, chat: ChatStatistics, now: float) -> Budget:
    step_s = _beside_chat_s(policy, costs, chat, now)
    if step_s <= 0:
        return Budget(Reason.CHAT_OVER_BOUND)
    median_slack, _ = _ttft_slack(policy, costs, chat)
    prefill_s = max(step_s, min(TUNING.slice_steps * step_s, median_slack))
    recent, usual, surge = chat.tpot_alone.value, chat.usual_tpot_alone.value, TUNING.chat_surge
    # From halfway to a surge, the budget shrinks in a straight line to nothing.
    if recent and usual and (rise := recent / usual) > (1 + surge) / 2:
        left = max(0.0, 2 * (surge - rise) / (surge - 1))
        return Budget(Reason.CHAT_SLOW, step_s * left, step_s, prefill_s)
    return Budget(Reason.CHAT_ACTIVE, step_s, step_s, prefill_s)


def between_chats(
    policy: Policy,
    costs: Costs,
    chat: ChatStatistics,
    now: float,
    page_delay_s: float,
    steps_ahead: float,
    in_turns: bool = False,
) -> Budget:
    """`page_delay_s` is how long our own calls can keep the API server from a chat.

    `steps_ahead` is how many steps a chat waits out on a busy engine.
    """
    quiet_s, fixed = now - chat.last_seen, costs.fixed
    most, beside = TUNING.longest_step * fixed, _beside_chat_s(policy, costs, chat, now)
    # The longer chat has been away, the longer it is likely to stay away.
    at_risk = fixed * max(0.0, quiet_s - TUNING.risk_from_s) / TUNING.risk_growth_s
    if (gone_after_s := chat.arrivals.gone_after_s(now)) < quiet_s:
        at_risk += fixed * (quiet_s / gone_after_s - 1) ** 2 if chat.arrivals.ever else most
        return Budget(Reason.ENGINE_FULL, most, max(0.0, beside), most, at_risk, chat_gone=True)
    if beside <= 0:
        return Budget(Reason.CHAT_OVER_BOUND)

    def step_for(delay: float) -> float:
        """A chat waits out the steps ahead, and shares its own with all that we did not pause."""
        its_own = TUNING.chat_batching_share * costs.batching_overhead
        if chat.all_announced:
            return (delay - max(0.0, beside - its_own)) / steps_ahead - fixed
        waited = steps_ahead * (fixed + its_own)
        return its_own + (delay - waited) / (steps_ahead + TUNING.first_step_weight)

    median_slack, tail_slack = _ttft_slack(policy, costs, chat)
    # Chats that arrive beside others lose only our share of each step, which leaves more of the
    # median's slack to those that arrive at an idle engine.
    idle, mean = chat.arrivals.share_after(now, 0.0), TUNING.median_slack_used * median_slack
    unspent = max(0.0, mean - (steps_ahead + 1) * beside) * (1 - idle) / idle
    delay = min(mean + unspent, TUNING.tail_slack_used * tail_slack)
    # The tail has room to delay only a few chats, so it is spent where that wins much time.
    exposed = chat.arrivals.share_after(now, quiet_s)
    if exposed <= TUNING.rare_chats and chat.arrivals.time_after(quiet_s) > TUNING.lull * exposed:
        delay = median_slack / 2 / exposed
    delay, tail_slack = delay - page_delay_s / 2, tail_slack - page_delay_s / 2

    step_s, turn = step_for(delay), None
    if step_s < fixed and delay > 0:
        slice_step = min(TUNING.slice_to_delay * delay, 2 * tail_slack)
        turn = TurnBudget(delay, slice_step - fixed - costs.batching_overhead)
        if in_turns:
            # This size gets the most done for each second of delay. Rests repay the excess.
            best = fixed * (steps_ahead / (steps_ahead + 1)) ** 0.5
            within_tail = step_for(TUNING.tail_slack_used * tail_slack)
            step_s = max(step_s, min(TUNING.decode_turn_share * best, within_tail))
    if exposed > TUNING.few_chats and (steps_ahead > 1 or not chat.all_announced):
        # A chat's first tokens come at our pace too, until our pauses have taken effect.
        answer_s = fixed * (chat.answer_tokens.value or 0.0)
        step_s = min(step_s, beside + TUNING.early_step_share * answer_s)
    step_s = min(max(step_s, TUNING.least_budget_share * beside), most)
    return Budget(Reason.PACING, step_s, beside, max(step_s, beside), at_risk, turn=turn)


def _beside_chat_s(policy: Policy, costs: Costs, chat: ChatStatistics, now: float) -> float:
    """The tightest of the contract's bounds decides."""
    limits = [TUNING.longest_step * costs.fixed]
    if policy.slowdown is not None:
        unannounced = 0.0 if chat.all_announced else chat.arrivals.share_after(now, 0.0)
        spent = TUNING.unannounced_slack * unannounced
        limits.append(_stretch(policy.slowdown, costs, spent) * costs.fixed)
    if policy.tpot_seconds is not None:
        spare = 1 - max(0.0, chat.time_share.value or 0.0)
        limits.append(TUNING.mean_to_p95_tpot * policy.tpot_seconds * spare - costs.fixed)
    if policy.ttft_seconds is not None:
        # We are in the step that a chat waits out, and in the one that answers it.
        limits.append((policy.ttft_seconds - _ttft_alone(policy, costs, chat)[1]) / 2)
    return min(limits)


def _stretch(slowdown: float, costs: Costs, spent: float = 0.0) -> float:
    """By what share we may lengthen chat's times. `spent` is a part of the slack that is gone."""
    slack = slowdown - 1
    error = max(0.0, costs.prediction_error - TUNING.usual_prediction_error)
    used = TUNING.slack_used - spent - TUNING.prediction_error_weight * error
    # Being kept busy may be why an engine is slow: it runs hot, or its host rations it. And
    # whatever the cause, these are the chats that make the 95th percentile.
    slowed = max(0.0, costs.engine_slowdown - TUNING.usual_engine_slowdown)
    return max(used * slack - slowed, TUNING.least_slack_used * slack)


def _ttft_alone(policy: Policy, costs: Costs, chat: ChatStatistics) -> tuple[float, float]:
    """The median and the 95th percentile. They come mostly from sizes, which we cannot inflate."""
    median, tail = map(costs.first_token, chat.prompt_sizes)
    if len(chat.ttfts_alone) >= 5:
        # The way to the engine takes time too, but how long shows only in measurements.
        transit = min(max(percentile(chat.ttfts_alone, 0.5) - median, 0.0), 2 * costs.fixed)
        median, tail = median + transit, tail + transit
    if policy.ttft_seconds is not None and chat.ttfts:
        # Queueing behind other chats counts against an absolute bound, and sizes do not show it.
        ours = (chat.tpot.value or 0.0) - (chat.tpot_alone.value or 0.0)
        tail = max(tail, percentile(chat.ttfts, 0.95) - 2 * ours)
    return median, tail


def _ttft_slack(policy: Policy, costs: Costs, chat: ChatStatistics) -> tuple[float, float]:
    """The delay that the median can take, and the delay that keeps a usual chat out of the tail."""
    median, tail = _ttft_alone(policy, costs, chat)
    median_slack = tail_slack = 2 * TUNING.longest_step * costs.fixed
    if policy.slowdown is not None:
        stretch = _stretch(policy.slowdown, costs)
        median_slack, tail_slack = stretch * median, stretch * tail + (tail - median) / 2
    if policy.ttft_seconds is not None:
        tail_slack = min(tail_slack, policy.ttft_seconds - tail)
        median_slack = min(median_slack, tail_slack)
    return median_slack, tail_slack
