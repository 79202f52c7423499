"""Learn what batch work costs an engine: time = steps + prompt tokens + output tokens, weighted.

The three weights come from a least-squares fit to stretches in which the engine never rested.
"""

from collections.abc import Sequence

import numpy as np

from app.backends.costs import Costs

# A stretch counts half after about 140 more, so the fit follows an engine that changes.
_KEPT = 0.995
# Its speed is followed within about ten.
_FOLLOWED = 0.1
# The mean request is that of about so many of the latest answers.
_ANSWERS = 100
# Until the stretches tell the weights apart, a sequence is taken to add a tenth to a step, and a
# prompt token a quarter of that. Each row says that something is zero, so it fits any engine.
_PRIOR = np.array([[0.1, 0.0, -1.0], [0.0, 4.0, -1.0]])
_LEAST_STRETCHES = 3


class CostFit:
    def __init__(self, sums: Sequence[Sequence[float]] | None = None) -> None:
        self.sums = np.array(sums) if sums else np.zeros((4, 4))
        """The products of each pair of the three rates and the number one, summed."""
        self.costs = self._solve()
        self.prompt_tokens = self.output_tokens = 0.0
        """Of the mean sequence, without the part of its prompt that is cached."""
        self._estimated_tokens = 0.0
        self._answers = 0

    def add(self, seconds: float, steps: float, prompt_tokens: float, output_tokens: float) -> None:
        rates = np.array([steps, prompt_tokens, output_tokens, seconds]) / seconds
        # An engine's speed changes as a whole, so the past is rescaled, and no term is blamed.
        speed = float(np.clip(rates[:3] @ self.costs, 0.5, 2.0)) ** _FOLLOWED if self.costs else 1.0
        scale = np.array([speed, speed, speed, 1.0])
        self.sums = _KEPT * self.sums * np.outer(scale, scale) + np.outer(rates, rates)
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
        squares, products, count = self.sums[:3, :3], self.sums[:3, 3], self.sums[3, 3]
        if count < _LEAST_STRETCHES * _KEPT**_LEAST_STRETCHES:
            return None
        # The prior weighs as much as a tenth of a stretch.
        squares = squares + 0.1 * squares[0, 0] / count * _PRIOR.T @ _PRIOR
        step, prompt, output = np.linalg.lstsq(squares, products)[0].clip(min=0).tolist()
        return Costs(step, prompt, output)
