"""The smallest change that a model's checks can be trusted to catch."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.errors import DataError
from lifestream.core.model import Model
from lifestream.monitor.calibration import Baseline, Calibration
from lifestream.monitor.noise import gaussian_mean
from lifestream.monitor.view import rows_needed

_SURE = 1.645  # the normal distribution's 95th percentile


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """The change in one kept feature that gives `drift` about 19 times in 20.

    Attributes
    ----------
    rows : int
        The size of the state being checked.
    shift : (k,) array
        For each feature, a move of its mean, in its standard deviations.
    scale : (k,) array
        For each feature, a factor on its standard deviation.
    """

    rows: int
    shift: Array
    scale: Array

    def to_dict(self) -> dict[str, float]:
        """The figures of the least sensitive feature."""
        return {
            "rows": self.rows,
            "shift": float(self.shift.max()),
            "scale": float(self.scale.max()),
        }

    def __str__(self) -> str:
        return (
            f"With {self.rows:,} rows, a check catches a shift of {self.shift.max():.2f}σ or a "
            f"scale of {self.scale.max():.2f}× in any one kept feature."
        )


def sensitivity(
    model: Model, calibration: Calibration, rows: int | None = None, floor: float | None = None
) -> Sensitivity:
    """What checks of this many rows can detect. By default, as many as a learning state has."""
    embedder = model.pool.embedder
    cells = embedder.reference.shape[1]
    needed = rows_needed(model.k, cells)
    rows = max(calibration.typical_rows, needed) if rows is None else rows
    if rows < needed:
        raise DataError(f"A check of {model.k} features needs {needed} rows or more, not {rows}.")
    return detectable(calibration.baseline(embedder.conditional, floor), rows, cells)


def detectable(baseline: Baseline, rows: float, cells: int) -> Sensitivity:
    """The change that lifts the calmest of states over the threshold, against its own noise."""
    weights = baseline.weights
    usual = gaussian_mean(rows, weights, cells) + np.minimum(baseline.calmest, baseline.floor)
    of_mean, needed = (
        np.maximum(np.sum(baseline.limits(rows, cells), axis=0) - usual, 0)[:, None] / weights
    )
    # A shift δ adds δ² to the mean's part, and a scale s adds (s − 1/s)² / 2 to the covariance's.
    shift = np.sqrt(of_mean) + _SURE * np.sqrt(1 / rows + baseline.wander**2)
    blur = np.sqrt(baseline.kept_noise.factors[1, -1] / rows + baseline.wander**2)
    half = (np.sqrt(needed) + _SURE * blur) / np.sqrt(2)
    return Sensitivity(round(rows), shift, half + np.sqrt(half**2 + 1))
