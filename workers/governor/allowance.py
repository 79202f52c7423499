"""How many seconds our work may add to each step of the engine.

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
from workers.governor.chat import Chat, percentile

MARGIN = 0.89  # of the slack that a ratio leaves; the rest is for errors in the learned costs
STEADY, CAUTION = 0.03, 4.0  # a misfit beyond the first costs so many times itself in slack
WAVER = 1.05  # an engine's pace, beyond which its slowness is charged to our slack
LEAST_SLACK = 0.3  # that is used, however erratic or slow the engine
TAIL = 0.8  # the mean step that keeps the 95th percentile of TPOT under an absolute bound
FULL = 16.0  # times the fixed part; a longer step would gain under 6%
RARE = 0.015  # a share of chats so small that it does not move their 95th percentile
FEW = 0.05  # and one that hardly moves their median
UNSEEN = 0.012  # of an answer's time, for each of the two steps or so before we know of it
SURPRISE = 0.1  # of the slack: what a chat has spent when it comes unannounced into our work
OWN_COMPANY = 0.7  # of `company`: what a chat's prompt would pay for it even without us
OWN_STEP = 1.3  # steps of ours that an unannounced chat shares: its own, which is often a long one
MEAN_DELAY = 0.75  # of the median's slack: uneven delays can move a median by more than their mean
TAIL_DELAY = 0.8  # of the tail's slack: a delay also makes two chats likelier to share a step
DECODE_TURN = 0.6  # of the most efficient size, which gains little and delays chat more unevenly
LONE_STEP = 2.7  # times the mean delay: a chat meets half a slice's step, or the gap between two
LULL = 3.0  # how much more of the time than of the chats a quiet has to hold to count as a lull
BURST = 5.0  # steps' worth of allowance in one slice beside chat, since each slice has an overhead
RISK_FROM, RISK_SECONDS = 15.0, 150.0  # when unresumable work starts to grow, and its pace
TRICKLE = 0.3  # of the share beside chat, where even an empty step delays an arrival too much
SURGE = 1.5  # chat's latency over its usual one, at which we step aside altogether


@dataclass(frozen=True, slots=True)
class TurnAllowance:
    delay: float
    """How long we may keep the next chat waiting, on average."""
    stall: float
    """The most prefill for a step that holds nothing else."""


@dataclass(frozen=True, slots=True)
class Allowance:
    per_step: float
    """On average."""
    beside_chat: float
    """What `per_step` would be with chat running."""
    stall: float
    """The most prefill that one step may hold."""
    reason: Reason
    free: bool = False
    """Chat has gone: only the engine's capacity limits us."""
    at_risk: float = 0.0
    """How much more than `beside_chat` may go to work that chat's return would throw away."""
    turn: TurnAllowance | None = None
    """Set between chats, if the allowance is so small that prefill and decode should take turns."""


def beside_chat(policy: Policy, costs: Costs, chat: Chat, now: float) -> Allowance:
    per_step, reason = _share(policy, costs, chat, now), Reason.CHAT_ACTIVE
    if per_step <= 0:
        return Allowance(0.0, 0.0, 0.0, Reason.CHAT_OVER_BOUND)
    stall = max(per_step, min(BURST * per_step, _ttft_slack(policy, costs, chat)[0]))
    recent, usual = chat.gap_alone.value, chat.usual_gap_alone.value
    if recent and usual and (rise := recent / usual) > (1 + SURGE) / 2:
        room = max(0.0, 2 * (SURGE - rise) / (SURGE - 1))
        return Allowance(per_step * room, per_step, stall, Reason.CHAT_SLOW)
    return Allowance(per_step, per_step, stall, reason)


