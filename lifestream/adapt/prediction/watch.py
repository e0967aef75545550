"""A predictor's score in a new state: measured where there are targets, and else estimated."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from lifestream.adapt.prediction.predictor import Predictor
from lifestream.core.states import Summary
from lifestream.monitor import Performance, StateCheck
from lifestream.monitor.calibration import FEWEST_HELD_OUT

_SURE = 2.576  # the normal distribution's 99.5th percentile


@dataclass(frozen=True, eq=False)
class PredictorWatch:
    """A further test for `check_states`. `typical_rows` is the size of a learning state."""

    predictor: Predictor
    typical_rows: int

    def __call__(self, summary: Summary, found: StateCheck) -> StateCheck:
        """The finding with the predictor's score, and as a drift if that is too low."""
        expected, labelled = self.predictor.expected, summary.moments.labelled
        if found.score is None or not expected.scores:
            return found
        score = (
            self.predictor.score(summary) if labelled else self.predictor.rule_for(summary).estimate
        )
        if not np.isfinite(score):
            return found
        limit = self._limit(summary) if labelled else None
        performance = Performance(expected.metric, score, not labelled, expected.mean, limit)
        found = replace(found, performance=performance)
        return found.as_drift(str(performance)) if performance.too_low else found

    def _limit(self, summary: Summary) -> float | None:
        """The worst held-out score, less the scores' standard deviation and sampling error.

        Of `n` held-out states, the worst score alone would fail one harmless new state in `n + 1`.
        """
        scores = np.array(list(self.predictor.expected.scores.values()))
        if len(scores) < FEWEST_HELD_OUT:
            return None
        moments, worst, metric = summary.moments, scores.min(), self.predictor.task.metric
        rows = moments.count if metric == "accuracy" else moments.counts.min()
        # One more error is allowed for, so that a perfect record does not forbid any.
        error = max(1 - worst, 1 / rows)
        variance = 2 * error**2 if metric == "r2" else error * (1 - error)
        # A short window of correlated rows can stray further than a whole state.
        spread = scores.std(ddof=1) * np.sqrt(max(self.typical_rows / moments.count, 1))
        return float(worst - spread - _SURE * np.sqrt(variance / rows))
