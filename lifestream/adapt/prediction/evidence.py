"""What held-out states showed of a predictor, in sums that give back no row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lifestream.core.arrays import Array, Rows, axes

_BINS = 10
_QUANTILES = 0.05, 0.25, 0.5, 0.75, 0.95
_FEWEST_IN_BIN = 20
_SHUFFLED_VALUES = 2**21


@dataclass(frozen=True, eq=False)
class Evidence:
    """Of whole held-out states, adapted to, in which every state has the same weight."""

    calibration: Array = axes("target", "bin", "statistic")
    """The rows in bins of about equal weight, by their prediction. Each has its share of the rows,
    its mean prediction and its mean truth. For two classes those are the second's probability and
    frequency, and for more, the likeliest class's. Classes have one "target"."""
    confusion: Array | None = axes("class", "class_2", default=None)
    """The share of the rows of each true class (first axis) and likeliest class."""
    residuals: Array | None = axes("target", "bin", "quantile", default=None)
    """The 5%, 25%, 50%, 75% and 95% quantiles of `truth − prediction` in each bin."""
    importances: Array | None = axes("given", default=None)
    """Each of a model's features' share of how much the outputs move when it is shuffled."""

    @classmethod
    def of(cls, outputs: Array, truth: Array, weights: Array, classes: int) -> Evidence:
        """`truth` has the shape of `outputs`: for classes it is 1 in the true one's column."""
        weights, confusion = weights / weights.sum(), None
        if classes:
            likeliest = outputs.argmax(axis=1)
            cells = truth.argmax(axis=1) * classes + likeliest
            confusion = (
                np.bincount(cells, weights, classes**2).astype(float).reshape(classes, classes)
            )
            shown = np.arange(len(outputs)), np.ones_like(likeliest) if classes == 2 else likeliest
            outputs, truth = outputs[shown][:, None], truth[shown][:, None]
        count, calibration, residuals = int(np.clip(len(truth) // _FEWEST_IN_BIN, 1, _BINS)), [], []
        for predicted, true in zip(outputs.T, truth.T, strict=True):
            for at in np.array_split(np.argsort(predicted, stable=True), count):
                own, errors = weights[at] / weights[at].sum(), (true - predicted)[at]
                calibration.append([weights[at].sum(), own @ predicted[at], own @ true[at]])
                residuals.append(
                    np.quantile(errors, _QUANTILES, weights=own, method="inverted_cdf")
                )
        shape = outputs.shape[1], count, -1
        binned = None if classes else np.reshape(residuals, shape)
        return cls(np.reshape(calibration, shape), confusion, binned)


def sensitivities(predict: Callable[[Array, Rows], Array], X: Array) -> Array:
    """For each column, the mean squared change of the outputs when it alone is shuffled.

    That is its total Sobol index, up to a factor (Jansen 1999). `predict` takes some changed rows,
    and the position in `X` of each.
    """
    width = X.shape[1]
    count = min(
        len(X), int(np.clip(_SHUFFLED_VALUES // width**2, 8, max(min(4096 // width, 512), 32)))
    )
    X, rows = X[:count], np.arange(count)
    before, changes = predict(X, rows), []
    for columns in np.array_split(np.arange(width), -(-width * count // 2048)):
        shuffled = np.tile(X, (len(columns), 1, 1))
        shuffled[np.arange(len(columns)), :, columns] = np.roll(X[:, columns], 1, axis=0).T
        after = predict(shuffled.reshape(-1, width), np.tile(rows, len(columns)))
        changes.append(np.mean((after.reshape(len(columns), count, -1) - before) ** 2, axis=(1, 2)))
    return np.concatenate(changes)
