"""What a step costs this engine, learned from its own steps by a Kalman filter.

The terms do not depend on whose tokens they are. So every step teaches them, and what chat would
have had alone follows by leaving batch work out.
"""

from operator import mul
from typing import NamedTuple

# A first guess at the terms, as shares of the fixed one, in the order of `_features`. It is that
# of a CPU, where tokens are dear, so that an unknown engine gets too little work at first.
_GUESS = (1.0, 0.05, 0.03, 2e-5, 2e-6, 0.05, 0.05, 0.05)
# No step and no token is ever taken to be free. These are seconds.
_LEAST = (1e-4, 1e-8, 1e-8, 0.0, 0.0, 0.0, 0.0, 0.0)
# The standard deviation of one step's time, as a share of it.
_NOISE = 0.08
# A step that misses by more standard deviations, as in a garbage collection, teaches less.
_OUTLIER = 2.5
# The first steps compile and warm up, so the guess is scaled to the quickest of this many.
_WARM_UP_STEPS = 4
# Variance that is added with each step: to all terms together, as when a chip runs hot, and to
# each term against the others.
_SPEED_DRIFT, _SHAPE_DRIFT = 3e-5, 3e-7
# Wide steps of decodes are where the plugin's own time adds up, and one is much like the last. So
# only every fourth is learned from, unless the number of decodes moves by a part in this width.
_WIDE_STEP, _MOST_SKIPS = 32, 3


class StepLoad(NamedTuple):
    """The content of a step, or of a part of one."""

    decode_tokens: float = 0
    prefill_tokens: float = 0
    context_tokens: float = 0
    """Summed over the sequences that decode."""
    attended: float = 0
    """Pairs of a prompt token and an earlier token."""

    def plus(self, other: "StepLoad") -> "StepLoad":
        return StepLoad(
            self[0] + other[0], self[1] + other[1], self[2] + other[2], self[3] + other[3]
        )

    @property
    def tokens(self) -> float:
        return self.decode_tokens + self.prefill_tokens


NOTHING = StepLoad()


class CostModel:
    """All times are seconds."""

    fixed: float
    decode: float
    prefill: float
    context: float
    attention: float
    mixing: float
    """What a step pays for holding any prefill."""
    batching: float
    """What a step of many tokens pays, and a step of one does not."""

    def __init__(self) -> None:
        self._steps = self._skips = 0
        self._last_decodes = 0.0
        self._terms: list[float] = []
        self._covariance: list[list[float]] = []
        self._start(0.02)

    def step(self, load: StepLoad, overlapped: bool = True) -> float:
        """`overlapped` says that the step was prepared while the one before it ran."""
        return sum(map(mul, self._terms, _features(load, overlapped)), 0.0)

    def observe(self, load: StepLoad, overlapped: bool, seconds: float) -> None:
        if self._repeats(load):
            return
        features, seconds = _features(load, overlapped), max(seconds, _LEAST[0])
        self._steps += 1
        if self._steps <= _WARM_UP_STEPS:
            fixed = seconds / sum(map(mul, _GUESS, features))
            self._start(fixed if self._steps == 1 else min(fixed, self.fixed))
            return

        terms, covariance = self._terms, self._covariance
        for i, row in enumerate(covariance):
            # A term near zero has to stay in doubt too, or it would never come back.
            row[i] += _SHAPE_DRIFT * max(terms[i], _GUESS[i] * terms[0] / 20) ** 2
        predicted = sum(map(mul, terms, features))
        drift = [_SPEED_DRIFT * term for term in terms]
        leverage = [
            sum(map(mul, row, features)) + shift * predicted
            for row, shift in zip(covariance, drift, strict=True)
        ]
        variance = sum(map(mul, leverage, features)) + (_NOISE * predicted) ** 2
        error = seconds - predicted
        variance *= max(1.0, abs(error) / (_OUTLIER * variance**0.5))
        self._covariance = [
            [
                cell + shift * term - gain * lever
                for cell, term, lever in zip(row, terms, leverage, strict=True)
            ]
            for row, shift, gain in zip(
                covariance, drift, [lever / variance for lever in leverage], strict=True
            )
        ]
        error /= variance
        self._adopt([term + lever * error for term, lever in zip(terms, leverage, strict=True)])

    def _repeats(self, load: StepLoad) -> bool:
        similar = abs(load.decode_tokens - self._last_decodes) * _WIDE_STEP < load.decode_tokens
        if similar and load.decode_tokens >= _WIDE_STEP and not load.prefill_tokens and self._skips:
            self._skips -= 1
            return True
        self._last_decodes, self._skips = load.decode_tokens, _MOST_SKIPS
        return False

    def _start(self, fixed: float) -> None:
        terms = [fixed * share for share in _GUESS]
        self._covariance = [
            [term**2 if i == j else 0.0 for j in range(len(terms))] for i, term in enumerate(terms)
        ]
        self._adopt(terms)

    def _adopt(self, terms: list[float]) -> None:
        for i, row in enumerate(self._covariance):
            if terms[i] < _LEAST[i] and row[i] > 0:
                # Raising one term alone would make the filter diverge, so the others move with it.
                lack = (_LEAST[i] - terms[i]) / row[i]
                terms = [term + lack * cell for term, cell in zip(terms, row, strict=True)]
        self._terms = list(map(max, terms, _LEAST))
        self.fixed, self.decode, self.prefill, self.context, self.attention = self._terms[:5]
        self.mixing, self.batching = self._terms[5:7]


def _features(load: StepLoad, overlapped: bool) -> tuple[float, ...]:
    # After the load come three costs that are not linear in it: any prefill at all rules out a
    # whole CUDA graph, a CPU has a quicker way with one token than with two, and preparing a step
    # shows only if nothing runs meanwhile.
    decode, prefill, context, attended = load
    batching = 1 - 1 / max(1.0, decode + prefill)
    return 1.0, decode, prefill, context, attended, prefill > 0, batching, not overlapped