def between_chats(
    policy: Policy,
    costs: Costs,
    chat: Chat,
    now: float,
    strain: float,
    steps_ahead: float,
    in_turns: bool = False,
) -> Allowance:
    """`strain` is how long our own calls can keep the API server from a chat.

    `steps_ahead` is how many steps a chat waits out on a busy engine.
    """
    quiet = now - chat.last_seen
    exposed = chat.rhythm.share_after(now, quiet)
    full, shared = FULL * costs.fixed, _share(policy, costs, chat, now)
    # The longer chat has been away, the longer it is likely to stay away.
    at_risk = costs.fixed * max(0.0, quiet - RISK_FROM) / RISK_SECONDS
    if exposed == 0:
        at_risk += costs.fixed * chat.rhythm.overdue(quiet) ** 2
        return Allowance(full, max(0.0, shared), full, Reason.ENGINE_FULL, True, at_risk)
    if shared <= 0:
        return Allowance(0.0, 0.0, 0.0, Reason.CHAT_OVER_BOUND)

    def per_step_for(delay: float) -> float:
        """A chat waits out the steps ahead, and shares its own with all that we did not pause."""
        company = OWN_COMPANY * costs.company
        if chat.all_announced:
            return (delay - max(0.0, shared - company)) / steps_ahead - costs.fixed
        waited = steps_ahead * (costs.fixed + company)
        return company + (delay - waited) / (steps_ahead + OWN_STEP)

    median_slack, tail_slack = _ttft_slack(policy, costs, chat)
    # Chats that arrive beside others lose only our share of each step, which leaves more of the
    # median's slack to those that arrive between chats.
    idle = chat.rhythm.share_after(now, 0.0)
    mean, beside = MEAN_DELAY * median_slack, (steps_ahead + 1) * shared
    delay = min(mean + max(0.0, mean - beside) * (1 - idle) / idle, TAIL_DELAY * tail_slack)
    # The tail has room for only a few chats, so it is spent where that wins much time.
    if exposed <= RARE and chat.rhythm.time_after(quiet) > LULL * exposed:
        delay = median_slack * 0.5 / exposed
    delay, tail_slack = delay - strain / 2, tail_slack - strain / 2

    per_step, turn = per_step_for(delay), None
    if per_step < costs.fixed and delay > 0:
        step = min(LONE_STEP * delay, 2 * tail_slack)
        turn = TurnAllowance(delay, step - costs.fixed - costs.company)
        if in_turns:
            # The best size gets the most done for each second of delay. Rests repay the excess.
            best = costs.fixed * (steps_ahead / (steps_ahead + 1)) ** 0.5
            per_step = max(per_step, min(DECODE_TURN * best, per_step_for(TAIL_DELAY * tail_slack)))
    if exposed > FEW and (steps_ahead > 1 or not chat.all_announced):
        # Its first tokens come at our pace too, until our pauses have taken effect.
        answer = costs.fixed * (chat.answer_tokens.value or 0.0)
        per_step = min(per_step, shared + UNSEEN * answer)
    per_step = min(max(per_step, TRICKLE * shared), full)
    return Allowance(per_step, shared, max(per_step, shared), Reason.PACING, False, at_risk, turn)


def _share(policy: Policy, costs: Costs, chat: Chat, now: float) -> float:
    shares = [FULL * costs.fixed]
    if policy.slowdown is not None:
        spent = 0.0 if chat.all_announced else SURPRISE * chat.rhythm.share_after(now, 0.0)
        shares.append(_stretch(policy.slowdown, costs, spent) * costs.fixed)
    if policy.tpot_seconds is not None:
        spare = 1 - max(0.0, chat.own_share.value or 0.0)
        shares.append(TAIL * policy.tpot_seconds * spare - costs.fixed)
    if policy.ttft_seconds is not None:
        # We are in the step that a chat waits out, and in the one that answers it.
        shares.append((policy.ttft_seconds - _ttft_alone(costs, chat, policy)[1]) / 2)
    return min(shares)


def _stretch(slowdown: float, costs: Costs, spent: float = 0.0) -> float:
    """By what share we may lengthen chat's times. `spent` is a part of the slack that is gone."""
    slack = slowdown - 1
    doubt = CAUTION * max(0.0, costs.misfit - STEADY)
    # Being kept busy may be why an engine is slow: it runs hot, or its host rations it. And
    # whatever the cause, these are the chats that make the 95th percentile.
    slowed = max(0.0, costs.pace - WAVER)
    return max((MARGIN - spent - doubt) * slack - slowed, LEAST_SLACK * slack)


def _ttft_alone(costs: Costs, chat: Chat, policy: Policy) -> tuple[float, float]:
    """At the median and the 95th percentile. Mostly from sizes, which our load cannot inflate."""
    median, tail = map(costs.first_token, chat.prompt_sizes)
    if len(chat.ttfts_alone) >= 5:
        # The way to the engine takes time too, but how long shows only in measurements.
        way = min(max(percentile(chat.ttfts_alone, 0.5) - median, 0.0), 2 * costs.fixed)
        median, tail = median + way, tail + way
    if policy.ttft_seconds is not None and chat.ttfts:
        # Queueing behind other chats counts against an absolute bound, and sizes do not show it.
        ours = (chat.gap.value or 0.0) - (chat.gap_alone.value or 0.0)
        tail = max(tail, percentile(chat.ttfts, 0.95) - 2 * ours)
    return median, tail


def _ttft_slack(policy: Policy, costs: Costs, chat: Chat) -> tuple[float, float]:
    """The delay that the median can take, and the delay that keeps a usual chat out of the tail."""
    median, tail = _ttft_alone(costs, chat, policy)
    median_slack = tail_slack = 2 * FULL * costs.fixed
    if policy.slowdown is not None:
        stretch = _stretch(policy.slowdown, costs)
        median_slack, tail_slack = stretch * median, stretch * tail + (tail - median) / 2
    if policy.ttft_seconds is not None:
        tail_slack = min(tail_slack, policy.ttft_seconds - tail)
        median_slack = min(median_slack, tail_slack)
    return median_slack, tail_slack
