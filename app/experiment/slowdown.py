"""Compare chat in control windows with chat in the others.

Chats that are close in time slow each other, and one burst can make a whole tail. So the interval
comes from drawing the control windows again: it holds each slowdown that, once it is taken out,
leaves a difference that other draws show too. This is Fisher's randomization test, inverted.
"""

from bisect import bisect_left
from collections.abc import Sequence
from math import inf
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, computed_field

from app.experiment.blocks import BIN_RATIO, LATENCIES, Block, Latency, TimedBy

PERCENTILES = (50, 95)
FIGURES = tuple(f"{latency}_p{percent}" for latency in LATENCIES for percent in PERCENTILES)
# With fewer chats in either arm, a percentile's interval is narrower than it should be.
LEAST_CHATS = {50: 20, 95: 60}
LEAST_BLOCKS = 3
MOST_BLOCKS = 500
"""Older ones are left out, which bounds the time."""
_DRAWS, _TAIL = 400, 0.025
# An interval that is not closed within so many bins, a factor of 160, says nothing.
_WIDEST = 256
# Where chat alone is over an absolute bound, batch work may still cost it what cannot be measured.
_LEAST_BOUND = 1.02

Verdict = Literal["within", "beyond", "unclear"]


class Ratio(BaseModel):
    ratio: float = Field(description="Chat's latency with batch work, over that without.")
    low: float
    high: float = Field(description="With `low`, the 95% interval.")
    control_seconds: float = Field(description="The latency without batch work.")
    bound: float | None = Field(description="The highest ratio that the contract allows.")

    @property
    def most(self) -> float:
        return self.bound or inf


class Slowdown(BaseModel):
    """A figure is null if no clock saw it, or if there were too few chats."""

    clocks: list[TimedBy] = Field(default=[], description="Where the chats were timed.")
    blocks: int = Field(default=0, description="Each has one control window.")
    chats: int = Field(default=0, description="Those that were counted beside batch work.")
    control_chats: int = 0
    ttft_p50: Ratio | None = None
    ttft_p95: Ratio | None = None
    tpot_p50: Ratio | None = None
    tpot_p95: Ratio | None = None

    def figures(self) -> dict[str, Ratio]:
        return {name: found for name in FIGURES if (found := getattr(self, name))}

    def bounded(self) -> list[Ratio]:
        return [found for found in self.figures().values() if found.bound]

    @computed_field(description="`within` if every interval is, and `beyond` if any is.")  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        bounded = self.bounded()
        if any(found.low > found.most for found in bounded):
            return "beyond"
        has_tails = bool(self.ttft_p50) == bool(self.ttft_p95)
        has_tails &= bool(self.tpot_p50) == bool(self.tpot_p95)
        within = bounded and has_tails and all(found.high <= found.most for found in bounded)
        return "within" if within else "unclear"

    def growth_needed(self) -> float:
        """About how many times as many chats would give a verdict, if the figures stay put."""
        for_tails = max(LEAST_CHATS.values()) / max(1, min(self.chats, self.control_chats))
        bounded = self.bounded()
        over = [((f.ratio - f.low) / (f.ratio - f.most)) ** 2 for f in bounded if f.ratio > f.most]
        under = [
            ((f.high - f.ratio) / (f.most - f.ratio)) ** 2 for f in bounded if f.ratio < f.most
        ]
        return min(over) if over else max(1.0, for_tails, *under)


