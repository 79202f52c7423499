"""What we hold beyond our room, and so have to give back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from app.backends.pacing import Reason
from app.contract.policy import Policy
from workers.governor.admission import Admission
from workers.governor.allowance import Allowance
from workers.governor.flights import Flight
from workers.governor.observer import Observer

OVERSHOOT = 1.15  # open requests may outgrow their room by so much; less prefill pays it back
UNRESUMABLE_OVERSHOOT = 1.3  # the same, for work that a pause would throw away


@dataclass(frozen=True, slots=True)
class Relief:
    seen: Observer
    admission: Admission
    policy: Policy
    allowance: Allowance

    def needed(
        self, victims: Callable[[bool], list[Flight]], settled: bool
    ) -> Iterator[tuple[Flight, Reason]]:
        """The flights to pause, and why. Pause each before asking for the next.

        `victims` is told whether chat is locked out. `settled`: the last reading already shows
        what our earlier pauses freed.
        """
        flights, reserves = self.seen.flights, self.seen.reserves
        slots = reserves.slots_for_us(self.policy, self.seen.chat_sequences)
        tokens = reserves.kv_excess if settled else 0.0
        adapter = reserves.adapter_wanted(flights) if settled else None
        locked_out = bool(tokens or adapter or flights.resident_sequences > slots)
        may_overdraw = len(flights.by_work) == 1 and not self.admission.overdrawn(self.allowance)
        if not locked_out and (may_overdraw or not self._too_dear(OVERSHOOT)):
            return
        for flight in victims(locked_out):
            work = flight.work
            # What is kept within chat's share is not worth restarting for a passing surge or debt.
            kept = 0 if work.resumable else UNRESUMABLE_OVERSHOOT * self.allowance.beside_chat
            if not may_overdraw and self._too_dear(1) and self.admission.resident_cost > kept:
                reason = self.allowance.reason
            elif flights.resident_sequences > slots and not self._is_last():
                reason = Reason.ENGINE_FULL
            elif tokens > 0 and not self._is_last():
                reason = Reason.KV_RESERVE
            elif adapter and work.adapter == adapter:
                reason = Reason.ADAPTER_RESERVE
            else:
                continue
            tokens -= work.prompt_tokens + work.generated
            yield flight, reason

    def slices_in_the_way(self) -> list[Flight]:
        """Those too long to share the first step of a chat that the gateway has just told of."""
        longest = 1.5 * self.allowance.stall / self.seen.costs.prefill
        ahead = self.seen.flights.prefilling
        return [f for f in ahead if f.upto is not None and f.prefill_tokens > longest]

    def _is_last(self) -> bool:
        """Between chats one request always runs, however dear it is."""
        between = not self.seen.chat_sequences
        between &= self.allowance.reason is not Reason.CHAT_OVER_BOUND
        return len(self.seen.flights.by_work) <= between

    def _too_dear(self, tolerance: float) -> bool:
        allowance = self.allowance
        if allowance.free or self._is_last():
            return False
        room = allowance.per_step
        if allowance.reason is Reason.PACING:
            room = max(room, allowance.beside_chat)
        elif self.admission.in_debt(allowance):
            room /= 2
        return self.admission.resident_cost > room * tolerance
