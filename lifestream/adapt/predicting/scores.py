"""What the search maximises, and how it calibrates logits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from lifestream.core.arrays import Array, Rows
from lifestream.heldout.bounds import lower_bound
from lifestream.heldout.metrics import Task

_LEAST_FACTOR, _MOST_FACTOR = 2**-9, 8


def utility(task: Task, outputs: Array, truth: Rows) -> float:
    """R² or the accuracy, to which two classes add the AUC."""
    score = task.score(outputs, truth, "accuracy" if task.classes else "r2")
    if len(task.classes) == 2:
        score += float(np.nan_to_num(task.score(outputs, truth, "roc_auc"), nan=0.5))
    return score


def logit_factor(logits: Sequence[Array], truths: Sequence[Rows]) -> tuple[float, Array]:
    """The factor on these states' logits that gives the least Brier score, and each one's score."""
    stacked, sizes = np.vstack(logits), np.array([len(truth) for truth in truths])
    hits = np.concatenate(truths) == np.arange(stacked.shape[1])[:, None]

    def brier(factor: float) -> Array:
        errors = np.sum((softmax(stacked * factor, axis=1).T - hits) ** 2, axis=0)
        return np.add.reduceat(errors, np.cumsum(sizes) - sizes) / sizes

    # A walk downhill from 1, by octaves and then by half an octave.
    factor, least = 1.0, brier(1)
    for step in (0.5, 2, 0.5**0.5, 2**0.5):
        while _LEAST_FACTOR <= factor * step <= _MOST_FACTOR:
            if (found := brier(factor * step)).mean() >= least.mean() - 1e-6:
                break
            factor, least = factor * step, found
    return factor, least


def sure_gain(gains: Array) -> float:
    """A one-sided 75% confidence bound on the states' mean gain. One shows only a loss."""
    return lower_bound(gains, 0.25) if len(gains) > 1 else float(2 * gains.clip(max=0).sum())
