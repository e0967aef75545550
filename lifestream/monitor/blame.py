"""Which input columns are behind a drift.

Splitting the features' change by their weights fails on collinear columns, where harmless shifts
give large terms that cancel. Instead, ask which column, if repaired, would undo the most. Whatever
goes wrong in one column, the rows move only along that column's own vector of weights, so
repairing it is projecting that vector out.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lifestream.algebra import Embedding
from lifestream.core.arrays import Array
from lifestream.life.model import Model
from lifestream.monitor.baseline import Baseline
from lifestream.monitor.results import Part
from lifestream.monitor.view import View

MOST_COLUMNS = 10
_LEAST_SHARE = 0.03
_ENOUGH = 0.9


def blame(model: Model, view: View, state: Embedding) -> dict[int, float]:
    """Columns, each with the share of the kept features' change that its repair undoes.

    `view` must hold all directions, and `state` be in its coordinates: many columns look alike
    to a few features, and the discarded directions tell them apart. Each direction counts by how
    little it varied among the learning states.
    """
    k, spread = model.k, model.eigenvalues - 1 + model.noise_floor
    trust = np.sqrt(max(spread[k - 1], 1e-12) / np.maximum(spread, max(spread[k - 1], 1e-12)))
    change = (state.H - np.eye(len(trust))) * trust * trust[:, None]
    shift = state.G * trust[:, None] * np.sqrt(2)
    size = max(np.abs(change).max(), np.abs(shift).max())
    change, shift = change / size, shift / size

    paths = model.to_columns(view.weights.T).T * trust[:, None]
    lengths = np.linalg.norm(paths, axis=0)
    paths /= np.where(lengths > 0, lengths, 1)
    pushed = change @ paths

    def in_kept() -> float:
        return float(np.sum(change[:k, :k] ** 2) + np.sum(shift[:k] ** 2))

    whole = left = in_kept()
    shares: dict[int, float] = {}
    for _ in range(MOST_COLUMNS):
        squares = np.sum(paths**2, axis=0)
        free = squares > 1e-9
        if left <= (1 - _ENOUGH) * whole or not free.any():
            break
        squares[~free] = np.inf
        undone = (2 * np.sum(pushed**2, axis=0) + np.sum((shift.T @ paths) ** 2, axis=0)) / squares
        column = int(np.argmax(undone - (np.sum(paths * pushed, axis=0) / squares) ** 2))
        unit = paths[:, column] / np.sqrt(squares[column])
        pushed = _without(unit, pushed - np.outer(change @ unit, unit @ paths))
        paths, shift = _without(unit, paths), _without(unit, shift)
        change = _without(unit, _without(unit, change).T)
        remaining = min(in_kept(), left)
        shares[column], left = (left - remaining) / whole, remaining
    ranked = sorted(shares, key=lambda column: -shares[column])
    return {column: shares[column] for column in ranked if shares[column] >= _LEAST_SHARE}


def blame_extrapolation(
    pushes: Array, outside: Sequence[int], baseline: Baseline, mean: Part
) -> dict[int, float]:
    """The columns past their learned range, if moving those back would alone end the alarm.

    A discarded column that goes far enough leaks into the kept features through the fit's own
    error. `blame` would trust its direction too little to see that. `pushes` is (kept, columns):
    how far each column's change of level moves each kept feature.
    """
    shift = pushes.sum(axis=1)
    whole = left = float(baseline.weights @ shift**2)
    shares = {}
    for column in outside[:MOST_COLUMNS]:
        moved_back = shift - pushes[:, column]
        if (remaining := float(baseline.weights @ moved_back**2)) < (1 - _LEAST_SHARE) * left:
            shift, shares[column], left = moved_back, (left - remaining) / whole, remaining
            if mean.divergence - (whole - left) <= mean.limit:
                return dict(sorted(shares.items(), key=lambda item: -item[1]))
    return {}


def _without(unit: Array, vectors: Array) -> Array:
    return vectors - np.outer(unit, unit @ vectors)
