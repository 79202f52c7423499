"""Which requests to close when there is less room, and what closing one costs."""

from app.backends.costs import Costs
from workers.governor.flights import Flight, Flights

RESTARTS = 2  # after as many, a request is left to finish: so each one ends
PATIENCE = 4.0  # a second taken from chat weighs as much as this many thrown away


class Outputs:
    """How long answers tend to be. Nobody knows the length of one before it ends."""

    def __init__(self, mean: float | None) -> None:
        # The first to end are the shortest, so they only move a guess.
        self.mean = mean or 256.0

    def add(self, tokens: float) -> None:
        self.mean += (tokens - self.mean) / 32

    def remaining(self, generated: float, most: int | None) -> float:
        # Lengths have a long tail: one that has outlived the mean is not about to end.
        guess = max(self.mean - generated, self.mean / 2)
        return guess if most is None else max(0.0, min(guess, most - generated))


def generated_by(flight: Flight, now: float, step: float) -> int:
    """Tokens so far; for an unstreamed request, a guess from its age."""
    work = flight.work
    if not flight.silent or flight.answered_at is None:
        return work.generated
    steps = int((now - flight.answered_at) / step)
    return work.sequences * min(steps, work.max_tokens or steps)


def victims(
    flights: Flights, costs: Costs, outputs: Outputs, now: float, step: float, forced: bool
) -> list[Flight]:
    """The flights that may be closed, the first to go first. `forced`: chat is locked out."""

    def worth_closing(flight: Flight) -> bool:
        work = flight.work
        if work.resumable:
            return True
        if work.restarts >= RESTARTS:
            return False
        generated = generated_by(flight, now, step)
        each_step = costs.resident(work.sequences, work.prompt_tokens + generated)
        made = generated / work.sequences
        to_come = each_step * outputs.remaining(made, work.max_tokens)
        return forced or PATIENCE * to_come > each_step * made

    def order(flight: Flight) -> tuple[bool, int]:
        return not flight.work.resumable, -flight.work.precedence

    # The latest go first: they have done least, and the rest stay in file order.
    latest = reversed(flights.by_work.values())
    return sorted((f for f in latest if f.resident and worth_closing(f)), key=order)
