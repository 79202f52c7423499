"""A block is a few windows in a row, one of which has no batch work, and the chats timed in them.

Which one it is follows from the time alone. So the dispatchers of replicas behind one router stop
together, and the router has no quicker replica to send its chat to.
"""

import hashlib
from enum import StrEnum
from math import ceil, log, log2
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, Field

Latency = Literal["ttft", "tpot"]
LATENCIES: tuple[Latency, ...] = ("ttft", "tpot")
BIN_RATIO = 1.02
"""Latencies are counted in bins. Bin `n` is around `BIN_RATIO ** n` seconds."""
_SHORTEST_LATENCY_S, _SHORTEST_WINDOW_S = 1e-5, 4


class TimedBy(StrEnum):
    """Where chats were timed. The first ones see more of what a client sees."""

    CLIENT = "client"
    GATEWAY = "gateway"
    PLUGIN = "plugin"
    METRICS = "metrics"


class Bounds(NamedTuple):
    """The contract's `bound`."""

    slowdown: float | None = None
    ttft_seconds: float | None = None
    tpot_seconds: float | None = None


class Timed(NamedTuple):
    """A latency that so many chats had."""

    arrived_at: float
    latency: Latency
    seconds: float
    chats: float = 1.0


class Windows(BaseModel):
    start: int = Field(description="In Unix time.")
    window_seconds: int
    windows: int
    control: int = Field(description="Which window has no batch work, counting from 0.")
    settle_seconds: float = Field(description="Chats this early in a window are left out.")
    guard_seconds: float = Field(description="So are those this late, which outlive the window.")

    @property
    def end(self) -> int:
        return self.start + self.windows * self.window_seconds

    @property
    def control_from(self) -> int:
        return self.start + self.control * self.window_seconds

    def into_control(self, moment: float) -> float | None:
        """How long the control window has lasted, or None outside it."""
        seconds = moment - self.control_from
        return seconds if 0 <= seconds < self.window_seconds else None

    def counts(self, moment: float, guarded: bool = True) -> bool:
        into, last = (moment - self.start) % self.window_seconds, self.window_seconds
        inside = self.settle_seconds <= into < last - guarded * self.guard_seconds
        return inside and self.start <= moment < self.end


class Block(Windows):
    clock: TimedBy = TimedBy.CLIENT
    bounds: Bounds = Bounds()
    chats: dict[Latency, list[dict[int, float]]] = {}
    """For each window, how many chats are in each bin."""
    input_tokens: int = 0
    output_tokens: int = 0
    """Of the batch requests that were answered in `batch_seconds`."""
    saturated: bool = True
    """Pacing limited the batch work, and not a lack of it."""

    @classmethod
    def after(
        cls, moment: float, window_s: int, most_windows: int, settle_s: float, guard_s: float
    ) -> Self:
        """The next block. `window_s` and `most_windows` are powers of two."""
        first = 2 * ceil(moment / window_s / 2)
        # A block starts at a multiple of its length, so that those of all lengths nest.
        windows = min(most_windows, first & -first or most_windows)
        draws = [
            hashlib.sha256(f"{window_s} {first + n}".encode()).digest() for n in range(windows)
        ]
        return cls(
            start=first * window_s,
            window_seconds=window_s,
            windows=windows,
            control=draws.index(min(draws)),
            settle_seconds=round(settle_s, 2),
            guard_seconds=round(guard_s, 2),
        )

    @property
    def batch_seconds(self) -> float:
        return (self.windows - 1) * (self.window_seconds - self.settle_seconds)

    def add(self, timed: Timed) -> None:
        if self.counts(timed.arrived_at):
            if timed.latency not in self.chats:
                self.chats[timed.latency] = [{} for _ in range(self.windows)]
            bins = self.chats[timed.latency][
                int(timed.arrived_at - self.start) // self.window_seconds
            ]
            number = round(log(max(timed.seconds, _SHORTEST_LATENCY_S), BIN_RATIO))
            bins[number] = bins.get(number, 0.0) + timed.chats

    def answered(self, moment: float, input_tokens: int, output_tokens: int) -> None:
        if self.counts(moment, guarded=False) and self.into_control(moment) is None:
            self.input_tokens += input_tokens
            self.output_tokens += output_tokens


def window_for(left_out_s: float) -> int:
    """The shortest window of which at least half counts."""
    return 1 << ceil(log2(max(2 * left_out_s, _SHORTEST_WINDOW_S)))
