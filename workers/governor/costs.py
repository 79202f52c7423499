"""Learn what batch work costs an engine: time = steps + prompt tokens + output tokens, weighted.

The three weights come from a fit to stretches in which the engine never rested. A machine's noise
is in the count of steps, and plain least squares would take that for a high cost of prompts. So
the fit is two-stage, and trusts only how many sequences and prompt tokens a stretch had.
"""

from collections.abc import Sequence

import numpy as np

from app.backends.costs import Costs

# A stretch counts half after about 140 more, so the fit follows an engine that changes.
_KEPT = 0.995
# Its speed is followed within about ten.
_FOLLOWED = 0.1
# Where chat cannot be seen, a stretch of which our own work explains less than this share probably
# had some. It counts this little, so a burst is not taken for our cost, and a lasting change is.
_EXPLAINED, _DOUBTED = 0.9, 0.03
# The mean request is that of about so many of the latest answers.
_ANSWERS = 100
# Until the stretches tell the weights apart, a sequence is taken to add a tenth to a step, and a
# prompt token a quarter of that. Each row says that something is zero, so it fits any engine.
_PRIOR = np.array([[0.1, 0.0, -1.0], [0.0, 4.0, -1.0]])
# The prior may be off by a tenth of a step. It weighs at least as much as a tenth of a stretch.
_PRIOR_VARIANCE, _LEAST_PRIOR_WEIGHT = 0.01, 0.1
_LEAST_STRETCHES = 3
# The sums are of steps, prompt tokens and output tokens a second, the number one, and sequences.
_RATES, _ONE, _INSTRUMENTS = slice(3), 3, [1, 3, 4]


class CostFit:
    def __init__(self, sums: Sequence[Sequence[float]] | None = None) -> None:
        self.sums = np.array(sums) if sums else np.zeros((5, 5))
        """The products of each pair, summed over the stretches."""
        self.costs = self._solve()
        self.prompt_tokens = self.output_tokens = 0.0
        """Of the mean sequence, without the part of its prompt that is cached."""
        self._estimated_tokens = 0.0
        self._answers = 0

    def add(
        self,
        seconds: float,
        steps: float,
        prompt_tokens: float,
        output_tokens: float,
        may_hide_chat: bool = False,
    ) -> None:
        rates = np.array([steps, prompt_tokens, output_tokens]) / seconds
        stretch = np.array([*rates, 1.0, output_tokens / steps])
        explained = float(np.clip(rates @ self.costs, 0.5, 2.0)) if self.costs else 1.0
        weight = _DOUBTED if may_hide_chat and explained < _EXPLAINED else 1.0
        # An engine's speed changes as a whole, so the past is rescaled, and no term is blamed.
        speed = explained ** (_FOLLOWED * weight)
        scale = np.array([speed, speed, speed, 1.0, 1.0])
        kept = _KEPT**weight * self.sums * np.outer(scale, scale)
        self.sums = kept + weight * np.outer(stretch, stretch)
        self.costs = self._solve()

    def answered(self, estimated_tokens: float, prompt_tokens: float, output_tokens: float) -> None:
        self._answers = min(self._answers + 1, _ANSWERS)
        self._estimated_tokens += (estimated_tokens - self._estimated_tokens) / self._answers
        self.prompt_tokens += (prompt_tokens - self.prompt_tokens) / self._answers
        self.output_tokens += (output_tokens - self.output_tokens) / self._answers

    def corrected(self, estimated_tokens: float) -> float:
        """A prompt's length is estimated from its bytes, and answers show how far that is off."""
        known = self.prompt_tokens and self._estimated_tokens
        return estimated_tokens * (self.prompt_tokens / self._estimated_tokens if known else 1.0)

    def requests_per_share(self) -> float | None:
        """So many open requests would make each step twice as long."""
        if not (self.costs and self._answers):
            return None
        own_s = self.costs.prompt * self.prompt_tokens + self.costs.output * self.output_tokens
        return 1 + self.costs.step * max(1.0, self.output_tokens) / max(own_s, 1e-9)

    def _solve(self) -> Costs | None:
        sums, count = self.sums, self.sums[_ONE, _ONE]
        if count < _LEAST_STRETCHES * _KEPT**_LEAST_STRETCHES:
            return None
        trusted = sums[_INSTRUMENTS]
        fitted = trusted.T @ np.linalg.pinv(trusted[:, _INSTRUMENTS]) @ trusted
        plain = np.linalg.lstsq(sums[_RATES, _RATES], sums[_RATES, _ONE])[0]
        noise = 1 - plain @ sums[_RATES, _ONE] / count
        weight = max(noise / _PRIOR_VARIANCE, _LEAST_PRIOR_WEIGHT) * sums[0, 0] / count
        squares = fitted[_RATES, _RATES] + weight * _PRIOR.T @ _PRIOR
        return Costs(*np.linalg.lstsq(squares, fitted[_RATES, _ONE])[0].clip(min=0).tolist())