class BlockComparison:
    """Blocks, made ready once to be measured with intervals of any width."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks = blocks[-MOST_BLOCKS:]
        timed = {name: [block for block in blocks if name in block.chats] for name in LATENCIES}
        whole = [block for block in timed["ttft"] if block.clock is not TimedBy.METRICS]
        timed["ttft"], self._sees_all_ttft = whole or timed["ttft"], bool(whole)
        self._tables = {name: _Table(some, name) for name, some in timed.items() if some}

    def measure(self, tail: float = _TAIL) -> Slowdown:
        """`tail` is the chance that the truth is beyond each end of an interval."""
        clocks = sorted({block.clock for block in self._blocks}, key=list(TimedBy).index)
        found = Slowdown(clocks=clocks, blocks=len(self._blocks))
        for latency, table in self._tables.items():
            slowdown, ttft_s, tpot_s = table.bounds
            found.chats = max(found.chats, round(table.batch_chats))
            found.control_chats = max(found.control_chats, round(table.control_chats))
            median_only = latency == "ttft" and not self._sees_all_ttft
            for percent in (50,) if median_only else PERCENTILES:
                most_s = (ttft_s if latency == "ttft" else tpot_s) if percent == 95 else None
                ratio = table.compare(percent, tail, slowdown, most_s)
                setattr(found, f"{latency}_p{percent}", ratio)
        if (median := found.ttft_p50) and not self._sees_all_ttft:
            # `/metrics` misses the chats that wait longest, so it cannot rule a breach out.
            may_be_beyond = median.low > 1 and median.high > median.most
            found.ttft_p50 = median if may_be_beyond else None
        return found


def measure(blocks: Sequence[Block], tail: float = _TAIL) -> Slowdown:
    return BlockComparison(blocks).measure(tail)


class _Table:
    """One latency's histograms, summed for the real draw of control windows and for others."""

    def __init__(self, blocks: list[Block], latency: Latency) -> None:
        self.bounds = blocks[-1].bounds
        numbers = set[int]().union(*(bins for block in blocks for bins in block.chats[latency]))
        self._least, rng = min(numbers), np.random.default_rng(0)
        # It is indexed by the window's real arm, its arm in the draw, the draw, and the bin.
        sums = np.zeros((2, 2, 1 + _DRAWS, max(numbers) - self._least + 1))
        chats = np.zeros((len(blocks), 2))
        for block, own in zip(blocks, chats, strict=True):
            rows = np.zeros((block.windows, sums.shape[-1]))
            for row, bins in zip(rows, block.chats[latency], strict=True):
                row[[number - self._least for number in bins]] = list(bins.values())
            control, rows[block.control] = rows[block.control].copy(), 0
            own[:] = control.sum(), rows.sum()
            drawn = np.array([block.control, *rng.integers(block.windows, size=_DRAWS)])
            # With these weights both arms are made of the same stretches of time, in equal parts.
            share, is_real = 1 / block.windows, drawn == block.control
            sums[0, 0, is_real] += (1 - share) * control
            sums[0, 1, ~is_real] += share * control
            sums[1, 0] += ((1 - share) * rows)[drawn]
            sums[1, 1] += (share * (rows.sum(axis=0) - rows))[drawn]
        self.control_chats, self.batch_chats = chats.sum(axis=0).tolist()
        self._blocks = np.count_nonzero(chats, axis=0).min()
        self._up_to = sums.cumsum(axis=-1)
        self._chances: dict[tuple[int, int, int], float] = {}
        """Intervals of several widths try the same shifts, and each is dear."""

    def compare(
        self, percent: int, tail: float, slowdown: float | None, most_s: float | None
    ) -> Ratio | None:
        chats = min(self.control_chats, self.batch_chats)
        if self._blocks < LEAST_BLOCKS or chats < LEAST_CHATS[percent]:
            return None
        control, batch = _percentile(self._up_to[:, :, 0].sum(axis=0), percent).tolist()
        nearest, ends = round(batch - control), []
        for sign in (-1, 1):

            def is_ruled_out(distance: int, sign: int = sign) -> bool:
                if (key := (percent, sign, distance)) not in self._chances:
                    found = sign * self._differences(nearest + sign * distance, percent)
                    self._chances[key] = float(np.mean(found[1:] <= found[0] + 1e-9))
                return self._chances[key] <= tail

            distance = 1
            while not is_ruled_out(distance):
                if (distance := 2 * distance) > _WIDEST:
                    return None
            distance = bisect_left(range(distance), True, distance // 2 + 1, key=is_ruled_out)
            ends.append(nearest + sign * (distance - 0.5))
        ratio, low, high = (round(BIN_RATIO**bins, 3) for bins in (batch - control, *ends))
        seconds = float(f"{BIN_RATIO ** (control + self._least):.3g}")
        absolute = most_s and round(max(most_s / seconds, _LEAST_BOUND), 3)
        bound = min(filter(None, (slowdown, absolute)), default=None)
        return Ratio(ratio=ratio, low=low, high=high, control_seconds=seconds, bound=bound)

    def _differences(self, shift: int, percent: int) -> np.ndarray:
        """Batch less control for each draw, had the real control windows been so much slower."""
        control, batch = self._up_to
        lower, higher = (batch, control) if shift > 0 else (control, batch)
        up_to = np.concatenate([lower, lower[..., -1:].repeat(abs(shift), axis=-1)], axis=-1)
        up_to[..., abs(shift) :] += higher
        has_chats = (up_to[..., -1] > 1e-9).all(axis=0)
        found = _percentile(up_to if has_chats.all() else up_to[:, has_chats], percent)
        return np.asarray(found[1] - found[0])


def _percentile(up_to: np.ndarray, percent: int) -> np.ndarray:
    """The bin of each cumulative histogram, with a fraction."""
    rank = up_to[..., -1:] * percent / 100
    index = (up_to >= rank).argmax(axis=-1, keepdims=True)
    below = np.where(index > 0, np.take_along_axis(up_to, index - 1, -1), 0.0)
    share = (rank - below) / (np.take_along_axis(up_to, index, -1) - below)
    return np.asarray(index + share - 0.5)[..., 0]
