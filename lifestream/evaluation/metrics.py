"""Scores of predicted classes, which of them to lead with, and intervals over states."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lifestream.core.arrays import Array, Rows
from lifestream.core.moments import Moments

SKEWED = 0.75
"""Where one class has this share of the rows, accuracy mostly measures that share."""
_SHARES = ("accuracy", "balanced_accuracy", "roc_auc")


def metrics_for(pooled: Moments) -> tuple[str, ...]:
    """The scores that suit this target, the most telling first."""
    if not pooled.classes:
        return ("r2",)
    suitable = _SHARES if len(pooled.classes) == 2 else _SHARES[:2]
    return suitable[::-1] if pooled.counts.max() >= SKEWED * pooled.count else suitable


def balanced_accuracy(right: Rows, labels: Rows) -> Array:
    """The mean, over the classes that occur, of the share of their rows that is `right`."""
    _, own, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return right @ (1 / counts[own]) / len(counts)


def area_under_curve(scores: Array, positive: Rows) -> Array:
    """For each row of `scores`, how often a positive outscores a negative. Ties count half."""
    if positive.all() or not positive.any():
        return np.full(len(scores), np.nan)
    negatives = np.sort(scores[:, ~positive], axis=1)
    beaten = [
        np.searchsorted(low, high, "left").mean() + np.searchsorted(low, high, "right").mean()
        for low, high in zip(negatives, scores[:, positive], strict=True)
    ]
    return np.array(beaten) / 2 / negatives.shape[1]


def standard_error(values: Array) -> Array:
    """Of the mean over states, which run along the first axis."""
    return values.std(axis=0, ddof=1) / np.sqrt(len(values)) if len(values) > 1 else values[0] * 0


@dataclass(frozen=True)
class Interval:
    """A mean over held-out states, with Student's 95% interval for it.

    Attributes
    ----------
    mean : float
    low, high : float
        NaN if only one state was scored.
    """

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Array, metric: str | None = None) -> Interval:
        """States whose value is NaN are left out. With a `metric`, the ends stay in its range."""
        from scipy.special import stdtrit

        known = values[np.isfinite(values)]
        if not len(known):
            return cls(np.nan, np.nan, np.nan)
        half = stdtrit(len(known) - 1, 0.975) * standard_error(known)
        least, most = (0, 1) if metric in _SHARES else (-np.inf, 1 if metric == "r2" else np.inf)
        low, high = np.clip([known.mean() - half, known.mean() + half], least, most).tolist()
        return cls(float(known.mean()), low, high)
