"""How well a state's rows can be told from those of other states, given their targets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lifestream.core.arrays import Array, symmetric
from lifestream.core.moments import Moments
from lifestream.core.sample import Sample
from lifestream.heldout.rows import positions

FEWEST_ROWS = 8
_RIDGE = 1e-7


@dataclass(frozen=True, eq=False)
class Expectation:
    """The regression of the features on the target: `x ≈ mean + design @ effects`."""

    mean: Array
    effects: Array
    """(classes or targets, features). It has no rows if there is no target."""
    covariance: Array
    """Of the residuals."""
    classes: tuple[str, ...] = ()
    target_mean: Array | None = None
    target_scale: Array | None = None

    @classmethod
    def of(cls, pooled: Moments) -> Expectation:
        m, mean, covariance = pooled.n_features, pooled.mean, pooled.covariance
        if pooled.classes:
            return cls(mean, pooled.means - mean, pooled.scatter / pooled.count, pooled.classes)
        if not pooled.n_targets:
            return cls(mean, np.zeros((0, m)), covariance)
        scale = np.sqrt(np.maximum(covariance.diagonal()[m:], np.finfo(float).tiny))
        cross = covariance[m:, :m] / scale[:, None]
        correlation = covariance[m:, m:] / scale / scale[:, None]
        effects = np.asarray(np.linalg.lstsq(correlation, cross)[0], float)
        return cls(mean[:m], effects, covariance[:m, :m] - cross.T @ effects, (), mean[m:], scale)

    def design(self, rows: Sample) -> Array:
        """Indicators of the classes, or the standardised targets."""
        if self.classes:
            return (positions(rows.labels, self.classes)[:, None] == range(len(self.classes))) * 1.0
        if self.target_mean is not None and self.target_scale is not None:
            return (np.asarray(rows.targets) - self.target_mean) / self.target_scale
        return np.zeros((len(rows), 0))

    def residuals(self, rows: Sample) -> Array:
        return rows.features - self.mean - self.design(rows) @ self.effects

    def residual_moments(self, moments: Moments, weights: Array) -> tuple[Array, Array]:
        """The mean and covariance of `residuals @ weights` over all of a state's rows."""
        centre = self.mean
        if self.classes:
            effects = np.vstack([self.effects, np.zeros_like(centre)])
            expected = effects[positions(moments.classes, self.classes)]
            moments = replace(moments, means=moments.means - expected)
        elif self.target_mean is not None and self.target_scale is not None:
            slope = self.effects @ weights / self.target_scale[:, None]
            centre, weights = np.append(centre, self.target_mean), np.vstack([weights, -slope])
        else:
            moments = moments.marginal()
        return (moments.mean - centre) @ weights, weights.T @ moments.covariance @ weights


def whiten(basis: Array, covariance: Array) -> Array:
    """Directions of unit covariance, of which the first `k` span the first `k` of `basis`.

    `basis` must be scaled to about unit total variance, since a ridge is added on that scale.
    """
    from scipy.linalg import solve_triangular

    inner = symmetric(basis.T @ covariance @ basis) + _RIDGE * np.eye(basis.shape[1])
    try:
        root = np.linalg.cholesky(inner)
    except np.linalg.LinAlgError:  # rounding, in a direction that has no variance left
        root = np.linalg.cholesky(inner - 2 * np.linalg.eigvalsh(inner)[0] * np.eye(len(inner)))
    return solve_triangular(root, basis.T, lower=True, check_finite=False).T


def guess(sides: Sequence[tuple[Array, Array]], ks: Sequence[int]) -> Array:
    """The accuracy of a quadratic discriminant between two sides, from their first k features.

    Each side is whitened residuals and their design, with as many rows as the other, so chance is
    one half. Half of the rows fit the discriminant and the rest score it; then the halves swap.
    """
    from scipy.linalg import solve_triangular

    last, right = np.array(ks) - 1, []
    for learn, test in ((np.s_[::2], np.s_[1::2]), (np.s_[1::2], np.s_[::2])):
        z, design = (np.vstack([side[part][test] for side in sides]) for part in (0, 1))
        surprise = []
        for residuals, targets in sides:
            effects, root = _gaussian(residuals[learn], targets[learn])
            steps = solve_triangular(root, (z - design @ effects).T, lower=True, check_finite=False)
            # A triangular factor makes the density of the first k features a partial sum.
            terms = steps.T**2 + 2 * np.log(root.diagonal())
            surprise.append(np.cumsum(terms, axis=1)[:, last])
        first = np.arange(len(z)) < len(z) // 2
        right.append((surprise[0] < surprise[1]) == first[:, None])
    return np.vstack(right).mean(axis=0)


def _gaussian(z: Array, design: Array) -> tuple[Array, Array]:
    """Regression effects and the Cholesky factor of the residuals, both shrunk to the pool's."""
    n, width = z.shape
    effects: Any = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T @ z)
    residuals = z - design @ effects
    covariance = (residuals.T @ residuals + width * np.eye(width)) / (n + width)
    # A state that is astronomically far out in one direction must not break the factorisation.
    covariance[np.diag_indices(width)] *= 1 + 1e-10
    return effects, np.linalg.cholesky(covariance)
