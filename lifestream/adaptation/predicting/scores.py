"""What is predicted, how a state is scored, and what score to expect in a new one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lifestream.adaptation.linear import softmax
from lifestream.core.arrays import Array, Rows
from lifestream.core.moments import Moments
from lifestream.core.sample import Sample
from lifestream.evaluation.metrics import area_under_curve
from lifestream.evaluation.rows import positions

Metric = Literal["accuracy", "auc", "r2"]

CONFIDENCE = 0.9
_SKEWED = 0.8
"""Two classes are scored by the AUC if the larger has this share of the rows."""
_LEAST_FACTOR, _MOST_FACTOR = 2**-9, 8


@dataclass(frozen=True)
class Task:
    metric: Metric
    classes: tuple[str, ...] = ()
    variances: tuple[float, ...] = ()
    """Of each numeric target, among the learning rows."""

    @classmethod
    def of(cls, pooled: Moments) -> Task:
        if pooled.classes:
            skewed = len(pooled.classes) == 2 and pooled.counts.max() >= _SKEWED * pooled.count
            return cls("auc" if skewed else "accuracy", pooled.classes)
        variances = pooled.covariance.diagonal()[pooled.n_features :]
        return cls("r2", (), tuple(np.where(variances > 0, variances, 1).tolist()))

    def truth(self, rows: Sample) -> Rows:
        """Each row's targets, or the number of its class. A class never seen is -1."""
        return positions(rows.labels, self.classes) if self.classes else np.asarray(rows.targets)

    def score(self, outputs: Array, truth: Rows) -> float:
        """Accuracy, the AUC, or `1 − mean squared error / learning variance`."""
        if self.metric == "r2":
            return float(1 - np.mean((outputs - truth) ** 2 / self.variances))
        return _auc(outputs, truth) if self.metric == "auc" else _accuracy(outputs, truth)

    def utility(self, outputs: Array, truth: Rows) -> float:
        """What the search maximises: the score, or for two classes, the accuracy plus the AUC."""
        if len(self.classes) != 2:
            return self.score(outputs, truth)
        return _accuracy(outputs, truth) + float(np.nan_to_num(_auc(outputs, truth), nan=0.5))


def logit_factor(logits: Sequence[Array], truths: Sequence[Rows]) -> tuple[float, Array]:
    """The factor on these states' logits that gives the least Brier score, and each one's score."""
    stacked, sizes = np.vstack(logits), np.array([len(truth) for truth in truths])
    hits = np.concatenate(truths) == np.arange(stacked.shape[1])[:, None]

    def brier(factor: float) -> Array:
        errors = np.sum((softmax(stacked * factor).T - hits) ** 2, axis=0)
        return np.add.reduceat(errors, np.cumsum(sizes) - sizes) / sizes

    # A walk downhill from 1, by octaves and then by half an octave.
    factor, least = 1.0, brier(1)
    for step in (0.5, 2, 0.5**0.5, 2**0.5):
        while _LEAST_FACTOR <= factor * step <= _MOST_FACTOR:
            if (found := brier(factor * step)).mean() >= least.mean() - 1e-6:
                break
            factor, least = factor * step, found
    return factor, least


def lower_bound(gains: Array) -> float:
    """A one-sided 75% confidence bound on the mean of these states' gains."""
    from scipy.special import stdtrit

    if (n := len(gains)) < 2:
        return float(gains.sum() - np.abs(gains).sum())
    return float(gains.mean() - stdtrit(n - 1, 0.75) * gains.std(ddof=1) / np.sqrt(n))


@dataclass(frozen=True)
class Expected:
    """The score to expect in a new state.

    Attributes
    ----------
    metric
        "accuracy", "auc" or "r2", which is `1 − mean squared error / learning variance`.
    mean
        The mean over the held-out states. NaN if none could be held out.
    low, high
        A Student interval that should hold one new state's score nine times in ten.
    scores
        Each held-out state's score.
    """

    metric: Metric
    mean: float
    low: float
    high: float
    scores: Mapping[str, float]

    @classmethod
    def of(cls, metric: Metric, scores: Mapping[str, float]) -> Expected:
        from scipy.special import stdtrit

        scores = {name: score for name, score in sorted(scores.items()) if np.isfinite(score)}
        values, n = np.array(list(scores.values())), len(scores)
        mean, reach = float(values.mean()) if n else np.nan, np.inf
        if n > 1:
            spread = values.std(ddof=1) * np.sqrt(1 + 1 / n)
            reach = float(stdtrit(n - 1, (1 + CONFIDENCE) / 2) * spread)
        low = np.fmax(mean - reach, -np.inf if metric == "r2" else 0)
        return cls(metric, mean, float(low), float(np.fmin(mean + reach, 1)), scores)

    def __str__(self) -> str:
        name = {"accuracy": "accuracy", "auc": "AUC", "r2": "R²"}[self.metric]
        if not self.scores:
            return f"{name} unknown"
        return f"{name} {self.mean:.3f} ({self.low:.3f} to {self.high:.3f} in 9 states of 10)"


def _accuracy(logits: Array, truth: Rows) -> float:
    return float(np.mean(logits.argmax(axis=1) == truth))


def _auc(logits: Array, truth: Rows) -> float:
    return float(area_under_curve((logits[:, 1] - logits[:, 0])[None], truth == 1)[0])
