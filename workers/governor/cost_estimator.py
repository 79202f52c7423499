"""What a step costs this engine, learned while it runs.

    step = fixed + prefill * prompt tokens + decode * sequences + context * their tokens
           + batching_overhead * (1 - 1 / tokens in the step)

The last is for engines that have a quicker way with one token than with several: there our first
few sequences cost a lone chat far more than later ones do.

The terms do not depend on whose tokens they are. So every step teaches them, ours and chat's
alike, and what chat would see alone follows by leaving our share out, even if we never leave.
"""

from dataclasses import replace
from typing import Any

from app.backends.costs import Costs, StepLoad, dot
from workers.governor.tuning import TUNING

# A first guess at the terms, as shares of a first step's fixed part. It is that of a small CPU,
# where a token costs much, so that an unknown engine gets too little work rather than too much.
_GUESS = (1.0, 0.03, 0.05, 0.00002, 0.15)
# No term may fall below these seconds.
_LEAST = (1e-4, 1e-9, 1e-9, 0.0, 0.0)
_UNKNOWN = Costs(*(0.02 * share for share in _GUESS))


class CostEstimator:
    """A Kalman filter over the terms. Backends store what `saved` returns, so its keys stay."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self.costs = _UNKNOWN
        self._terms: list[float] = []
        self._covariance: list[list[float]] = []
        self._samples = self._outliers = 0
        self._speed_variance = 0.0
        self._usual = [0.0] * len(_GUESS)
        self._usual_seconds = 0.0
        self._error: float = (saved or {}).get("misfit", TUNING.step_noise)
        if saved:
            self._start(list(saved["terms"]), deviation=0.3)

    def saved(self) -> dict[str, Any] | None:
        return {"terms": list(self._terms), "misfit": self._error} if self._terms else None

    def observe(
        self, load: StepLoad, seconds: float, steps: float, noise: float = TUNING.step_noise
    ) -> None:
        """Learn from `steps` steps that took `seconds` each."""
        features = (1.0, *load)
        seconds = max(seconds, _LEAST[0])
        if not self._terms:
            scale = seconds / dot(_GUESS, features)
            self._start([scale * share for share in _GUESS], deviation=1.0)
            # A first step that was full says little about the fixed part, which may be most of it.
            self._covariance[0][0] = seconds**2
        terms, covariance = self._terms, self._covariance
        elapsed = seconds * steps
        speed_variance, self._speed_variance = (
            TUNING.speed_drift * elapsed + self._speed_variance,
            0.0,
        )
        for i, row in enumerate(covariance):
            drift = speed_variance * terms[i]
            row[:] = [cell + drift * term for cell, term in zip(row, terms, strict=True)]
            # A term near zero has to stay in doubt too, or it would never come back.
            row[i] += TUNING.shape_drift * elapsed * max(terms[i], _GUESS[i] * terms[0] / 20) ** 2

        predicted = dot(terms, features)
        leverage = [dot(row, features) for row in covariance]
        variance = dot(leverage, features) + (noise * max(predicted, seconds)) ** 2
        residual = seconds - predicted
        excess = residual / (TUNING.outlier_deviations * variance**0.5)
        self._count_outliers(excess, residual / predicted)
        missed_by = min(abs(residual) / predicted, TUNING.outlier_deviations * TUNING.step_noise)
        self._error += (missed_by - self._error) / TUNING.settling_samples
        variance *= max(1.0, abs(excess))
        for i, row in enumerate(covariance):
            gain = leverage[i] / variance
            terms[i] += gain * residual
            row[:] = [cell - gain * lever for cell, lever in zip(row, leverage, strict=True)]
        self._keep_positive()
        self._note_usual(elapsed)
        slowdown = dot(terms, features) / dot(self._usual, features)
        self.costs = replace(Costs(*terms), prediction_error=self._error, engine_slowdown=slowdown)

    def _note_usual(self, elapsed: float) -> None:
        # Until they have settled, the terms move because we learn, and not because the engine does.
        settled = self._samples > TUNING.settling_samples
        self._usual_seconds = (
            min(self._usual_seconds + elapsed, TUNING.usual_speed_s) if settled else 0.0
        )
        gain = elapsed / max(self._usual_seconds, elapsed)
        pairs = zip(self._usual, self._terms, strict=True)
        self._usual = [usual + gain * (term - usual) for usual, term in pairs]

    def _count_outliers(self, excess: float, error: float) -> None:
        """Outliers in a row are a change of speed, which must not be learned as one of shape."""
        self._samples += 1
        self._outliers = (
            self._outliers + 1 if abs(excess) > 1 and self._samples > TUNING.settling_samples else 0
        )
        if self._outliers == TUNING.speed_change_outliers:
            self._outliers, self._speed_variance = 0, min(error**2, 1.0)

    def _keep_positive(self) -> None:
        """Raising one term alone would make the filter diverge, so the others move with it."""
        terms = self._terms
        for i, row in enumerate(self._covariance):
            if terms[i] < _LEAST[i] and row[i] > 0:
                lack = (_LEAST[i] - terms[i]) / row[i]
                terms[:] = [term + lack * cell for term, cell in zip(terms, row, strict=True)]
        self._terms[:] = map(max, terms, _LEAST)

    def _start(self, terms: list[float], deviation: float) -> None:
        self._terms = terms
        self._covariance = [
            [(deviation * term) ** 2 if i == j else 0.0 for j in range(len(terms))]
            for i, term in enumerate(terms)
        ]
        self.costs = replace(Costs(*terms), prediction_error=self._error)
