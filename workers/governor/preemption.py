"""Which of our requests to pause when they cost more than the budget, or hold a reserve."""

from collections.abc import Iterator

from app.backends.pacing import Reason
from app.contract.policy import Policy
from workers.governor.budget import Budget
from workers.governor.observer import Observer
from workers.governor.running import Request
from workers.governor.tuning import TUNING


def excess(
    observer: Observer, policy: Policy, budget: Budget, now: float, reading_is_current: bool
) -> Iterator[tuple[Request, Reason]]:
    """The requests to pause, and why. Pause each before asking for the next.

    `reading_is_current` says that the last reading already shows what our earlier pauses freed.
    """
    running, reserves = observer.running, observer.reserves
    slots = reserves.batch_slots(policy, observer.chat_sequences)
    kv_tokens = reserves.kv_excess if reading_is_current else 0.0
    adapter = reserves.adapter_wanted(running) if reading_is_current else None
    # Between chats one request always runs, whatever it costs.
    fewest = int(not observer.chat_sequences and budget.reason is not Reason.CHAT_OVER_BOUND)
    room_s = budget.step_s
    if budget.reason is Reason.PACING:
        # Or what ran beside one chat would be paused as it ends, and resumed for the next.
        room_s = max(room_s, budget.beside_chat_s)

    def over_budget(tolerance: float) -> bool:
        may_pause = len(running) > fewest and not budget.chat_gone
        return may_pause and observer.decode_s > room_s * tolerance

    locks_chat_out = bool(kv_tokens or adapter or running.decode_sequences > slots)
    if not locks_chat_out and not over_budget(TUNING.overshoot):
        return
    for request in candidates(observer, now, observer.step_s, locks_chat_out):
        work = request.work
        # What fits beside chat as a rule is not worth restarting for a passing surge.
        kept_s = 0.0 if work.resumable else TUNING.overshoot * budget.beside_chat_s
        if over_budget(1) and observer.decode_s > kept_s:
            reason = budget.reason
        elif running.decode_sequences > slots and len(running) > fewest:
            reason = Reason.ENGINE_FULL
        elif kv_tokens > 0 and len(running) > fewest:
            reason = Reason.KV_RESERVE
        elif adapter and work.adapter == adapter:
            reason = Reason.ADAPTER_RESERVE
        else:
            continue
        kv_tokens -= work.length
        yield request, reason


def candidates(
    observer: Observer, now: float, step_s: float, locks_chat_out: bool = False
) -> list[Request]:
    """The requests that may be paused, with the first to go first."""

    def worth_pausing(request: Request) -> bool:
        work = request.work
        if work.resumable or work.restarts >= TUNING.most_restarts:
            return work.resumable
        made = request.generated(now, step_s) / work.sequences
        to_come = observer.answer_lengths.remaining(made, work.max_tokens)
        return locks_chat_out or TUNING.chat_time_weight * to_come > made

    # The latest go first, since they have done least and the rest stay in file order.
    latest = reversed(observer.running.by_work.values())
    chosen = [one for one in latest if one.decodes and one.work.pausable and worth_pausing(one)]
    return sorted(chosen, key=lambda one: (not one.work.resumable, -one.work.precedence))
