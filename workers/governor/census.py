"""Tells chat's requests from ours. The engine's metrics count both, and label neither.

A request of ours that is in transit may or may not be in a reading. So the gauges give a lower
and an upper bound on chat, and the count of first tokens shows arrivals that the bounds would hide.
"""

from collections import deque
from dataclasses import dataclass
from math import inf

from workers.governor.flights import Flight, Flights
from workers.governor.signals import EngineSample
from workers.governor.window import Window

# A closed request leaves the gauges a step or two later.
LINGER_STEPS = 3
LINGER_SECONDS = (0.03, 2.0)
CLOUDED = 0.4  # seconds for which unstreamed requests in transit may hide what else arrives
FALSE_ALARM = 1.0  # seconds without another, so that slow streams cannot keep us from sending


@dataclass(slots=True)
class _Departure:
    at: float
    sequences: int
    steps: float = 0.0


class Census:
    def __init__(self) -> None:
        self.chat = 0
        """Sequences in the engine that are not ours."""
        self.missing = 0
        """Sequences that stream tokens to us, and that the gauges do not have."""
        self.unsure = False
        """There may be a chat. Once nothing of ours is in transit, a reading will tell."""
        self._sure_until = 0.0
        self._clear_at = inf
        self._departures: deque[_Departure] = deque()
        self._unexplained = 0.0
        self._own_first_tokens = 0
        self._own_early = 0
        self._silent = 0

    def sent(self, flight: Flight) -> None:
        if flight.silent:
            self._silent += flight.sequences

    def first_token(self, flight: Flight) -> None:
        self._own_first_tokens += flight.sequences

    def closed(self, flight: Flight, now: float, queued: bool = False) -> None:
        """`queued`: it is thought not to have begun, so the next first token is somebody else's."""
        if flight.silent:
            self._silent -= flight.sequences
        if not queued and (flight.silent or flight.answered_at is None):
            # It may never have got that far; `count` lets go of what does not turn up.
            self.first_token(flight)
        if flight.resident or flight.answered_at is None:
            self._departures.append(_Departure(now, flight.sequences))

    def restart(self) -> None:
        """The counters start anew. Whatever silent work is open has its first token behind it."""
        self._unexplained = self._own_first_tokens = self._own_early = 0

    def count(self, window: Window, flights: Flights, asked_at: float) -> int:
        """Update `chat`, and return how many chats have arrived."""
        arrivals = self._arrivals(window, flights)
        self._doubt(flights, asked_at, arrivals)
        sample = window.after
        present = sample.running + sample.waiting
        lower = present - flights.sequences - self._departing(window, asked_at)
        upper = present - self._surely_ours(flights, asked_at)
        self.missing = max(0, -upper)
        self.chat = max(0, lower, min(self.chat + arrivals, upper))
        return arrivals

    def _doubt(self, flights: Flights, now: float, arrivals: int) -> None:
        if not any(flight.silent for flight in flights.prefilling):
            self._clear_at = now
        was_unsure = self.unsure
        unexplained = self._unexplained > self._silent and now >= self._sure_until
        self.unsure = unexplained or now - self._clear_at > CLOUDED
        if was_unsure and not self.unsure and not arrivals:
            self._sure_until = now + FALSE_ALARM

    def _arrivals(self, window: Window, flights: Flights) -> int:
        # A stream reports its first token within moments of the counter, before or after. So a
        # difference either way gets one more reading to settle, and is then believed.
        own = self._own_first_tokens
        carried = self._unexplained - self._silent
        self._unexplained += window.first_tokens - own - self._own_early
        self._own_early = int(min(own, max(0.0, -self._unexplained)))
        self._own_first_tokens = 0
        self._unexplained = max(0.0, self._unexplained)
        excess = self._unexplained - self._silent
        expected = sum(flight.sequences for flight in flights.prefilling if not flight.silent)
        arrivals = int(max(0.0, excess - expected, min(excess, carried - own)))
        self._unexplained -= arrivals
        return arrivals

    def _departing(self, window: Window, asked_at: float) -> int:
        shortest, longest = LINGER_SECONDS
        departures, steps = self._departures, window.steps / window.after.ranks
        while departures and (
            asked_at - departures[0].at > longest
            or (asked_at - departures[0].at > shortest and _left(departures[0], window.after))
        ):
            departures.popleft()
        for departure in departures:
            departure.steps += steps
        return sum(departure.sequences for departure in departures)

    @staticmethod
    def _surely_ours(flights: Flights, asked_at: float) -> int:
        return sum(
            flight.sequences if flight.work.sequences == 1 else 1
            for flight in flights
            if flight.answered_at is not None and flight.answered_at < asked_at
        )


def _left(departure: _Departure, sample: EngineSample) -> bool:
    return departure.steps >= LINGER_STEPS or sample.running + sample.waiting == 0
