"""What a step costs this engine, learned while it runs.

    step = fixed + prefill * prompt tokens + decode * sequences + context * their tokens
           + company * (1 - 1 / tokens in the step)

The last is for engines that have a quicker way with one token than with several: there our first
few sequences cost a lone chat far more than later ones do.

The terms do not depend on whose tokens they are. So every step teaches them, ours and chat's
alike, and what chat would see alone follows by leaving our share out, even if we never leave.
"""

from dataclasses import replace
from typing import Any

from app.backends.costs import Costs, StepLoad, dot

# A first guess at the terms, as shares of a first step's fixed part. It is that of a small CPU,
# where a token is dear, so that an unknown engine gets too little work rather than too much.
GUESS = (1.0, 0.03, 0.05, 0.00002, 0.15)
LEAST = (1e-4, 1e-9, 1e-9, 0.0, 0.0)  # seconds
NOISE = 0.08  # of one step's time
OUTLIER = 2.5  # standard deviations; a pause of the collector must not teach anything
STREAK, SETTLED = 3, 200  # outliers in a row that are believed, after so many lessons
MISFIT_LESSONS = 200  # over which the model's error is averaged. It starts at `NOISE`.
USUAL_SECONDS = 60.0  # of steps, over which a new speed becomes the usual one
SPEED_DRIFT = 2e-4  # variance a second, of all terms together: a neighbour, a hot chip
SHAPE_DRIFT = 1e-5  # variance a second, of each term against the others


UNKNOWN = Costs(*(0.02 * share for share in GUESS))


class CostLearner:
    """A Kalman filter over the terms."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self.costs = UNKNOWN
        self._terms: list[float] = []
        self._covariance: list[list[float]] = []
        self._lessons = self._streak = 0
        self._jump = 0.0
        self._usual = [0.0] * len(GUESS)
        self._usual_seconds = 0.0
        self._misfit: float = (saved or {}).get("misfit", NOISE)
        if saved:
            self._start(list(saved["terms"]), doubt=0.3)

    def saved(self) -> dict[str, Any] | None:
        return {"terms": list(self._terms), "misfit": self._misfit} if self._terms else None

    def observe(self, load: StepLoad, seconds: float, steps: float, noise: float = NOISE) -> None:
        """Learn from `steps` steps that took `seconds` each."""
        features = (1.0, *load)
        seconds = max(seconds, LEAST[0])
        if not self._terms:
            scale = seconds / dot(GUESS, features)
            self._start([scale * share for share in GUESS], doubt=1.0)
            # A first step that was full says little about the fixed part, which may be most of it.
            self._covariance[0][0] = seconds**2
        terms, covariance = self._terms, self._covariance
        elapsed = seconds * steps
        speed_doubt, self._jump = SPEED_DRIFT * elapsed + self._jump, 0.0
        for i, row in enumerate(covariance):
            drift = speed_doubt * terms[i]
            row[:] = [cell + drift * term for cell, term in zip(row, terms, strict=True)]
            # A term near zero has to stay in doubt too, or it would never come back.
            row[i] += SHAPE_DRIFT * elapsed * max(terms[i], GUESS[i] * terms[0] / 20) ** 2

        predicted = dot(terms, features)
        leverage = [dot(row, features) for row in covariance]
        spread = dot(leverage, features) + (noise * max(predicted, seconds)) ** 2
        surprise = seconds - predicted
        excess = surprise / (OUTLIER * spread**0.5)
        self._note_streak(excess, surprise / predicted)
        missed_by = min(abs(surprise) / predicted, OUTLIER * NOISE)
        self._misfit += (missed_by - self._misfit) / MISFIT_LESSONS
        spread *= max(1.0, abs(excess))
        for i, row in enumerate(covariance):
            gain = leverage[i] / spread
            terms[i] += gain * surprise
            row[:] = [cell - gain * lever for cell, lever in zip(row, leverage, strict=True)]
        self._keep_positive()
        self._note_usual(elapsed)
        pace = dot(terms, features) / dot(self._usual, features)
        self.costs = replace(Costs(*terms), misfit=self._misfit, pace=pace)

    def _note_usual(self, elapsed: float) -> None:
        # Until they have settled, the terms move because we learn, and not because the engine does.
        settled = self._lessons > SETTLED
        self._usual_seconds = min(self._usual_seconds + elapsed, USUAL_SECONDS) if settled else 0.0
        gain = elapsed / max(self._usual_seconds, elapsed)
        pairs = zip(self._usual, self._terms, strict=True)
        self._usual = [usual + gain * (term - usual) for usual, term in pairs]

    def _note_streak(self, excess: float, error: float) -> None:
        """Outliers in a row are a change of speed, which must not be learned as one of shape."""
        self._lessons += 1
        self._streak = self._streak + 1 if abs(excess) > 1 and self._lessons > SETTLED else 0
        if self._streak == STREAK:
            self._streak, self._jump = 0, min(error**2, 1.0)

    def _keep_positive(self) -> None:
        """Raising one term alone would make the filter diverge, so the others move with it."""
        terms = self._terms
        for i, row in enumerate(self._covariance):
            if terms[i] < LEAST[i] and row[i] > 0:
                lack = (LEAST[i] - terms[i]) / row[i]
                terms[:] = [term + lack * cell for term, cell in zip(terms, row, strict=True)]
        self._terms[:] = map(max, terms, LEAST)

    def _start(self, terms: list[float], doubt: float) -> None:
        self._terms = terms
        self._covariance = [
            [(doubt * term) ** 2 if i == j else 0.0 for j in range(len(terms))]
            for i, term in enumerate(terms)
        ]
        self.costs = replace(Costs(*terms), misfit=self._misfit)
